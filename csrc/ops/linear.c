/* The linear layer y = x W^T + b, in the weight's dtype or in FP8. The wgrad GEMM accumulates directly into the
 * weight's fp32 gradient. */
#include "fused.h"

int mg_check_linear(const char *op, const mg_tensor *x, mg_linear_params params) {
    const mg_tensor *weight = params.weight;
    if (!x || mg_expect_float(op, "the weight", weight) < 0)
        return -1;
    const int64_t out = mg_rows(weight), in = mg_cols(weight);
    if (mg_expect(op, "the weight", weight, MG_SHAPE(out, in), weight) < 0 ||
        mg_expect(op, "the input", x, mg_with_cols(x, in), weight) < 0 ||
        (params.fp8 && mg_check_fp8(op, params.fp8, weight) < 0) ||
        (params.lora.a && mg_check_lora(&params.lora, x, weight) < 0))
        return -1;
    return params.bias ? mg_expect(op, "the bias", params.bias, MG_SHAPE(out), weight) : 0;
}

/* ---- Forward ---- */

static bool can_fuse_residual(const mg_tensor *residual, const mg_tensor *x, const mg_tensor *y) {
    return mg_kernels_of(y)->has_fusions && mg_numel(x) && mg_device_of(residual) == mg_device_of(y) &&
           residual->dtype == y->dtype && mg_same_shape(residual->shape, y->shape);
}

static int fp8_forward(mg_tensor *y, mg_linear_params params, mg_gemm_operands operands, int options,
                       mg_fp8_tensor *x) {
    const mg_tensor *bias = mg_fp8_aligned(operands.bias), *addend = mg_fp8_aligned(operands.addend);
    mg_fp8_tensor weight;
    x->q = params.input_cast;
    if ((operands.bias && !bias) || (operands.addend && !addend) ||
        mg_fp8_weight(params.fp8, params.weight, MG_FP8_Q, &weight) < 0 ||
        (!x->q.data && mg_fp8_cast(params.fp8, MG_FP8_INPUT, operands.a, options, x) < 0))
        return -1;
    return mg_fp8_gemm(y, x->q, weight.q,
                       (mg_fp8_gemm_args){.bias = mg_data(bias),
                                          .alpha = 1,
                                          .fast_accumulation = !params.fp8->blockwise,
                                          .addend = mg_data(addend),
                                          .beta = operands.beta});
}

/* In FP8, x is cast as `options` say, to *cast. */
static mg_tensor *forward(mg_tensor *x, mg_linear_params params, int options, mg_fp8_tensor *cast) {
    mg_tensor *weight = params.weight, *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, mg_rows(weight)));
    const mg_tensor *bias = params.skips_bias ? NULL : params.bias;
    mg_gemm_operands operands = {x, weight, bias, .trans_b = true, .alpha = 1};
    if (y && params.sum && (params.sum->added_by_gemm = can_fuse_residual(params.sum->residual, x, y))) {
        operands.addend = params.sum->residual;
        operands.beta = params.sum->alpha;
    }
    return (params.fp8 ? fp8_forward(y, params, operands, options, cast) : mg_gemm(y, operands)) < 0 ? NULL : y;
}

mg_tensor *mg_linear_forward(const char *op, mg_tensor *x, mg_tensor *weight) {
    const mg_linear_params params = {weight};
    return mg_check_linear(op, x, params) < 0 ? NULL : forward(x, params, 0, &(mg_fp8_tensor){0});
}

static void drop_state(void *attrs) {
    mg_linear_state *state = attrs;
    mg_drop_cached(&state->input);
    mg_hold(&state->dy, NULL);
    mg_hold(&state->sums, NULL);
    mg_hold(&state->dy_amax, NULL);
    mg_hold(&state->d_lora_hidden, NULL);
    mg_hold_fp8(&state->x, (mg_fp8_tensor){0});
    mg_hold_fp8(&state->grad, (mg_fp8_tensor){0});
    mg_release_fp8(state->fp8);
}

/* NULL for a node that is not a linear layer's, such as the LM head's with the loss. */
static mg_linear_state *state_of(const mg_node *n) { return n && n->drop_attrs == drop_state ? n->attrs : NULL; }

mg_tensor *mg_record_linear(mg_tensor *y, const mg_op *op, const mg_tensor *cached) {
    if (!(y = mg_record(y, op)) || !y->node)
        return y;
    y->node->drop_attrs = drop_state;
    if (cached && (mg_needs_input_grad(y->node, 1) || mg_has_lora(y->node)))
        mg_cache_activation(&state_of(y->node)->input, cached);
    return y;
}

const mg_tensor *mg_save_linear_input(mg_op *op, mg_linear_params params) {
    if (params.lora.a || mg_any_requires_grad(&params.weight, 1))
        return mg_save_norm_input(op);
    op->saved[0] = NULL;
    return NULL;
}

static mg_tensor *add_lora_and_record(mg_tensor *y, mg_op *op, mg_tensor *input, const mg_lora *lora,
                                      const mg_tensor *cached) {
    if (!y || (lora->a && mg_lora_forward(lora, input, y, op) < 0) || !(y = mg_record_linear(y, op, cached)))
        return NULL;
    if (y->node)
        state_of(y->node)->lora = lora->settings;
    return y;
}

/* The wgrad GEMM needs the input's transposed cast. If nothing else saves the input, the node saves that cast in its
 * place, in half the bytes. If the input is saved anyway or can be recomputed, the cast is only cached. An adapter
 * needs the input itself, so then the cast waits for the backward pass. */
static mg_tensor *run_in_fp8(mg_op op, mg_tensor *input, mg_linear_params params, const mg_tensor *cached) {
    const bool has_fp8_wgrad = params.fp8->wgrad && !params.lora.a && mg_any_requires_grad(&params.weight, 1);
    const bool saves = has_fp8_wgrad && op.saved[0] == input && !input->storage->saves;
    const bool may_cache = has_fp8_wgrad && !saves && (op.saved[0] == input || cached == input);
    const bool transposes = saves || (may_cache && mg_can_cache(mg_device_of(input), (size_t)mg_numel(input)));
    mg_fp8_tensor cast = {0};
    mg_tensor *y = forward(input, params, MG_FP8_Q | (transposes ? MG_FP8_TRANSPOSED : 0), &cast);
    if (saves)
        op.saved[0] = NULL;
    if (!(y = add_lora_and_record(y, &op, input, &params.lora, may_cache ? cast.transposed.data : cached)) || !y->node)
        return y;
    mg_linear_state *state = state_of(y->node);
    state->fp8 = mg_retain_fp8(params.fp8);
    cast.q = (mg_fp8_operand){0};
    cast.transposed.data = saves ? cast.transposed.data : NULL;
    mg_hold_fp8(&state->x, cast);
    return y;
}

mg_tensor *mg_run_linear(mg_op op, mg_tensor *input, mg_linear_params params, const mg_tensor *cached) {
    if (mg_check_linear(op.name, input, params) < 0)
        return NULL;
    if (params.fp8 && mg_numel(input))
        return run_in_fp8(op, input, params, cached);
    params.fp8 = NULL;
    return add_lora_and_record(forward(input, params, 0, &(mg_fp8_tensor){0}), &op, input, &params.lora, cached);
}

/* ---- Backward ---- */

int mg_fuse_with_linear_backward(const mg_node *node, int input, const mg_tensor *grad, float **sums, float **amax) {
    const mg_node *linear = node->in[input].node;
    mg_linear_state *state = state_of(linear);
    *sums = *amax = NULL;
    if (!state || linear->released || !mg_numel(grad))
        return 0;
    mg_device *device = mg_device_of(grad);
    const bool sums_columns = mg_needs_input_grad(linear, 2) && device->kernels->has_fusions &&
                              mg_cols(grad) == mg_shape_numel(linear->in[2].shape);
    const bool finds_amax = mg_needs_amax(state->fp8);
    if (!sums_columns && !finds_amax)
        return 0;
    mg_hold(&state->dy, mg_detach(grad));
    mg_hold(&state->sums, sums_columns ? mg_empty(device, MG_F32, linear->in[2].shape) : NULL);
    mg_hold(&state->dy_amax, finds_amax ? mg_full(device, MG_F32, MG_SCALAR_SHAPE, 0) : NULL);
    *sums = mg_data(state->sums);
    *amax = mg_data(state->dy_amax);
    return !state->dy || (sums_columns && !*sums) || (finds_amax && !*amax) ? -1 : 0;
}

/* The fused column sums and amax are valid only if dy is the gradient that they were taken from. The node holds a
 * reference to that gradient, so autograd adds any further gradient to a copy, which has another storage. */
static bool was_fused(const mg_linear_state *state, const mg_tensor *dy) {
    return state->dy && state->dy->storage == dy->storage;
}

static int add_bias_gradient(mg_node *n, mg_tensor *dy) {
    const mg_linear_state *state = n->attrs;
    mg_tensor *d_bias = mg_grad_buffer(n, 2, NULL);
    if (!d_bias)
        return -1;
    return state->sums && was_fused(state, dy) ? mg_add_into(d_bias, state->sums) : mg_add_column_sums(d_bias, dy);
}

/* dy is cast for both GEMMs in one pass. */
static int gradient_cast_options(const mg_node *n) {
    return (mg_needs_input_grad(n, 0) ? MG_FP8_Q : 0) |
           (mg_needs_input_grad(n, 1) && state_of(n)->fp8->wgrad ? MG_FP8_TRANSPOSED : 0);
}

int mg_fuse_gradient_cast(const mg_node *node, int input, const mg_tensor *grad, mg_fp8_cast_args *cast,
                          bool *needs_values) {
    const mg_node *linear = node->in[input].node;
    mg_linear_state *state = state_of(linear);
    *needs_values = linear != NULL;
    if (!state || linear->released || !state->fp8 || mg_needs_amax(state->fp8) || !gradient_cast_options(linear))
        return 0;
    mg_fp8_tensor outputs = {0};
    if (mg_prepare_fp8_cast(state->fp8, MG_FP8_GRAD, grad, gradient_cast_options(linear), &outputs, cast) < 0)
        return -1;
    mg_hold_fp8(&state->grad, outputs);
    *needs_values = !state->fp8->wgrad || mg_has_lora(linear) || (mg_needs_input_grad(linear, 2) && !state->sums);
    return 0;
}

/* An op may run the dgrad GEMM for its own kernel's sake, though its input needs no gradient. So `needed` is added. */
static int cast_gradient(mg_node *n, int needed) {
    mg_linear_state *state = n->attrs;
    if (state->grad.q.data || state->grad.transposed.data)
        return 0;
    mg_fp8_tensor cast = {.amax = was_fused(state, n->grad[0]) ? state->dy_amax : NULL};
    if (mg_fp8_cast(state->fp8, MG_FP8_GRAD, n->grad[0], gradient_cast_options(n) | needed, &cast) < 0)
        return -1;
    mg_hold_fp8(&state->grad, cast);
    return 0;
}

static mg_tensor *weight_dgrad(mg_node *n) {
    const mg_linear_state *state = n->attrs;
    mg_tensor *dy = n->grad[0], *weight = n->saved[1];
    mg_tensor *dx = mg_empty(mg_device_of(dy), dy->dtype, mg_with_cols(dy, mg_cols(weight)));
    if (!state->fp8)
        return mg_gemm(dx, (mg_gemm_operands){dy, weight, .alpha = 1}) < 0 ? NULL : dx;
    mg_fp8_tensor cast;
    if (mg_fp8_weight(state->fp8, weight, MG_FP8_TRANSPOSED, &cast) < 0 || cast_gradient(n, MG_FP8_Q) < 0)
        return NULL;
    return mg_fp8_gemm(dx, state->grad.q, cast.transposed, (mg_fp8_gemm_args){.alpha = 1}) < 0 ? NULL : dx;
}

static const mg_tensor *lora_hidden_grad(mg_node *n) {
    mg_linear_state *state = n->attrs;
    if (!state->d_lora_hidden)
        mg_hold(&state->d_lora_hidden, mg_lora_hidden_grad(n, &state->lora));
    return state->d_lora_hidden;
}

mg_tensor *mg_linear_dgrad(mg_node *n) {
    mg_tensor *dx = weight_dgrad(n);
    return dx && mg_has_lora(n) && mg_lora_dgrad(n, &state_of(n)->lora, lora_hidden_grad(n), dx) < 0 ? NULL : dx;
}

bool mg_wgrad_needs_input(mg_node *n) {
    mg_linear_state *state = n->attrs;
    mg_fp8_operand *kept = &state->x.transposed;
    mg_tensor *cached = NULL;
    if (state->fp8 && (kept->scale_inv || !state->input.tensor))
        cached = mg_take_cached(&state->input, mg_device_of(n->grad[0]));
    if (cached)
        mg_hold(&kept->data, cached);
    return mg_has_lora(n) || (mg_needs_input_grad(n, 1) && !kept->data);
}

/* A recomputed x gets the scale that it had in the forward pass. */
static int fp8_wgrad(mg_node *n, mg_tensor *d_weight, mg_tensor *x, mg_fp8_gemm_args options) {
    const mg_linear_state *state = n->attrs;
    mg_fp8_tensor cast = state->x;
    if (cast_gradient(n, MG_FP8_TRANSPOSED) < 0 ||
        (!cast.transposed.data &&
         mg_fp8_cast(state->fp8, MG_FP8_INPUT, x, MG_FP8_TRANSPOSED | MG_FP8_AGAIN, &cast) < 0))
        return -1;
    return mg_fp8_gemm(d_weight, state->grad.transposed, cast.transposed, options);
}

int mg_linear_wgrad(mg_node *n, mg_tensor *dy, mg_tensor *x, float weight_grad_scale) {
    if (mg_needs_input_grad(n, 1)) {
        const mg_linear_state *state = state_of(n);
        bool fresh = false;
        mg_tensor *d_weight = mg_grad_buffer(n, 1, &fresh);
        const mg_gemm_operands operands = {dy, x, .trans_a = true, .accumulate = !fresh, .alpha = weight_grad_scale};
        const mg_fp8_gemm_args options = {.alpha = weight_grad_scale, .accumulate = !fresh};
        const bool in_fp8 = state && state->fp8 && state->fp8->wgrad;
        if ((in_fp8 ? fp8_wgrad(n, d_weight, x, options) : mg_gemm(d_weight, operands)) < 0)
            return -1;
    }
    if (mg_has_lora(n) && mg_lora_wgrad(n, &state_of(n)->lora, lora_hidden_grad(n), x) < 0)
        return -1;
    return mg_needs_input_grad(n, 2) ? add_bias_gradient(n, dy) : 0;
}

/* ---- The op ---- */

typedef struct {
    mg_linear_state state;
    float weight_grad_scale;
} linear_attrs;

static int linear_backward(mg_node *n) {
    mg_tensor *x = NULL;
    if ((mg_needs_input_grad(n, 0) && mg_accumulate_grad(n, 0, mg_linear_dgrad(n)) < 0) ||
        (mg_wgrad_needs_input(n) && !(x = mg_linear_input(n))))
        return -1;
    return mg_linear_wgrad(n, n->grad[0], x, ((linear_attrs *)n->attrs)->weight_grad_scale);
}

static mg_tensor *linear(const char *name, mg_tensor *x, mg_linear_params params, float weight_grad_scale) {
    const linear_attrs attrs = {.weight_grad_scale = weight_grad_scale};
    mg_op op = {name, linear_backward, {x, params.weight, params.bias}, {x, params.weight}, MG_ATTRS(attrs)};
    const mg_tensor *cached = mg_save_linear_input(&op, params);
    return mg_run_linear(op, x, params, cached);
}

mg_tensor *mg_linear(mg_tensor *x, mg_linear_params params) { return linear("linear", x, params, 1); }

mg_tensor *mg_lm_head_logits(mg_tensor *x, mg_tensor *weight, float weight_grad_scale) {
    return linear("head", x, (mg_linear_params){weight, NULL}, weight_grad_scale);
}
