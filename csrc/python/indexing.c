/* Reading and writing tensor[key]. */
#include "tensor.h"

static int push_axis(mg_strided_view *view, int64_t size, int64_t stride) {
    if (view->shape.ndim == MG_MAX_DIMS)
        return mg_refuse(MG_EINDEX, "the result would have more than %d axes", MG_MAX_DIMS);
    view->stride[view->shape.ndim] = stride;
    view->shape.dim[view->shape.ndim++] = size;
    return 0;
}

static int index_axis(mg_strided_view *view, PyObject *item, int64_t size, int64_t stride) {
    if (PySlice_Check(item)) {
        Py_ssize_t start, stop, step;
        if (PySlice_Unpack(item, &start, &stop, &step) < 0)
            return -1;
        const Py_ssize_t count = PySlice_AdjustIndices(size, &start, &stop, step);
        view->first += count ? start * stride : 0;
        return push_axis(view, count, count > 1 ? step * stride : stride);
    }
    if (PyBool_Check(item) || !PyIndex_Check(item))
        return mg_refuse(MG_ETYPE, "an index is made of integers, slices, None, ... and arrays; got %s",
                         Py_TYPE(item)->tp_name);
    const Py_ssize_t index = PyNumber_AsSsize_t(item, PyExc_IndexError);
    if (PyErr_Occurred() || index < -size || index >= size)
        return mg_refuse(MG_EINDEX, "index %zd is outside an axis of size %zd", index, (Py_ssize_t)size);
    view->first += (index < 0 ? index + size : index) * stride;
    return 0;
}

static int view_of(const mg_tensor *t, PyObject *key, mg_strided_view *view) {
    const bool is_tuple = PyTuple_Check(key);
    const Py_ssize_t count = is_tuple ? PyTuple_GET_SIZE(key) : 1;
    PyObject **items = is_tuple ? PySequence_Fast_ITEMS(key) : &key;
    Py_ssize_t unindexed_axes = t->shape.ndim;
    for (Py_ssize_t i = 0; i < count; i++)
        unindexed_axes -= items[i] != Py_None && items[i] != Py_Ellipsis;
    if (unindexed_axes < 0)
        return mg_refuse(MG_EINDEX, "too many indices for shape %s", mg_shape_str(t->shape).text);
    const mg_strided_view contiguous = mg_contiguous_view(t->shape);
    *view = (mg_strided_view){0};
    int axis = 0, status = 0;
    for (Py_ssize_t i = 0; i <= count && status == 0; i++) {
        PyObject *item = i < count ? items[i] : Py_Ellipsis;
        if (item == Py_Ellipsis) {
            for (; unindexed_axes && status == 0; unindexed_axes--, axis++)
                status = push_axis(view, t->shape.dim[axis], contiguous.stride[axis]);
        } else if (item == Py_None) {
            status = push_axis(view, 1, 0);
        } else {
            status = index_axis(view, item, t->shape.dim[axis], contiguous.stride[axis]);
            axis++;
        }
    }
    return status;
}

static bool is_array_index(PyObject *key) { return !PyTuple_Check(key) && PySequence_Check(key); }

/* Advanced indexing with an array inside a tuple is implemented in megac/core/tensor_ops.py. */
static bool has_array_in_tuple(PyObject *key) {
    for (Py_ssize_t i = 0; PyTuple_Check(key) && i < PyTuple_GET_SIZE(key); i++)
        if (PySequence_Check(PyTuple_GET_ITEM(key, i)))
            return true;
    return false;
}

/* t[mask]: flattens the axes that the mask covers, and selects the rows where it is true. */
static mg_tensor *masked_select(mg_tensor *t, mg_tensor *mask) {
    mg_shape leading = t->shape, rows = MG_SHAPE(mg_numel(mask));
    leading.ndim = (int)mg_min(leading.ndim, mask->shape.ndim);
    if (!mask->shape.ndim || !mg_same_shape(leading, mask->shape))
        return mg_fail(MG_EINDEX, "a mask of shape %s does not index shape %s", mg_shape_str(mask->shape).text,
                       mg_shape_str(t->shape).text);
    for (int axis = leading.ndim; axis < t->shape.ndim; axis++)
        rows.dim[rows.ndim++] = t->shape.dim[axis];
    const bool *chosen = mg_data(mg_to_device(mask, &mg_cpu));
    mg_tensor *index = chosen && rows.dim[0] <= INT32_MAX ? mg_empty(&mg_cpu, MG_I32, MG_SHAPE(rows.dim[0])) : NULL;
    if (!index)
        return chosen ? mg_fail(MG_EMEMORY, "a mask of shape %s is too large", mg_shape_str(mask->shape).text) : NULL;
    int32_t *entries = mg_data(index), count = 0;
    for (int32_t i = 0; i < rows.dim[0]; i++)
        if (chosen[i])
            entries[count++] = i;
    return mg_take_rows(mg_reshape(t, rows), mg_flat_view(index, 0, MG_SHAPE(count)), 1);
}

/* Adds `rows` to negative indices. Those out of range are left unchanged, so that the error shows what was given. */
static mg_tensor *wrap_negative(mg_tensor *index, int64_t rows) {
    const mg_value given = MG_T(index), length = {MG_IS_INT, NULL, (double)rows};
    mg_tensor *moved = MG_MAP(MG_ADD, given, length);
    mg_tensor *applies = MG_MAP(MG_AND, MG_T(MG_MAP(MG_LT, given, MG_F(0))), MG_T(MG_MAP(MG_LE, MG_F(0), MG_T(moved))));
    return MG_MAP(MG_WHERE, MG_T(applies), MG_T(moved), given);
}

static mg_tensor *get_item(mg_tensor *t, PyObject *key) {
    mg_strided_view view;
    if (!t || !is_array_index(key))
        return !t || view_of(t, key, &view) < 0 ? NULL : mg_read_view(t, view);
    mg_tensor *index = mg_py_as_tensor(key);
    if (index && index->dtype == MG_BOOL)
        return masked_select(t, index);
    const int64_t rows = t->shape.ndim ? t->shape.dim[0] : 0;
    return mg_take_rows(t, mg_checked_indices("index", wrap_negative(index, rows), rows), 1);
}

PyObject *mg_py_get_item(PyObject *self, PyObject *key) {
    return has_array_in_tuple(key) ? PyObject_CallMethod(self, "_index", "(O)", key)
                                   : MG_TENSOR_RESULT(get_item(mg_py_tensor(self), key));
}

static int set_item(mg_tensor *t, PyObject *key, PyObject *value) {
    mg_strided_view view;
    if (!t || !value)
        return t ? mg_refuse(MG_ETYPE, "a tensor's elements cannot be deleted") : -1;
    return view_of(t, key, &view) < 0 ? -1 : mg_py_overwrite(t, view, mg_py_as_tensor(value));
}

int mg_py_set_item(PyObject *self, PyObject *key, PyObject *value) {
    if (value && (is_array_index(key) || has_array_in_tuple(key)))
        return mg_py_status(PyObject_CallMethod(self, "_index_put", "OO", key, value));
    return mg_py_status(MG_NONE_RESULT(set_item(mg_py_tensor(self), key, value)));
}
