/* The linear layer y = x W^T + b. The wgrad GEMM accumulates directly into the weight's fp32 gradient. */
#include "fused.h"

int mg_check_linear(const char *op, const mg_tensor *x, mg_linear_params params) {
    const mg_tensor *weight = params.weight;
    if (!x || mg_expect_float(op, "the weight", weight) < 0)
        return -1;
    const int64_t out = mg_rows(weight), in = mg_cols(weight);
    if (mg_expect(op, "the weight", weight, MG_SHAPE(out, in), weight) < 0 ||
        mg_expect(op, "the input", x, mg_with_cols(x, in), weight) < 0)
        return -1;
    return params.bias ? mg_expect(op, "the bias", params.bias, MG_SHAPE(out), weight) : 0;
}

static bool can_fuse_residual(const mg_tensor *residual, const mg_tensor *x, const mg_tensor *y) {
    return mg_kernels_of(y)->has_fusions && mg_numel(x) && mg_device_of(residual) == mg_device_of(y) &&
           residual->dtype == y->dtype && mg_same_shape(residual->shape, y->shape);
}

mg_tensor *mg_linear_forward(const char *op, mg_tensor *x, mg_linear_params params) {
    if (mg_check_linear(op, x, params) < 0)
        return NULL;
    mg_tensor *weight = params.weight, *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, mg_rows(weight)));
    const mg_tensor *bias = params.skips_bias ? NULL : params.bias;
    mg_gemm_operands operands = {x, weight, bias, .trans_b = true, .alpha = 1};
    if (y && params.sum && (params.sum->added_by_gemm = can_fuse_residual(params.sum->residual, x, y))) {
        operands.addend = params.sum->residual;
        operands.beta = params.sum->alpha;
    }
    return mg_gemm(y, operands) < 0 ? NULL : y;
}

static void drop_state(void *attrs) {
    mg_linear_state *state = attrs;
    mg_drop_cached(&state->input);
    mg_hold(&state->dy, NULL);
    mg_hold(&state->sums, NULL);
}

mg_tensor *mg_record_linear(mg_tensor *y, const mg_op *op, const mg_tensor *input) {
    if (!(y = mg_record(y, op)) || !y->node)
        return y;
    y->node->drop_attrs = drop_state;
    if (input && mg_needs_input_grad(y->node, 1))
        mg_cache_activation(&((mg_linear_state *)y->node->attrs)->input, input);
    return y;
}

int mg_bias_gradient_sums(const mg_node *node, int input, const mg_tensor *grad, float **sums) {
    const mg_node *linear = node->in[input].node;
    *sums = NULL;
    if (!linear || linear->drop_attrs != drop_state || !mg_needs_input_grad(linear, 2) ||
        !mg_kernels_of(grad)->has_fusions || !mg_numel(grad) || mg_cols(grad) != mg_shape_numel(linear->in[2].shape))
        return 0;
    mg_linear_state *state = linear->attrs;
    mg_hold(&state->dy, mg_detach(grad));
    mg_hold(&state->sums, mg_empty(mg_device_of(grad), MG_F32, linear->in[2].shape));
    *sums = mg_data(state->sums);
    return state->dy && state->sums ? 0 : -1;
}

/* The fused column sums are valid only if dy is the gradient that they were taken from. The node holds a reference to
 * that gradient, so autograd adds any further gradient to a copy, which has another storage. */
static int add_bias_gradient(mg_node *n, mg_tensor *dy) {
    const mg_linear_state *state = n->attrs;
    mg_tensor *d_bias = mg_grad_buffer(n, 2, NULL);
    if (!d_bias)
        return -1;
    return state->dy && state->dy->storage == dy->storage ? mg_add_into(d_bias, state->sums)
                                                          : mg_add_column_sums(d_bias, dy);
}

mg_tensor *mg_linear_dgrad(mg_tensor *dy, mg_tensor *weight) {
    mg_tensor *dx = dy ? mg_empty(mg_device_of(dy), dy->dtype, mg_with_cols(dy, mg_cols(weight))) : NULL;
    return mg_gemm(dx, (mg_gemm_operands){dy, weight, .alpha = 1}) < 0 ? NULL : dx;
}

int mg_linear_wgrad(mg_node *n, mg_tensor *dy, mg_tensor *x, float weight_grad_scale) {
    if (mg_needs_input_grad(n, 1)) {
        bool fresh = false;
        mg_tensor *d_weight = mg_grad_buffer(n, 1, &fresh);
        const mg_gemm_operands operands = {dy, x, .trans_a = true, .accumulate = !fresh, .alpha = weight_grad_scale};
        if (mg_gemm(d_weight, operands) < 0)
            return -1;
    }
    return mg_needs_input_grad(n, 2) ? add_bias_gradient(n, dy) : 0;
}

typedef struct {
    mg_linear_state state;
    float weight_grad_scale;
} linear_attrs;

static int linear_backward(mg_node *n) {
    if (mg_needs_input_grad(n, 0) && mg_accumulate_grad(n, 0, mg_linear_dgrad(n->grad[0], n->saved[1])) < 0)
        return -1;
    mg_tensor *x = mg_linear_input(n);
    return x ? mg_linear_wgrad(n, n->grad[0], x, ((linear_attrs *)n->attrs)->weight_grad_scale) : -1;
}

static mg_tensor *linear(const char *name, mg_tensor *x, mg_linear_params params, float weight_grad_scale) {
    const linear_attrs attrs = {.weight_grad_scale = weight_grad_scale};
    const mg_op op = {name, linear_backward, {x, params.weight, params.bias}, {x, params.weight}, MG_ATTRS(attrs)};
    return mg_record_after_norm(mg_linear_forward(name, x, params), op);
}

mg_tensor *mg_linear(mg_tensor *x, mg_linear_params params) { return linear("linear", x, params, 1); }

mg_tensor *mg_lm_head_logits(mg_tensor *x, mg_tensor *weight, float weight_grad_scale) {
    return linear("head", x, (mg_linear_params){weight, NULL}, weight_grad_scale);
}
