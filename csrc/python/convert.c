/* Converts errors, dtypes, devices, shapes and NumPy arrays between Python and the core. */
#include "bindings.h"

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

PyObject *mg_py_raise(void) {
    PyObject *const types[] = {
        [MG_EVALUE] = PyExc_ValueError,   [MG_ETYPE] = PyExc_TypeError,       [MG_EINDEX] = PyExc_IndexError,
        [MG_EMEMORY] = PyExc_MemoryError, [MG_EDEVICE] = mg_py->device_error, [MG_ESTATE] = PyExc_RuntimeError,
    };
    return PyErr_Occurred() ? NULL : PyErr_Format(types[mg_last_error_kind()], "%s", mg_last_error());
}

PyObject *mg_py_new(PyTypeObject *type, initproc init, PyObject *args, PyObject *kwargs) {
    PyObject *self = type->tp_alloc(type, 0), *done = self ? MG_NONE_RESULT(init(self, args, kwargs)) : NULL;
    if (!done)
        Py_CLEAR(self);
    Py_XDECREF(done);
    return self;
}

int mg_py_import_numpy(void) {
    PyObject *ml_dtypes = PyArray_ImportNumPyAPI() < 0 ? NULL : PyImport_ImportModule("ml_dtypes");
    Py_XDECREF(ml_dtypes); /* importing it teaches NumPy the name bfloat16 */
    for (mg_dtype dtype = 0; !PyErr_Occurred() && dtype <= MG_BOOL; dtype++)
        mg_py->dtypes[dtype] = PyObject_CallFunction((PyObject *)&PyArrayDescr_Type, "s", mg_dtype_name(dtype));
    return PyErr_Occurred() ? -1 : 0;
}

static bool find_dtype(const PyArray_Descr *descr, mg_dtype *dtype) {
    for (mg_dtype candidate = 0; candidate <= MG_BOOL; candidate++) {
        if (PyArray_EquivTypenums(descr->type_num, ((PyArray_Descr *)mg_py->dtypes[candidate])->type_num)) {
            *dtype = candidate;
            return true;
        }
    }
    return false;
}

int mg_py_dtype(PyObject *object, void *dtype) {
    PyArray_Descr *descr = NULL;
    if (object == Py_None || !PyArray_DescrConverter(object, &descr))
        return object == Py_None;
    const bool found = find_dtype(descr, dtype);
    if (!found)
        PyErr_Format(PyExc_TypeError, "dtype %S is none of float32, bfloat16, float16, int64, int32 and bool", descr);
    Py_DECREF(descr);
    return found;
}

int mg_py_device(PyObject *object, void *device) {
    if (object == Py_None)
        return 1;
    const bool is_text = PyUnicode_Check(object), is_cpu = is_text && !PyUnicode_CompareWithASCIIString(object, "cpu");
    if (!is_cpu && (!is_text || PyUnicode_CompareWithASCIIString(object, "cuda"))) {
        PyErr_Format(PyExc_ValueError, "the device is %R, expected 'cpu' or 'cuda'", object);
        return 0;
    }
    mg_device *named = is_cpu ? &mg_cpu : &mg_cuda;
    if (!named->kernels && mg_py->device_opener)
        Py_XDECREF(PyObject_CallOneArg(mg_py->device_opener, object));
    if (!named->kernels && !PyErr_Occurred())
        PyErr_Format(mg_py->device_error, "the %s device is not open", named->name);
    *(mg_device **)device = named;
    return named->kernels != NULL;
}

int mg_py_shape(PyObject *args, void *destination) {
    if (PyTuple_Check(args) && PyTuple_GET_SIZE(args) == 1 &&
        (PyTuple_Check(PyTuple_GET_ITEM(args, 0)) || PyList_Check(PyTuple_GET_ITEM(args, 0))))
        args = PyTuple_GET_ITEM(args, 0);
    PyObject *sizes = PyErr_Occurred() ? NULL : PySequence_Tuple(args);
    if (!sizes)
        return 0;
    mg_shape *shape = destination;
    if (PyTuple_GET_SIZE(sizes) > MG_MAX_DIMS)
        PyErr_Format(PyExc_ValueError, "%R has more than %d axes", sizes, MG_MAX_DIMS);
    for (shape->ndim = 0; !PyErr_Occurred() && shape->ndim < PyTuple_GET_SIZE(sizes); shape->ndim++)
        shape->dim[shape->ndim] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes, shape->ndim));
    Py_DECREF(sizes);
    return !PyErr_Occurred();
}

PyObject *mg_py_shape_tuple(mg_shape shape) { return PyArray_IntTupleFromIntp(shape.ndim, shape.dim); }

int mg_py_axis(const mg_tensor *t, long axis) {
    if (!t || PyErr_Occurred())
        return -1;
    if (axis < -t->shape.ndim || axis >= t->shape.ndim)
        return mg_refuse(MG_EINDEX, "shape %s has no axis %ld", mg_shape_str(t->shape).text, axis);
    return (int)(axis < 0 ? axis + t->shape.ndim : axis);
}

mg_tensor *mg_py_from_array(PyObject *object) {
    mg_tensor *t = NULL;
    PyArrayObject *converted = NULL, *array = PyErr_Occurred() ? NULL : (PyArrayObject *)PyArray_FROM_O(object);
    if (!array)
        goto done;
    mg_dtype dtype = PyArray_ISFLOAT(array) ? MG_F32 : MG_I64;
    if (!find_dtype(PyArray_DESCR(array), &dtype) && !PyArray_ISFLOAT(array) && !PyArray_ISINTEGER(array)) {
        PyErr_Format(PyExc_TypeError, "expected a Tensor or an array of numbers, got %s of dtype %S",
                     Py_TYPE(object)->tp_name, PyArray_DESCR(array));
        goto done;
    }
    if (PyArray_NDIM(array) > MG_MAX_DIMS) {
        PyErr_Format(PyExc_ValueError, "the array has %d axes, and a tensor at most %d", PyArray_NDIM(array),
                     MG_MAX_DIMS);
        goto done;
    }
    mg_shape shape = {PyArray_NDIM(array)};
    for (int axis = 0; axis < shape.ndim; axis++)
        shape.dim[axis] = PyArray_DIM(array, axis);
    converted = (PyArrayObject *)PyArray_FromArray(array, (PyArray_Descr *)Py_NewRef(mg_py->dtypes[dtype]),
                                                   NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_FORCECAST);
    if (converted && (t = mg_empty(&mg_cpu, dtype, shape)))
        memcpy(mg_data(t), PyArray_DATA(converted), mg_bytes(t));
done:
    Py_XDECREF(array);
    Py_XDECREF(converted);
    return t;
}

PyObject *mg_py_to_array(mg_tensor *t) {
    if (!t || mg_py_wait(mg_device_of(t)) < 0)
        return mg_py_raise();
    PyObject *array =
        PyArray_Empty(t->shape.ndim, t->shape.dim, (PyArray_Descr *)Py_NewRef(mg_py->dtypes[t->dtype]), 0);
    if (!array || !mg_bytes(t) ||
        mg_kernels_of(t)->download(PyArray_DATA((PyArrayObject *)array), mg_data(t), mg_bytes(t)) == 0)
        return array;
    Py_DECREF(array);
    return mg_py_raise();
}

mg_tensor *mg_py_as_tensor(PyObject *object) {
    if (mg_py_is_tensor(object))
        return mg_py_tensor(object);
    mg_tensor *t = mg_py_from_array(object);
    return t && mg_is_float(t->dtype) ? mg_to_device(t, mg_default_device) : t;
}
