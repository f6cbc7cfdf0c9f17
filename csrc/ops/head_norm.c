/* QK norm: the model's norm over each query and key head of the fused projection. */
#include "attention.h"

/* The node's inputs are qkv, the two weights, then the two biases. */
static int head_norm_backward(mg_node *n) {
    mg_head_norm_args args = *(mg_head_norm_args *)n->attrs;
    mg_tensor *dx = mg_empty_like(n->grad[0]);
    args.x = mg_data(n->saved[0]);
    args.dy = mg_data(n->grad[0]);
    args.dx = mg_data(dx);
    for (int i = 0; i < 2; i++) {
        args.weight[i] = mg_data(n->saved[1 + i]);
        args.d_weight[i] = mg_data(mg_grad_buffer(n, 1 + i, NULL));
        args.d_bias[i] = args.bias[i] ? mg_data(mg_grad_buffer(n, 3 + i, NULL)) : NULL;
        if (!args.d_weight[i] || (args.bias[i] && !args.d_bias[i]))
            return -1;
    }
    return !dx || (args.groups && mg_kernels_of(dx)->head_norm_backward(&args) < 0) ? -1 : mg_accumulate_grad(n, 0, dx);
}

mg_tensor *mg_head_norm(mg_tensor *qkv, mg_head_layout heads, const mg_norm norms[2]) {
    if (mg_expect_float("QK norm", "the input", qkv) < 0 ||
        mg_expect("QK norm", "the input", qkv, mg_with_cols(qkv, mg_qkv_width(heads)), qkv) < 0)
        return NULL;
    if (norms[0].rms != norms[1].rms || norms[0].eps != norms[1].eps || norms[0].gain_offset != norms[1].gain_offset ||
        !norms[0].bias != !norms[1].bias)
        return mg_fail(MG_EVALUE, "QK norm: the norms of the queries and of the keys differ in their settings");
    mg_tensor *y = mg_empty_like(qkv);
    mg_head_norm_args args = {
        qkv->dtype,   mg_rows(qkv) * heads.groups, heads.heads_per_group, heads.head_size, norms[0].rms,
        norms[0].eps, norms[0].gain_offset,        mg_data(qkv),          .y = mg_data(y)};
    for (int i = 0; i < 2; i++) {
        if (mg_expect("QK norm", "a weight", norms[i].weight, MG_SHAPE(heads.head_size), qkv) < 0 ||
            (norms[i].bias && mg_expect("QK norm", "a bias", norms[i].bias, MG_SHAPE(heads.head_size), qkv) < 0))
            return NULL;
        args.weight[i] = mg_data(norms[i].weight);
        args.bias[i] = mg_data(norms[i].bias);
    }
    if (!y || (args.groups && mg_kernels_of(y)->head_norm_forward(&args) < 0))
        return NULL;
    return mg_record(y, &(mg_op){"QK norm",
                                 head_norm_backward,
                                 {qkv, norms[0].weight, norms[1].weight, norms[0].bias, norms[1].bias},
                                 {qkv, norms[0].weight, norms[1].weight},
                                 MG_ATTRS(args)});
}
