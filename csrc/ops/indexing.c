/* Selecting rows by index: embeddings, tensor indexing, and removing or restoring padding. */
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
    mg_tensor *local = mg_empty_like(index);
    const int32_t *from = mg_data(index);
    int32_t *to = mg_data(local);
    for (int64_t i = 0, end = local ? mg_numel(local) : 0; i < end; i++)
        to[i] = from[i] >= first && from[i] < first + count ? (int32_t)(from[i] - first) : -1;
    return local;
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

/* Fills the three lists of mg_scatter_args, `count + 1` apart, and returns the number of segments. Sorting on the host
 * gives each row of the table one writer and a fixed order of summation. */
static int64_t group_by_row(int32_t *lists, int64_t *keys, const int32_t *index, int64_t count) {
    int32_t *target = lists, *begin = target + count + 1, *order = begin + count + 1, valid = 0;
    for (int64_t i = 0; i < count; i++)
        if (index[i] >= 0)
            keys[valid++] = (int64_t)index[i] << 32 | i;
    qsort(keys, (size_t)valid, sizeof *keys, compare_keys);
    int64_t segments = 0;
    for (int32_t i = 0; i < valid; i++) {
        order[i] = (int32_t)(keys[i] & INT32_MAX);
        if (!i || keys[i] >> 32 != target[segments - 1]) {
            target[segments] = (int32_t)(keys[i] >> 32);
            begin[segments++] = i;
        }
    }
    begin[segments] = valid;
    return segments;
}

/* table[index[i]] += scale * rows[i], where the table is fp32. */
static int scatter_add(mg_tensor *table, const mg_tensor *index, const mg_tensor *rows, float scale) {
    const int64_t count = mg_numel(index);
    mg_tensor *lists = mg_full(&mg_cpu, MG_I32, MG_SHAPE(3, count + 1), 0);
    mg_tensor *keys = mg_empty(&mg_cpu, MG_I64, MG_SHAPE(count));
    if (!table || !lists || !keys)
        return -1;
    const int64_t segments = group_by_row(mg_data(lists), mg_data(keys), mg_data(index), count);
    const int32_t *target = mg_data(mg_to_device(lists, mg_device_of(rows)));
    if (!target)
        return -1;
    const mg_scatter_args args = {rows->dtype,   segments,           row_length(table->shape),
                                  target,        target + count + 1, target + 2 * (count + 1),
                                  mg_data(rows), mg_data(table),     scale};
    return segments && args.cols ? mg_kernels_of(rows)->scatter_add_rows(&args) : 0;
}

static int take_rows_backward(mg_node *n) {
    return scatter_add(mg_grad_buffer(n, 0, NULL), n->saved[0], n->grad[0], *(float *)n->attrs);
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

static int add_rows_backward(mg_node *n) {
    if (mg_needs_input_grad(n, 1) && mg_accumulate_grad(n, 1, gather(n->grad[0], n->saved[0])) < 0)
        return -1;
    return mg_accumulate_grad(n, 0, n->grad[0]);
}

mg_tensor *mg_add_rows(mg_tensor *table, mg_tensor *index, mg_tensor *rows) {
    if (!index || mg_expect_float("index_add", "the input", table) < 0)
        return NULL;
    if (!table->shape.ndim || index->shape.ndim != 1)
        return mg_fail(MG_EVALUE, "index_add: cannot index shape %s by shape %s", mg_shape_str(table->shape).text,
                       mg_shape_str(index->shape).text);
    mg_shape shape = table->shape;
    shape.dim[0] = mg_numel(index);
    index = mg_checked_indices("index", index, table->shape.dim[0]);
    if (!index || mg_expect("index_add", "the source", rows, shape, table) < 0)
        return NULL;
    mg_tensor *sum = mg_copy_as(table, MG_F32);
    if (scatter_add(sum, index, rows, 1) < 0)
        return NULL;
    return mg_record(mg_as_dtype(sum, table->dtype), &(mg_op){"index_add", add_rows_backward, {table, rows}, {index}});
}

/* ---- Unpad and Repad. Each is the other's gradient. ---- */

/* For each entry of the flattened padded batch, its position in `indices` or -1. */
static mg_tensor *invert(const char *op, const mg_tensor *indices, int64_t padded) {
    if (indices && indices->shape.ndim != 1)
        return mg_fail(MG_EVALUE, "%s: the indices have shape %s, expected [tokens]", op,
                       mg_shape_str(indices->shape).text);
    mg_tensor *inverse = indices ? mg_full(&mg_cpu, MG_I32, MG_SHAPE(padded), -1) : NULL;
    const int32_t *index = mg_data(indices);
    int32_t *position = mg_data(inverse);
    for (int32_t i = 0; inverse && i < mg_numel(indices); i++) {
        if (position[index[i]] >= 0)
            return mg_fail(MG_EVALUE, "%s: index %d is repeated, at positions %d and %d", op, index[i],
                           position[index[i]], i);
        position[index[i]] = i;
    }
    return inverse;
}

mg_tensor *mg_unpad(mg_tensor *x, mg_tensor *indices) {
    if (!x)
        return NULL;
    if (x->shape.ndim < 2)
        return mg_fail(MG_EVALUE, "Unpad: the input has shape %s, expected [b, s, ...]", mg_shape_str(x->shape).text);
    mg_shape flat = MG_SHAPE(x->shape.dim[0] * x->shape.dim[1]);
    for (int axis = 2; axis < x->shape.ndim; axis++)
        flat.dim[flat.ndim++] = x->shape.dim[axis];
    indices = mg_checked_indices("Unpad: index", indices, flat.dim[0]);
    mg_tensor *inverse = invert("Unpad", indices, flat.dim[0]);
    return inverse ? mg_permute_rows(mg_reshape(x, flat), indices, inverse) : NULL;
}

mg_tensor *mg_repad(mg_tensor *x, mg_tensor *indices, int64_t samples, int64_t columns) {
    if (!x)
        return NULL;
    if (samples < 0 || columns < 0 || samples > INT32_MAX / mg_max(columns, 1))
        return mg_fail(MG_EVALUE, "Repad: a batch of %" PRId64 " x %" PRId64 " tokens must have between 0 and 2^31 - 1",
                       samples, columns);
    indices = mg_checked_indices("Repad: index", indices, samples * columns);
    mg_tensor *inverse = invert("Repad", indices, samples * columns);
    if (inverse && (!x->shape.ndim || x->shape.dim[0] != mg_numel(indices)))
        return mg_fail(MG_EVALUE, "Repad: the input has shape %s, expected a row for each of the %" PRId64 " indices",
                       mg_shape_str(x->shape).text, mg_numel(indices));
    return inverse ? mg_permute_rows(x, inverse, indices) : NULL;
}
