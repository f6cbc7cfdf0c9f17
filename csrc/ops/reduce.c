/* Sums, maxima, minima and sorting along an axis. */
#include "tensor_ops.h"

static int sum_backward(mg_node *n) { return mg_accumulate_grad(n, 0, mg_expand(n->grad[0], n->in[0].shape)); }

/* Elements that tie for the extreme share its gradient. */
static int extreme_backward(mg_node *n) {
    mg_tensor *is_extreme = MG_MAP(MG_EQ, MG_T(n->saved[0]), MG_T(n->saved[1]));
    mg_tensor *tie_grad = MG_MAP(MG_DIV, MG_T(n->grad[0]), MG_T(mg_reduce(MG_SUM, is_extreme, *(int *)n->attrs)));
    return mg_accumulate_grad(n, 0, MG_MAP(MG_WHERE, MG_T(is_extreme), MG_T(tie_grad), MG_F(0)));
}

mg_tensor *mg_reduce(mg_reduce_op op, mg_tensor *x, int axis) {
    if (!x)
        return NULL;
    mg_reduce_args args = {op, x->dtype, x->dtype, .outer = 1, .n = 1, .inner = 1, .in = mg_data(x)};
    if (op == MG_ARGMAX || (op == MG_SUM && !mg_is_float(x->dtype)))
        args.out_dtype = MG_I64;
    mg_shape shape = x->shape;
    for (int i = 0; i < shape.ndim; i++) {
        const bool reduced = axis < 0 || i == axis;
        *(reduced ? &args.n : i < axis ? &args.outer : &args.inner) *= shape.dim[i];
        shape.dim[i] = reduced ? 1 : shape.dim[i];
    }
    if (!args.n && op != MG_SUM)
        return mg_fail(MG_EVALUE, "a tensor of shape %s has no maximum or minimum along an empty axis",
                       mg_shape_str(x->shape).text);
    mg_tensor *out = mg_empty(mg_device_of(x), args.out_dtype, shape);
    args.out = mg_data(out);
    if (!out || (mg_numel(x) ? mg_kernels_of(x)->reduce(&args) : mg_fill(out, 0)) < 0)
        return NULL;
    if (op == MG_SUM)
        return mg_record(out, &(mg_op){"sum", sum_backward, .in = {x}});
    return op == MG_ARGMAX ? out : mg_record(out, &(mg_op){"max", extreme_backward, {x}, {x, out}, MG_ATTRS(axis)});
}

mg_tensor *mg_argsort(mg_tensor *x, bool descending) {
    mg_tensor *order = x ? mg_empty(mg_device_of(x), MG_I64, x->shape) : NULL;
    if (!order || !mg_numel(x))
        return order;
    const mg_argsort_args args = {x->dtype, mg_rows(x), mg_cols(x), descending, mg_data(x), mg_data(order)};
    return mg_kernels_of(x)->argsort(&args) < 0 ? NULL : order;
}

mg_tensor *mg_sum_to(mg_tensor *x, mg_shape shape) {
    for (int axis = 0; x && axis < x->shape.ndim; axis++) {
        const int target_axis = axis - (x->shape.ndim - shape.ndim);
        if (x->shape.dim[axis] != 1 && (target_axis < 0 || shape.dim[target_axis] == 1))
            x = mg_reduce(MG_SUM, x, axis);
    }
    return mg_reshape(x, shape);
}

int mg_add_column_sums(mg_tensor *total, const mg_tensor *x) {
    if (!total || !x)
        return -1;
    const mg_reduce_args args = {MG_SUM, x->dtype, MG_F32, 1, mg_rows(x), mg_cols(x), mg_data(x), mg_data(total), true};
    return mg_numel(x) ? mg_kernels_of(x)->reduce(&args) : 0;
}
