/* The end of a Mamba mixer: the gate, the norm, and the linear layer that reads them. Keeps y and z alone, and finds
 * the norm's output again in the backward pass. */
#include "mamba.h"

#include <inttypes.h>

enum { Y, WEIGHT, BIAS, PASSTHROUGH, GAIN };

typedef struct {
    mg_linear_state state;
    mg_gated_norm_args args;
} gate_attrs;

static int gate_backward(mg_node *n) {
    mg_gated_norm_args args = ((gate_attrs *)n->attrs)->args;
    mg_tensor *y = mg_writable(n->saved[Y]), *out = mg_linear_dgrad(n->grad[0], n->saved[WEIGHT]);
    mg_tensor *grad = mg_empty_like(n->saved[PASSTHROUGH]); /* the scan's backward pass fills all but z's part */
    args.z = mg_data(n->saved[PASSTHROUGH]);
    args.weight = mg_data(n->saved[GAIN]);
    args.y = mg_data(y);
    args.out = mg_data(out);
    args.dz = mg_data(grad);
    args.d_weight = mg_data(mg_grad_buffer(n, GAIN, NULL));
    if (!y || !out || !grad || !args.d_weight || (args.tokens && mg_kernels_of(y)->gated_norm_backward(&args) < 0))
        return -1;
    if (mg_accumulate_grad(n, Y, y) < 0 || mg_accumulate_grad(n, PASSTHROUGH, grad) < 0)
        return -1;
    return mg_linear_wgrad(n, n->grad[0], out, 1);
}

mg_tensor *mg_gated_norm_linear(mg_tensor *y, mg_tensor *passthrough, mg_tensor *weight, int groups, float eps,
                                mg_linear_params params) {
    if (!y || mg_expect("mamba", "the norm's weight", weight, MG_SHAPE(mg_cols(y)), y) < 0)
        return NULL;
    const int64_t channels = mg_cols(y);
    if (groups < 1 || channels % groups)
        return mg_fail(MG_EVALUE, "mamba: %" PRId64 " channels do not divide into the norm's %d groups", channels,
                       groups);
    mg_tensor *out = mg_empty_like(y);
    const mg_gated_norm_args args = {
        y->dtype, mg_rows(y),           channels,        channels / groups, mg_cols(passthrough),
        eps,      mg_data(passthrough), mg_data(weight), mg_data(y),        mg_data(out)};
    if (!out || (args.tokens && mg_kernels_of(y)->gated_norm_forward(&args) < 0))
        return NULL;
    const gate_attrs attrs = {.args = args};
    const mg_op op = {"mamba gate",
                      gate_backward,
                      {y, params.weight, params.bias, passthrough, weight},
                      {y, params.weight, NULL, passthrough, weight},
                      MG_ATTRS(attrs)};
    return mg_record_linear(mg_linear_forward("mamba", out, params), &op, NULL);
}
