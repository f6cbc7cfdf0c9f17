/* The second half of an MLP: an activation, gated or not, and the linear layer that reads it. */
#include "fused.h"

typedef struct {
    mg_linear_state state;
    mg_activation_args args;
} mlp_attrs;

static int activation_linear_backward(mg_node *n) {
    mlp_attrs *attrs = n->attrs;
    mg_activation_args args = attrs->args;
    mg_tensor *x = mg_writable(n->saved[0]), *y = mg_linear_dgrad(n->grad[0], n->saved[1]);
    mg_tensor *kept = mg_take_cached(&attrs->state.input, n->in[0].device);
    args.skips_value = kept != NULL;
    args.x = mg_data(x);
    args.y = mg_data(y);
    if (!x || !y || mg_bias_gradient_sums(n, 0, x, &args.dx_sums) < 0 ||
        (mg_numel(y) && mg_kernels_of(x)->activation_backward(&args) < 0))
        return -1;
    return mg_accumulate_grad(n, 0, x) < 0 ? -1 : mg_linear_wgrad(n, n->grad[0], kept ? kept : y, 1);
}

mg_tensor *mg_activation_linear(mg_tensor *x, mg_activation function, mg_gate gate, mg_linear_params params) {
    if (!x || mg_expect_float("mlp", "the weight", params.weight) < 0)
        return NULL;
    const int64_t cols = mg_cols(params.weight);
    if (mg_expect("mlp", "the activation's input", x, mg_with_cols(x, gate ? 2 * cols : cols), params.weight) < 0)
        return NULL;
    mg_tensor *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, cols));
    const mlp_attrs attrs = {.args = {x->dtype, function, gate, mg_rows(x), cols, mg_data(x), mg_data(y)}};
    if (!y || (mg_numel(y) && mg_kernels_of(x)->activation_forward(&attrs.args) < 0))
        return NULL;
    const mg_op op = {
        "mlp", activation_linear_backward, {x, params.weight, params.bias}, {x, params.weight}, MG_ATTRS(attrs)};
    return mg_record_linear(mg_linear_forward("mlp", y, params), &op, y);
}
