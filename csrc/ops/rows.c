/* Taking rows by index: embeddings, indexing, and dropping or restoring padding. */
#include <inttypes.h>
#include <stdlib.h>

#include "tensor_ops.h"

mg_tensor *mg_checked_indices(const char *what, mg_tensor *index, int64_t end) {
    if (index && index->dtype != MG_I64 && index->dtype != MG_I32)
        return mg_fail(MG_ETYPE, "each %s must be an int64 or int32, not a %s", what, mg_dtype_name(index->dtype));
    index = mg_as_dtype(mg_to_device(index, &mg_cpu), MG_I64);
    const int64_t *values = mg_data(index);
    end = mg_min(end, INT32_MAX);
    for (int64_t i = 0, count = index ? mg_numel(index) : 0; i < count; i++)
        if (values[i] < 0 || values[i] >= end)
            return mg_fail(MG_EINDEX, "%s %" PRId64 " at position %" PRId64 " is outside [0, %" PRId64 ")", what,
                           values[i], i, end);
    return mg_copy_as(index, MG_I32);
}

mg_tensor *mg_local_indices(mg_tensor *index, int64_t first, int64_t count) {
    mg_tensor *own = mg_empty_like(index);
    const int32_t *from = mg_data(index);
    int32_t *to = mg_data(own);
    for (int64_t i = 0, end = own ? mg_numel(own) : 0; i < end; i++)
        to[i] = from[i] >= first && from[i] < first + count ? (int32_t)(from[i] - first) : -1;
    return own;
}

static int64_t row_length(mg_shape table) {
    table.dim[0] = 1;
    return mg_shape_numel(table);
}

static mg_tensor *gather(mg_tensor *table, mg_tensor *index) {
    if (!table || !index)
        return NULL;
    if (!table->shape.ndim || index->shape.ndim + table->shape.ndim - 1 > MG_MAX_DIMS)
        return mg_fail(MG_EVALUE, "cannot index shape %s by shape %s", mg_shape_str(table->shape).text,
                       mg_shape_str(index->shape).text);
    mg_shape shape = index->shape;
    for (int axis = 1; axis < table->shape.ndim; axis++)
        shape.dim[shape.ndim++] = table->shape.dim[axis];
    mg_tensor *out = mg_empty(mg_device_of(table), table->dtype, shape);
    const mg_gather_args args = {mg_numel(index), row_length(table->shape) * mg_dtype_size(table->dtype),
                                 mg_data(table), mg_data(mg_to_device(index, mg_device_of(table))), mg_data(out)};
    return !out || !args.index || (mg_numel(out) && mg_kernels_of(table)->gather_rows(&args) < 0) ? NULL : out;
}

static int compare_keys(const void *a, const void *b) {
    const int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

/* Fills the three lists of mg_scatter_args, `count + 1` apart, and returns the number of segments. Sorting on the
 * host is what gives each row of the table one writer and a fixed order of sums. */
static int64_t group_by_row(int32_t *lists, int64_t *keys, const int32_t *index, int64_t count) {
    int32_t *target = lists, *begin = target + count + 1, *order = begin + count + 1, taken = 0;
    for (int64_t i = 0; i < count; i++)
        if (index[i] >= 0)
            keys[taken++] = (int64_t)index[i] << 32 | i;
    qsort(keys, (size_t)taken, sizeof *keys, compare_keys);
    int64_t segments = 0;
    for (int32_t i = 0; i < taken; i++) {
        order[i] = (int32_t)(keys[i] & INT32_MAX);
        if (!i || keys[i] >> 32 != target[segments - 1]) {
            target[segments] = (int32_t)(keys[i] >> 32);
            begin[segments++] = i;
        }
    }
    begin[segments] = taken;
    return segments;
}

static int take_rows_backward(mg_node *n) {
    mg_tensor *index = n->saved[0], *grad = n->grad[0], *table = mg_grad_buffer(n, 0, NULL);
    const int64_t count = mg_numel(index);
    mg_tensor *lists = mg_full(&mg_cpu, MG_I32, MG_SHAPE(3, count + 1), 0);
    mg_tensor *keys = mg_empty(&mg_cpu, MG_I64, MG_SHAPE(count));
    if (!table || !lists || !keys)
        return -1;
    const int64_t segments = group_by_row(mg_data(lists), mg_data(keys), mg_data(index), count);
    const int32_t *target = mg_data(mg_to_device(lists, mg_device_of(grad)));
    if (!target)
        return -1;
    const mg_scatter_args args = {grad->dtype,   segments,           row_length(table->shape),
                                  target,        target + count + 1, target + 2 * (count + 1),
                                  mg_data(grad), mg_data(table),     *(float *)n->attrs};
    return segments && args.cols ? mg_kernels_of(grad)->scatter_add_rows(&args) : 0;
}

mg_tensor *mg_take_rows(mg_tensor *table, mg_tensor *index, float grad_scale) {
    return mg_record(gather(table, index),
                     &(mg_op){"lookup", take_rows_backward, {table}, {index}, MG_ATTRS(grad_scale)});
}

static int move_rows_backward(mg_node *n) { return mg_accumulate_grad(n, 0, gather(n->grad[0], n->saved[0])); }

mg_tensor *mg_permute_rows(mg_tensor *table, mg_tensor *index, mg_tensor *inverse) {
    const mg_op op = {"move rows", move_rows_backward, .in = {table}, .saved = {inverse}};
    return inverse ? mg_record(gather(table, index), &op) : NULL;
}
