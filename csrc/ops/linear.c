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

mg_tensor *mg_project(const char *op, mg_tensor *x, mg_affine affine) {
    if (mg_check_projection(op, x, affine) < 0)
        return NULL;
    mg_tensor *weight = affine.weight, *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, mg_rows(weight)));
    const mg_tensor *bias = affine.bias_elsewhere ? NULL : affine.bias;
    return mg_multiply(y, (mg_product){x, weight, bias, .trans_b = true, .alpha = 1}) < 0 ? NULL : y;
}

mg_tensor *mg_project_input_gradient(mg_tensor *dy, mg_tensor *weight) {
    mg_tensor *dx = dy ? mg_empty(mg_device_of(dy), dy->dtype, mg_with_cols(dy, mg_cols(weight))) : NULL;
    return mg_multiply(dx, (mg_product){dy, weight, .alpha = 1}) < 0 ? NULL : dx;
}

int mg_project_parameter_gradients(mg_node *n, mg_tensor *dy, mg_tensor *x, float weight_grad_scale) {
    mg_tensor *d_bias = mg_wants(n, 2) ? mg_grad_buffer(n, 2, NULL) : NULL;
    if (mg_wants(n, 2) && !d_bias)
        return -1;
    const bool fused = d_bias && mg_wants(n, 1) && mg_numel(x) && mg_kernels_of(d_bias)->sums_in_products;
    if (mg_wants(n, 1)) {
        bool fresh = false;
        mg_tensor *d_weight = mg_grad_buffer(n, 1, &fresh);
        const mg_product product = {
            dy, x, .trans_a = true, .accumulate = !fresh, .alpha = weight_grad_scale, .a_sums = fused ? d_bias : NULL};
        if (mg_multiply(d_weight, product) < 0)
            return -1;
    }
    return d_bias && !fused ? mg_add_column_sums(d_bias, dy) : 0;
}

static int linear_backward(mg_node *n) {
    if (mg_wants(n, 0) && mg_send(n, 0, mg_project_input_gradient(n->grad[0], n->saved[1])) < 0)
        return -1;
    mg_tensor *x = mg_linear_input(n);
    return x ? mg_project_parameter_gradients(n, n->grad[0], x, *(float *)n->attrs) : -1;
}

static mg_tensor *linear(const char *name, mg_tensor *x, mg_affine affine, float weight_grad_scale) {
    const mg_op op = mg_without_norm_output((mg_op){
        name, linear_backward, {x, affine.weight, affine.bias}, {x, affine.weight}, MG_ATTRS(weight_grad_scale)});
    return mg_record(mg_project(name, x, affine), &op);
}

mg_tensor *mg_linear(mg_tensor *x, mg_affine affine) { return linear("linear", x, affine, 1); }

mg_tensor *mg_head_logits(mg_tensor *x, mg_tensor *weight, float weight_grad_scale) {
    return linear("head", x, (mg_affine){weight, NULL}, weight_grad_scale);
}
