/* y = x W^T + b. The weight's gradient goes straight from the product into its fp32 buffer. */
#include "fused.h"

int mg_check_projection(const char *op, const mg_tensor *x, mg_affine affine) {
    const mg_tensor *weight = affine.weight;
    if (!x || mg_expect_float(op, "the weight", weight) < 0)
        return -1;
    const int64_t out = mg_rows(weight), in = mg_cols(weight);
    if (mg_expect(op, "the weight", weight, MG_SHAPE(out, in), weight) < 0 ||
        mg_expect(op, "the input", x, mg_with_cols(x, in), weight) < 0)
        return -1;
    return affine.bias ? mg_expect(op, "the bias", affine.bias, MG_SHAPE(out), weight) : 0;
}

static bool can_add(const mg_tensor *residual, const mg_tensor *x, const mg_tensor *y) {
    return mg_kernels_of(y)->fuses && mg_numel(x) && mg_device_of(residual) == mg_device_of(y) &&
           residual->dtype == y->dtype && mg_same_shape(residual->shape, y->shape);
}

mg_tensor *mg_project(const char *op, mg_tensor *x, mg_affine affine) {
    if (mg_check_projection(op, x, affine) < 0)
        return NULL;
    mg_tensor *weight = affine.weight, *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, mg_rows(weight)));
    const mg_tensor *bias = affine.bias_elsewhere ? NULL : affine.bias;
    mg_product product = {x, weight, bias, .trans_b = true, .alpha = 1};
    if (y && affine.sum && (affine.sum->is_added = can_add(affine.sum->residual, x, y))) {
        product.addend = affine.sum->residual;
        product.beta = affine.sum->alpha;
    }
    return mg_multiply(y, product) < 0 ? NULL : y;
}

static void drop_state(void *attrs) {
    mg_linear_state *state = attrs;
    mg_drop_kept(&state->input);
    mg_hold(&state->dy, NULL);
    mg_hold(&state->sums, NULL);
}

mg_tensor *mg_record_linear(mg_tensor *y, const mg_op *op, const mg_tensor *input) {
    if (!(y = mg_record(y, op)) || !y->node)
        return y;
    y->node->drop_attrs = drop_state;
    if (input && mg_wants(y->node, 1))
        mg_keep(&((mg_linear_state *)y->node->attrs)->input, input);
    return y;
}

int mg_bias_gradient_sums(const mg_node *node, int input, const mg_tensor *grad, float **sums) {
    const mg_node *linear = node->in[input].node;
    *sums = NULL;
    if (!linear || linear->drop_attrs != drop_state || !mg_wants(linear, 2) || !mg_kernels_of(grad)->fuses ||
        !mg_numel(grad) || mg_cols(grad) != mg_count(linear->in[2].shape))
        return 0;
    mg_linear_state *state = linear->attrs;
    mg_hold(&state->dy, mg_detach(grad));
    mg_hold(&state->sums, mg_empty(mg_device_of(grad), MG_F32, linear->in[2].shape));
    *sums = mg_data(state->sums);
    return state->dy && state->sums ? 0 : -1;
}

/* The node's hold on the gradient that was summed makes autograd add any other gradient to a copy of it. */
static int add_bias_gradient(mg_node *n, mg_tensor *dy) {
    const mg_linear_state *state = n->attrs;
    mg_tensor *d_bias = mg_grad_buffer(n, 2, NULL);
    if (!d_bias)
        return -1;
    return state->dy && state->dy->storage == dy->storage ? mg_add_into(d_bias, state->sums)
                                                          : mg_add_column_sums(d_bias, dy);
}

mg_tensor *mg_project_input_gradient(mg_tensor *dy, mg_tensor *weight) {
    mg_tensor *dx = dy ? mg_empty(mg_device_of(dy), dy->dtype, mg_with_cols(dy, mg_cols(weight))) : NULL;
    return mg_multiply(dx, (mg_product){dy, weight, .alpha = 1}) < 0 ? NULL : dx;
}

int mg_project_parameter_gradients(mg_node *n, mg_tensor *dy, mg_tensor *x, float weight_grad_scale) {
    if (mg_wants(n, 1)) {
        bool fresh = false;
        mg_tensor *d_weight = mg_grad_buffer(n, 1, &fresh);
        const mg_product product = {dy, x, .trans_a = true, .accumulate = !fresh, .alpha = weight_grad_scale};
        if (mg_multiply(d_weight, product) < 0)
            return -1;
    }
    return mg_wants(n, 2) ? add_bias_gradient(n, dy) : 0;
}

typedef struct {
    mg_linear_state state;
    float weight_grad_scale;
} linear_attrs;

static int linear_backward(mg_node *n) {
    if (mg_wants(n, 0) && mg_send(n, 0, mg_project_input_gradient(n->grad[0], n->saved[1])) < 0)
        return -1;
    mg_tensor *x = mg_linear_input(n);
    return x ? mg_project_parameter_gradients(n, n->grad[0], x, ((linear_attrs *)n->attrs)->weight_grad_scale) : -1;
}

static mg_tensor *linear(const char *name, mg_tensor *x, mg_affine affine, float weight_grad_scale) {
    const linear_attrs attrs = {.weight_grad_scale = weight_grad_scale};
    const mg_op op = {name, linear_backward, {x, affine.weight, affine.bias}, {x, affine.weight}, MG_ATTRS(attrs)};
    return mg_record_after_norm(mg_project(name, x, affine), op);
}

mg_tensor *mg_linear(mg_tensor *x, mg_affine affine) { return linear("linear", x, affine, 1); }

mg_tensor *mg_head_logits(mg_tensor *x, mg_tensor *weight, float weight_grad_scale) {
    return linear("head", x, (mg_affine){weight, NULL}, weight_grad_scale);
}
