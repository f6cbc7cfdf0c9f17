/* Converts a Tensor to an array, a number, another dtype or another device. */
#include "tensor.h"

/* ---- To Python ---- */

static PyObject *numpy(PyObject *self, PyObject *Py_UNUSED(arg)) { return mg_py_to_array(mg_py_value_of(self)); }

static PyObject *through_numpy(PyObject *self, const char *method) {
    PyObject *array = numpy(self, NULL), *result = array ? PyObject_CallMethod(array, method, NULL) : NULL;
    Py_XDECREF(array);
    return result;
}

static PyObject *item(PyObject *self, PyObject *Py_UNUSED(arg)) {
    const mg_tensor *t = mg_py_value_of(self);
    if (t && mg_numel(t) != 1)
        return PyErr_Format(PyExc_ValueError, "a tensor of shape %s is not one number", mg_shape_str(t->shape).text);
    return t ? through_numpy(self, "item") : NULL;
}

static PyObject *tolist(PyObject *self, PyObject *Py_UNUSED(arg)) { return through_numpy(self, "tolist"); }

static PyObject *as_array(PyObject *self, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs)) {
    return numpy(self, NULL); /* NumPy converts the dtype itself */
}

static PyObject *convert_item(PyObject *self, PyObject *(*convert)(PyObject *)) {
    PyObject *number = item(self, NULL), *result = number ? convert(number) : NULL;
    Py_XDECREF(number);
    return result;
}

PyObject *mg_py_as_float(PyObject *self) { return convert_item(self, PyNumber_Float); }
PyObject *mg_py_as_int(PyObject *self) { return convert_item(self, PyNumber_Long); }
PyObject *mg_py_as_index(PyObject *self) { return convert_item(self, PyNumber_Index); }

int mg_py_as_bool(PyObject *self) {
    PyObject *number = item(self, NULL);
    const int truth = number ? PyObject_IsTrue(number) : -1;
    Py_XDECREF(number);
    return truth;
}

static PyObject *format(PyObject *self, PyObject *spec) {
    const mg_tensor *t = mg_py_value_of(self);
    if (!t || (t->shape.ndim && PyObject_Not(spec)))
        return t ? PyObject_Repr(self) : NULL;
    PyObject *number = item(self, NULL), *result = number ? PyObject_Format(number, spec) : NULL;
    Py_XDECREF(number);
    return result;
}

/* ---- Other dtypes and devices ---- */

#define CONVERSION(name, ...)                                         \
    static PyObject *name(PyObject *self, PyObject *Py_UNUSED(arg)) { \
        mg_tensor *t = mg_py_value_of(self);                          \
        return MG_TENSOR_RESULT(__VA_ARGS__);                         \
    }
CONVERSION(to_float, mg_cast(t, MG_F32))
CONVERSION(to_bfloat16, mg_cast(t, MG_BF16))
CONVERSION(to_half, mg_cast(t, MG_F16))
CONVERSION(to_long, mg_cast(t, MG_I64))
CONVERSION(to_int, mg_cast(t, MG_I32))
CONVERSION(to_bool, mg_cast(t, MG_BOOL))
CONVERSION(to_cpu, mg_move(t, &mg_cpu))
CONVERSION(clone_tensor, mg_clone(t))

static PyObject *contiguous(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return mg_py_value_of(self) ? Py_NewRef(self) : NULL;
}

static PyObject *to_training_device(PyObject *self, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs)) {
    mg_tensor *t = mg_py_value_of(self);
    return MG_TENSOR_RESULT(t && mg_is_float(t->dtype) ? mg_move(t, mg_default_device) : t);
}

static PyObject *to(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *first = Py_None;
    mg_tensor *t = mg_py_value_of(self);
    mg_dtype dtype = t ? t->dtype : MG_F32;
    mg_device *device = NULL;
    int non_blocking;
    if (!t || !MG_PARSE("|OO&O&p", MG_NAMES("", "dtype", "device", "non_blocking"), &first, mg_py_dtype, &dtype,
                        mg_py_device, &device, &non_blocking))
        return NULL;
    if (!(PyUnicode_Check(first) ? mg_py_device(first, &device) : mg_py_dtype(first, &dtype)))
        return NULL;
    return MG_TENSOR_RESULT(device ? mg_move(mg_cast(t, dtype), device) : mg_cast(t, dtype));
}

PyMethodDef mg_cast_methods[] = {
    {"numpy", numpy, METH_NOARGS, "A copy as a NumPy array. Waits for the device."},
    {"item", item, METH_NOARGS, "The one element, as a Python number."},
    {"tolist", tolist, METH_NOARGS, "The elements, as nested lists."},
    {"__array__", MG_KEYWORDS(as_array)},
    {"__format__", format, METH_O},
    {"to", MG_KEYWORDS(to), "The tensor with another dtype, or on another device."},
    {"float", to_float, METH_NOARGS},
    {"bfloat16", to_bfloat16, METH_NOARGS},
    {"half", to_half, METH_NOARGS},
    {"long", to_long, METH_NOARGS},
    {"int", to_int, METH_NOARGS},
    {"bool", to_bool, METH_NOARGS},
    {"cpu", to_cpu, METH_NOARGS},
    {"cuda", MG_KEYWORDS(to_training_device), "Move floats to the default device. Integers stay on the host."},
    {"contiguous", contiguous, METH_NOARGS, "The tensor itself: every tensor is contiguous."},
    {"clone", clone_tensor, METH_NOARGS},
    {0},
};
