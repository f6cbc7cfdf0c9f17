/* The end of a Mamba mixer: the gate, the norm, and the linear layer that reads them. Keeps y and z alone, and finds
 * the norm's output again in the backward pass. */
#include "mamba.h"

#include <inttypes.h>

enum { Y, WEIGHT, BIAS, THROUGH, GAIN };

typedef struct {
    mg_linear_state state;
    mg_gated_norm_args args;
} gate_attrs;

static int gate_backward(mg_node *n) {
    mg_gated_norm_args args = ((gate_attrs *)n->attrs)->args;
    mg_tensor *y = mg_writable(n->saved[Y]), *out = mg_project_input_gradient(n->grad[0], n->saved[WEIGHT]);
    mg_tensor *grad = mg_empty_like(n->saved[THROUGH]); /* the scan's backward pass fills all but z's part */
    args.z = mg_data(n->saved[THROUGH]);
    args.weight = mg_data(n->saved[GAIN]);
    args.y = mg_data(y);
    args.out = mg_data(out);
    args.dz = mg_data(grad);
    args.d_weight = mg_data(mg_grad_buffer(n, GAIN, NULL));
    if (!y || !out || !grad || !args.d_weight ||
        (args.tokens && mg_kernels_of(y)->mamba->gated_norm_backward(&args) < 0))
        return -1;
    if (mg_send(n, Y, y) < 0 || mg_send(n, THROUGH, grad) < 0)
        return -1;
    return mg_project_parameter_gradients(n, n->grad[0], out, 1);
}

mg_tensor *mg_gated_norm_linear(mg_tensor *y, mg_tensor *through, mg_tensor *weight, int groups, float eps,
                                mg_affine affine) {
    if (!y || mg_expect("mamba", "the norm's weight", weight, MG_SHAPE(mg_cols(y)), y) < 0)
        return NULL;
    const int64_t channels = mg_cols(y);
    if (groups < 1 || channels % groups)
        return mg_fail(MG_EVALUE, "mamba: %" PRId64 " channels do not divide into the norm's %d groups", channels,
                       groups);
    mg_tensor *out = mg_empty_like(y);
    const mg_gated_norm_args args = {y->dtype, mg_rows(y),       channels,        channels / groups, mg_cols(through),
                                     eps,      mg_data(through), mg_data(weight), mg_data(y),        mg_data(out)};
    if (!out || (args.tokens && mg_kernels_of(y)->mamba->gated_norm_forward(&args) < 0))
        return NULL;
    const gate_attrs attrs = {.args = args};
    const mg_op op = {"mamba gate",
                      gate_backward,
                      {y, affine.weight, affine.bias, through, weight},
                      {y, affine.weight, NULL, through, weight},
                      MG_ATTRS(attrs)};
    return mg_record_linear(mg_project("mamba", out, affine), &op, NULL);
}
