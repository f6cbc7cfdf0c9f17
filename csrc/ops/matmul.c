/* GEMMs on tensors, and the differentiable matmul. */
#include "tensor_ops.h"

/* With `batched`, the three tensors are [batch, rows, cols]. */
static int launch(mg_tensor *c, mg_gemm_operands p, bool batched) {
    if (!c || !p.a || !p.b)
        return -1;
    if (!mg_numel(c))
        return 0;
    const int64_t batch = batched ? c->shape.dim[0] : 1;
    const mg_gemm_args args = {
        .dtype = p.a->dtype,
        .out_dtype = c->dtype,
        .batch = batch,
        .m = mg_rows(c) / batch,
        .n = mg_cols(c),
        .k = p.trans_a ? mg_rows(p.a) / batch : mg_cols(p.a),
        .a = mg_data(p.a),
        .b = mg_data(p.b),
        .bias = mg_data(p.bias),
        .c = mg_data(c),
        .lda = mg_cols(p.a),
        .ldb = mg_cols(p.b),
        .ldc = mg_cols(c),
        .batch_a = mg_numel(p.a) / batch,
        .batch_b = mg_numel(p.b) / batch,
        .batch_c = mg_numel(c) / batch,
        .trans_a = p.trans_a,
        .trans_b = p.trans_b,
        .accumulate = p.accumulate,
        .alpha = p.alpha,
        .addend = mg_data(p.addend),
        .beta = p.beta,
    };
    if (mg_max(mg_max(args.m, args.n), args.k) > INT32_MAX)
        return mg_refuse(MG_EVALUE, "matmul: a side of %s or %s is above 2^31", mg_shape_str(p.a->shape).text,
                         mg_shape_str(p.b->shape).text);
    if (args.k)
        return mg_kernels_of(c)->gemm(&args);
    if (!p.accumulate && mg_fill(c, 0) < 0)
        return -1;
    return p.bias ? mg_add_into(c, mg_detach(p.bias)) : 0;
}

int mg_gemm(mg_tensor *c, mg_gemm_operands operands) { return launch(c, operands, false); }

static int batched_backward(mg_node *n) {
    mg_tensor *a = n->saved[0], *b = n->saved[1], *g = n->grad[0];
    const mg_gemm_operands gemms[] = {{g, b, .trans_b = true, .alpha = 1}, {a, g, .trans_a = true, .alpha = 1}};
    for (int i = 0; i < 2; i++) {
        mg_tensor *grad = mg_needs_input_grad(n, i) ? mg_empty_like(n->saved[i]) : NULL;
        if (mg_needs_input_grad(n, i) && (launch(grad, gemms[i], true) < 0 || mg_accumulate_grad(n, i, grad) < 0))
            return -1;
    }
    return 0;
}

static mg_tensor *batched(mg_tensor *a, mg_tensor *b) {
    if (!a || !b)
        return NULL;
    mg_tensor *c = mg_empty(mg_device_of(a), a->dtype, mg_with_cols(a, mg_cols(b)));
    if (launch(c, (mg_gemm_operands){a, b, .alpha = 1}, true) < 0)
        return NULL;
    return mg_record(c, &(mg_op){"matmul", batched_backward, .in = {a, b}, .saved = {a, b}});
}

/* x broadcast over the leading axes of `shape`, as [batch, rows, cols]. */
static mg_tensor *as_batch(mg_tensor *x, mg_shape shape) {
    const int64_t rows = x->shape.dim[x->shape.ndim - 2], cols = mg_cols(x);
    shape.ndim -= 2;
    const int64_t batch = mg_shape_numel(shape);
    shape.dim[shape.ndim++] = rows;
    shape.dim[shape.ndim++] = cols;
    return mg_reshape(mg_expand(x, shape), MG_SHAPE(batch, rows, cols));
}

mg_tensor *mg_matmul(mg_tensor *a, mg_tensor *b) {
    if (!b || mg_expect_float("matmul", "the left operand", a) < 0 ||
        mg_expect("matmul", "the right operand", b, b->shape, a) < 0)
        return NULL;
    if (a->shape.ndim < 2 || b->shape.ndim < 2 || mg_cols(a) != b->shape.dim[b->shape.ndim - 2])
        return mg_fail(MG_EVALUE, "matmul: shapes %s and %s are not [..., m, k] and [..., k, n]",
                       mg_shape_str(a->shape).text, mg_shape_str(b->shape).text);
    if (b->shape.ndim == 2) {
        mg_tensor *rows = mg_reshape(a, MG_SHAPE(1, mg_rows(a), mg_cols(a)));
        return mg_reshape(batched(rows, as_batch(b, b->shape)), mg_with_cols(a, mg_cols(b)));
    }
    const mg_shape shorter = a->shape.ndim < b->shape.ndim ? a->shape : b->shape;
    mg_shape shape = a->shape.ndim < b->shape.ndim ? b->shape : a->shape;
    for (int i = 0, axis = shape.ndim - shorter.ndim; i < shorter.ndim - 2; i++, axis++)
        shape.dim[axis] = shape.dim[axis] == 1 ? shorter.dim[i] : shape.dim[axis];
    shape.dim[shape.ndim - 2] = a->shape.dim[a->shape.ndim - 2];
    shape.dim[shape.ndim - 1] = mg_cols(b);
    mg_tensor *left = as_batch(a, shape);
    return mg_reshape(batched(left, left ? as_batch(b, shape) : NULL), shape);
}
