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

/* ---- In FP8. x is the largest activation that a layer saves, so it is saved in E4M3, as in DeepSeek-V3. The kernels
 * also cast their results, unless the scale depends on the result's amax. ---- */

enum { SAVED_X, SAVED_SCALES = 2 };

static int fp8_backward(mg_node *n) {
    mlp_attrs *attrs = n->attrs;
    mg_tensor *dy = mg_linear_dgrad(n), *dx = mg_empty(n->in[0].device, n->in[0].dtype, n->in[0].shape);
    mg_fp8_activation_args args = {attrs->args, mg_data(n->saved[SAVED_X]), mg_data(n->saved[SAVED_SCALES]),
                                   .dy = mg_data(dy)};
    mg_fp8_tensor y = {.amax = attrs->state.x.amax};
    bool needs_dx;
    if (!dy || !dx)
        return -1;
    mg_free_storage(dx); /* if its casts are enough, autograd passes on only its shape */
    if (mg_fuse_with_linear_backward(n, 0, dx, &args.activation.dx_sums, &args.activation.amax) < 0 ||
        mg_fuse_gradient_cast(n, 0, dx, &args.dx_cast, &needs_dx) < 0 || (needs_dx && mg_alloc_storage(dx) < 0) ||
        (mg_needs_input_grad(n, 1) && mg_prepare_fp8_cast(attrs->state.fp8, MG_FP8_INPUT, dy,
                                                          MG_FP8_TRANSPOSED | MG_FP8_AGAIN, &y, &args.y_cast) < 0))
        return -1;
    mg_hold_fp8(&attrs->state.x, y);
    args.activation.x = needs_dx ? mg_data(dx) : NULL;
    args.activation.y = NULL;
    if (mg_kernels_of(dx)->fp8_activation_backward(&args) < 0 || mg_accumulate_grad(n, 0, dx) < 0)
        return -1;
    return mg_linear_wgrad(n, n->grad[0], NULL, 1);
}

static mg_tensor *fp8_forward(mg_op op, mg_tensor *y, mg_linear_params params) {
    mg_device *device = mg_device_of(y);
    mg_fp8_activation_args args = {((const mlp_attrs *)op.attrs)->args};
    mg_fp8_tensor cast = {0};
    if (mg_any_requires_grad(op.in, MG_MAX_OP_INPUTS)) {
        op.saved[SAVED_X] = mg_empty(device, MG_E4M3, MG_SHAPE(mg_fp8_saved_bytes(&args.activation)));
        op.saved[SAVED_SCALES] = mg_empty(device, MG_F32, MG_SHAPE(mg_fp8_saved_scales(&args.activation)));
        if (!(args.saved = mg_data(op.saved[SAVED_X])) || !(args.saved_scale_inv = mg_data(op.saved[SAVED_SCALES])))
            return NULL;
    }
    if (!mg_needs_amax(params.fp8)) {
        mg_free_storage(y);
        args.activation.y = NULL;
        if (mg_prepare_fp8_cast(params.fp8, MG_FP8_INPUT, y, MG_FP8_Q, &cast, &args.y_cast) < 0)
            return NULL;
    }
    op.backward = fp8_backward;
    params.input_cast = cast.q;
    return device->kernels->fp8_activation_forward(&args) < 0 ? NULL : mg_run_linear(op, y, params, NULL);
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
    if (params.fp8 && params.fp8->wgrad && !params.lora.a && mg_numel(y))
        return fp8_forward(op, y, params);
    return mg_numel(y) && mg_kernels_of(x)->activation_forward(&attrs.args) < 0 ? NULL
                                                                                : mg_run_linear(op, y, params, y);
}
