/* Dropping a batch's padding by a list of the cells to keep, and putting it back. Each is the other's gradient. */
#include <inttypes.h>

#include "tensor_ops.h"

/* For each cell, its place in `indices` or -1. */
static mg_tensor *invert(const char *op, const mg_tensor *indices, int64_t cells) {
    if (indices && indices->shape.ndim != 1)
        return mg_fail(MG_EVALUE, "%s: the indices have shape %s, expected [tokens]", op,
                       mg_shape_str(indices->shape).text);
    mg_tensor *inverse = indices ? mg_full(&mg_cpu, MG_I32, MG_SHAPE(cells), -1) : NULL;
    const int32_t *cell = mg_data(indices);
    int32_t *place = mg_data(inverse);
    for (int32_t i = 0; inverse && i < mg_numel(indices); i++) {
        if (place[cell[i]] >= 0)
            return mg_fail(MG_EVALUE, "%s: index %d is repeated, at positions %d and %d", op, cell[i], place[cell[i]],
                           i);
        place[cell[i]] = i;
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
        return mg_fail(MG_EVALUE, "Repad: a batch of %" PRId64 " x %" PRId64 " cells must have between 0 and 2^31 - 1",
                       samples, columns);
    indices = mg_checked_indices("Repad: index", indices, samples * columns);
    mg_tensor *inverse = invert("Repad", indices, samples * columns);
    if (inverse && (!x->shape.ndim || x->shape.dim[0] != mg_numel(indices)))
        return mg_fail(MG_EVALUE, "Repad: the input has shape %s, expected a row for each of the %" PRId64 " indices",
                       mg_shape_str(x->shape).text, mg_numel(indices));
    return inverse ? mg_permute_rows(x, inverse, indices) : NULL;
}
