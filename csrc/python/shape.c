/* Tensor's shape ops, and the functions that create tensors. */
#include "tensor.h"

/* ---- Shape ops ---- */

static PyObject *reshape(PyObject *self, PyObject *args) {
    mg_shape shape;
    return mg_py_shape(args, &shape) ? MG_TENSOR_RESULT(mg_reshape(mg_py_tensor(self), shape)) : NULL;
}

static mg_tensor *expanded(mg_tensor *t, mg_shape shape) {
    for (int i = 1; t && i <= t->shape.ndim && i <= shape.ndim; i++)
        if (shape.dim[shape.ndim - i] == -1)
            shape.dim[shape.ndim - i] = t->shape.dim[t->shape.ndim - i];
    return mg_expand(t, shape);
}

static PyObject *expand(PyObject *self, PyObject *args) {
    mg_shape shape;
    return mg_py_shape(args, &shape) ? MG_TENSOR_RESULT(expanded(mg_py_tensor(self), shape)) : NULL;
}

static mg_tensor *permuted(mg_tensor *t, mg_shape dims) {
    if (t && dims.ndim != t->shape.ndim)
        return mg_fail(MG_EVALUE, "permute: %d axes are named for shape %s", dims.ndim, mg_shape_str(t->shape).text);
    int axes[MG_MAX_DIMS];
    for (int i = 0; i < dims.ndim; i++)
        if ((axes[i] = mg_py_axis(t, dims.dim[i])) < 0)
            return NULL;
    return mg_permute(t, axes);
}

static PyObject *permute(PyObject *self, PyObject *args) {
    mg_shape dims;
    return mg_py_shape(args, &dims) ? MG_TENSOR_RESULT(permuted(mg_py_tensor(self), dims)) : NULL;
}

static mg_tensor *transposed(mg_tensor *t, long first, long second) {
    const int a = mg_py_axis(t, first), b = mg_py_axis(t, second);
    int axes[MG_MAX_DIMS];
    for (int i = 0; i < MG_MAX_DIMS; i++)
        axes[i] = i == a ? b : i == b ? a : i;
    return a < 0 || b < 0 ? NULL : mg_permute(t, axes);
}

static PyObject *transpose(PyObject *self, PyObject *args) {
    long a, b;
    return PyArg_ParseTuple(args, "ll", &a, &b) ? MG_TENSOR_RESULT(transposed(mg_py_tensor(self), a, b)) : NULL;
}

static PyObject *transpose_matrix(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_TENSOR_RESULT(transposed(mg_py_tensor(self), -2, -1));
}

static mg_tensor *flattened(mg_tensor *t, long start, long end) {
    if (t && !t->shape.ndim)
        return mg_reshape(t, MG_SHAPE(1));
    const int first = mg_py_axis(t, start), last = mg_py_axis(t, end);
    if (!t || first < 0 || last < 0)
        return NULL;
    mg_shape shape = {0};
    for (int axis = 0; axis < t->shape.ndim; axis++) {
        if (axis > first && axis <= last)
            shape.dim[shape.ndim - 1] *= t->shape.dim[axis];
        else
            shape.dim[shape.ndim++] = t->shape.dim[axis];
    }
    return mg_reshape(t, shape);
}

static PyObject *flatten(PyObject *self, PyObject *args, PyObject *kwargs) {
    long start = 0, end = -1;
    if (!MG_PARSE("|ll", MG_NAMES("start_dim", "end_dim"), &start, &end))
        return NULL;
    return MG_TENSOR_RESULT(flattened(mg_py_tensor(self), start, end));
}

static mg_tensor *unsqueezed(mg_tensor *t, long dim) {
    if (!t)
        return NULL;
    const long at = dim < 0 ? dim + t->shape.ndim + 1 : dim;
    if (at < 0 || at > t->shape.ndim || t->shape.ndim == MG_MAX_DIMS)
        return mg_fail(MG_EINDEX, "shape %s cannot gain an axis at %ld", mg_shape_str(t->shape).text, dim);
    mg_shape shape = {t->shape.ndim + 1};
    for (int axis = 0; axis < shape.ndim; axis++)
        shape.dim[axis] = axis == at ? 1 : t->shape.dim[axis - (axis > at)];
    return mg_reshape(t, shape);
}

static PyObject *unsqueeze(PyObject *self, PyObject *args, PyObject *kwargs) {
    long dim;
    return MG_PARSE("l", MG_NAMES("dim"), &dim) ? MG_TENSOR_RESULT(unsqueezed(mg_py_tensor(self), dim)) : NULL;
}

static mg_tensor *squeezed(mg_tensor *t, PyObject *dim) {
    const int only = !t || dim == Py_None ? 0 : mg_py_axis(t, PyLong_AsLong(dim));
    if (!t || only < 0)
        return NULL;
    mg_shape shape = {0};
    for (int axis = 0; axis < t->shape.ndim; axis++)
        if (t->shape.dim[axis] != 1 || (dim != Py_None && axis != only))
            shape.dim[shape.ndim++] = t->shape.dim[axis];
    return mg_reshape(t, shape);
}

static PyObject *squeeze(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *dim = Py_None;
    return MG_PARSE("|O", MG_NAMES("dim"), &dim) ? MG_TENSOR_RESULT(squeezed(mg_py_tensor(self), dim)) : NULL;
}

static mg_tensor *narrowed(mg_tensor *t, long dim, Py_ssize_t start, Py_ssize_t count) {
    const int axis = mg_py_axis(t, dim);
    if (axis >= 0 && (start < 0 || count < 0 || count > t->shape.dim[axis] - start))
        return mg_fail(MG_EINDEX, "narrow: %zd elements from %zd do not fit axis %d of shape %s", count, start, axis,
                       mg_shape_str(t->shape).text);
    return axis < 0 ? NULL : mg_narrow(t, axis, start, count);
}

static PyObject *narrow(PyObject *self, PyObject *args) {
    long dim;
    Py_ssize_t start, count;
    if (!PyArg_ParseTuple(args, "lnn", &dim, &start, &count))
        return NULL;
    return MG_TENSOR_RESULT(narrowed(mg_py_tensor(self), dim, start, count));
}

PyMethodDef mg_shape_methods[] = {
    {"view", reshape, METH_VARARGS, "The same memory under another shape."},
    {"reshape", reshape, METH_VARARGS, "The same memory under another shape."},
    {"expand", expand, METH_VARARGS, "A copy, broadcast to a shape."},
    {"permute", permute, METH_VARARGS, "A copy with its axes in another order."},
    {"transpose", transpose, METH_VARARGS, "A copy with two axes exchanged."},
    {"t", transpose_matrix, METH_NOARGS, "A copy with the last two axes exchanged."},
    {"flatten", MG_KEYWORDS(flatten)},
    {"unsqueeze", MG_KEYWORDS(unsqueeze)},
    {"squeeze", MG_KEYWORDS(squeeze)},
    {"narrow", narrow, METH_VARARGS, "narrow(dim, start, length): a slice of one axis."},
    {0},
};

/* ---- Creating tensors ---- */

static mg_tensor *concatenated(PyObject *parts, long dim) {
    const int count = (int)mg_min(PyTuple_GET_SIZE(parts), INT32_MAX);
    if (!count)
        return mg_fail(MG_EVALUE, "cat needs at least one tensor");
    mg_tensor **tensors = mg_calloc((size_t)count, sizeof(mg_tensor *));
    for (int i = 0; tensors && i < count; i++)
        tensors[i] = mg_py_tensor(PyTuple_GET_ITEM(parts, i));
    const int axis = tensors ? mg_py_axis(tensors[0], dim) : -1;
    mg_tensor *result = axis < 0 ? NULL : mg_concatenate(tensors, count, axis);
    free(tensors);
    return result;
}

static PyObject *cat(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *tensors;
    long dim = 0;
    PyObject *parts = MG_PARSE("O|l", MG_NAMES("tensors", "dim"), &tensors, &dim) ? PySequence_Tuple(tensors) : NULL;
    PyObject *result = parts ? MG_TENSOR_RESULT(concatenated(parts, dim)) : NULL;
    Py_XDECREF(parts);
    return result;
}

static PyObject *full(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_shape shape;
    double value;
    mg_dtype dtype = MG_F32;
    mg_device *device = NULL;
    if (!PyArg_ParseTuple(args, "O&dO&O&", mg_py_shape, &shape, &value, mg_py_dtype, &dtype, mg_py_device, &device))
        return NULL;
    return MG_TENSOR_RESULT(mg_full(device               ? device
                                    : mg_is_float(dtype) ? mg_default_device
                                                         : &mg_cpu,
                                    dtype, shape, value));
}

PyMethodDef mg_shape_functions[] = {
    {"cat", MG_KEYWORDS(cat), "Join tensors along an axis."},
    {"full", full, METH_VARARGS, "full(shape, value, dtype, device)."},
    {0},
};
