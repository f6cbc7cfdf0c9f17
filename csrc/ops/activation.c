/* An MLP's activation function, gated or not: fused with the linear layer that follows, or alone if that layer is a
 * user's. */
#include "fused.h"

#include <inttypes.h>

static int activation_backward(mg_node *n) {
    mg_activation_args args = *(mg_activation_args *)n->attrs;
    mg_tensor *x = mg_writable(n->saved[0]), *y = mg_writable(n->grad[0]);
    args.x = mg_data(x);
    args.y = mg_data(y);
    return !x || !y || (mg_numel(y) && mg_kernels_of(x)->activation_backward(&args) < 0) ? -1
                                                                                         : mg_accumulate_grad(n, 0, x);
}

mg_tensor *mg_activate(mg_tensor *x, mg_activation function, mg_gate gate) {
    if (mg_expect_float("activation", "the input", x) < 0)
        return NULL;
    if (function > MG_IDENTITY || gate > MG_GATE_SECOND)
        return mg_fail(MG_EVALUE, "activation: there is no function %u with gate %u", function, gate);
    if (gate && mg_cols(x) % 2)
        return mg_fail(MG_EVALUE, "activation: a gate needs an even width, not %" PRId64, mg_cols(x));
    const int64_t cols = gate ? mg_cols(x) / 2 : mg_cols(x);
    mg_tensor *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, cols));
    const mg_activation_args args = {x->dtype, function, gate, mg_rows(x), cols, mg_data(x), mg_data(y)};
    if (!y || (mg_numel(y) && mg_kernels_of(x)->activation_forward(&args) < 0))
        return NULL;
    return mg_record(y, &(mg_op){"activation", activation_backward, {x}, {x}, MG_ATTRS(args)});
}

typedef struct {
    mg_linear_state state;
    mg_activation_args args;
} mlp_attrs;

static int activation_linear_backward(mg_node *n) {
    mlp_attrs *attrs = n->attrs;
    mg_activation_args args = attrs->args;
    mg_tensor *x = mg_writable(n->saved[0]), *y = mg_linear_dgrad(n);
    mg_tensor *cached = mg_take_cached(&attrs->state.input, n->in[0].device);
    args.skips_value = cached != NULL;
    args.x = mg_data(x);
    args.y = mg_data(y);
    if (!x || !y || mg_fuse_with_linear_backward(n, 0, x, &args.dx_sums, &args.amax) < 0 ||
        (mg_numel(y) && mg_kernels_of(x)->activation_backward(&args) < 0))
        return -1;
    return mg_accumulate_grad(n, 0, x) < 0 ? -1 : mg_linear_wgrad(n, n->grad[0], cached ? cached : y, 1);
}

mg_tensor *mg_activation_linear(mg_tensor *x, mg_activation function, mg_gate gate, mg_linear_params params) {
    if (!x || mg_expect_float("mlp", "the weight", params.weight) < 0)
        return NULL;
    const int64_t cols = mg_cols(params.weight);
    if (mg_expect("mlp", "the activation's input", x, mg_with_cols(x, gate ? 2 * cols : cols), params.weight) < 0)
        return NULL;
    mg_tensor *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, cols));
    mlp_attrs attrs = {.args = {x->dtype, function, gate, mg_rows(x), cols, mg_data(x), mg_data(y)}};
    if (mg_check_linear("mlp", y, params) < 0 ||
        (mg_needs_amax(params.fp8) && mg_prepare_amax(y, &attrs.args.amax) < 0))
        return NULL;
    const mg_op op = {
        "mlp", activation_linear_backward, {x, params.weight, params.bias}, {x, params.weight}, MG_ATTRS(attrs)};
    return mg_numel(y) && mg_kernels_of(x)->activation_forward(&attrs.args) < 0 ? NULL
                                                                                : mg_run_linear(op, y, params, y);
}
