/* Residual add, dropout and LayerNorm or RMSNorm: fused, and each alone. */
#include "fused.h"

enum { X, RESIDUAL, BRANCH, WEIGHT, BIAS };                                 /* a node's inputs */
enum { SAVED_X, SAVED_WEIGHT, SAVED_STATISTICS, SAVED_COORDS, SAVED_BIAS }; /* and what it saves */

/* Returns the tensor for the gradient of one term of the residual add. That is `dx` itself if the two are equal, and
 * *destination, where the kernel writes it, is then NULL. */
static mg_tensor *term_gradient(const mg_node *n, int input, bool equals_dx, mg_tensor *dx, void **destination) {
    mg_tensor *grad = !mg_needs_input_grad(n, input) || equals_dx ? dx : mg_empty_like(dx);
    *destination = grad == dx ? NULL : mg_data(grad);
    return grad;
}

static int finish_backward(mg_node *n, mg_add_norm_args args, mg_tensor *dx) {
    mg_tensor *d_residual = term_gradient(n, RESIDUAL, args.alpha == 1, dx, &args.d_residual);
    mg_tensor *d_branch = term_gradient(n, BRANCH, !args.dropout.threshold, dx, &args.d_branch);
    args.dx = mg_data(dx);
    if (!d_residual || !d_branch ||
        mg_fuse_with_linear_backward(n, BRANCH, d_branch, &args.d_branch_sums, &args.amax) < 0)
        return -1;
    if (mg_numel(dx) && (args.dy || args.d_residual || args.d_branch || args.d_branch_sums || args.amax) &&
        mg_kernels_of(dx)->add_norm_backward(&args) < 0)
        return -1;
    return mg_accumulate_grad(n, X, dx) < 0 || mg_accumulate_grad(n, RESIDUAL, d_residual) < 0
               ? -1
               : mg_accumulate_grad(n, BRANCH, d_branch);
}

static int add_backward(mg_node *n) { return finish_backward(n, *(mg_add_norm_args *)n->attrs, n->grad[0]); }

static int norm_backward(mg_node *n) {
    mg_add_norm_args args = *(mg_add_norm_args *)n->attrs;
    mg_tensor *dy = n->grad[0], *skip = n->grad[1];
    if (!dy)
        return finish_backward(n, args, skip);
    args.dy = mg_data(dy);
    args.dx_skip = mg_data(skip);
    args.x = mg_data(n->saved[SAVED_X]);
    args.weight = mg_data(n->saved[SAVED_WEIGHT]);
    args.d_weight = mg_data(mg_grad_buffer(n, WEIGHT, NULL));
    args.d_bias = mg_needs_input_grad(n, BIAS) ? mg_data(mg_grad_buffer(n, BIAS, NULL)) : NULL;
    mg_tensor *dx = skip && mg_is_unique(skip) ? skip : mg_empty_like(dy);
    return !dx || !args.d_weight || (mg_needs_input_grad(n, BIAS) && !args.d_bias) ? -1 : finish_backward(n, args, dx);
}

int mg_check_residual_sum(const mg_residual_sum *sum) {
    if (mg_expect_float("residual add", "the branch", sum->branch) < 0 ||
        (sum->residual &&
         mg_expect("residual add", "the residual", sum->residual, sum->branch->shape, sum->branch) < 0))
        return -1;
    return mg_check_dropout("dropout", sum->dropout, sum->branch);
}

static mg_tensor *output_for(const mg_residual_sum *sum) {
    return sum->added_by_gemm ? mg_detach(sum->branch) : mg_empty_like(sum->branch);
}

static mg_add_norm_args arguments(mg_tensor *x, const mg_residual_sum *sum) {
    return (mg_add_norm_args){x->dtype,
                              mg_rows(x),
                              mg_cols(x),
                              sum->added_by_gemm ? NULL : mg_data(sum->residual),
                              sum->added_by_gemm ? NULL : mg_data(sum->branch),
                              sum->alpha,
                              mg_dropout_of(sum->dropout),
                              .x = mg_data(x)};
}

mg_tensor *mg_add_dropout(const mg_residual_sum *sum) {
    if (mg_check_residual_sum(sum) < 0)
        return NULL;
    if (!sum->residual && sum->dropout.p == 0)
        return sum->branch;
    mg_tensor *x = output_for(sum);
    if (!x)
        return NULL;
    const mg_add_norm_args args = arguments(x, sum);
    if (mg_numel(x) && !sum->added_by_gemm && mg_kernels_of(x)->add_norm_forward(&args) < 0)
        return NULL;
    return mg_record(x, &(mg_op){"residual add", add_backward, .in = {NULL, sum->residual, sum->branch},
                                 .saved[SAVED_COORDS] = sum->dropout.coords, MG_ATTRS(args)});
}

mg_tensor *mg_normalize(mg_tensor *x, const mg_residual_sum *sum, const mg_norm *norm, mg_tensor **passthrough) {
    static const mg_residual_sum no_sum = {.alpha = 1};
    sum = x ? &no_sum : sum;
    if (!sum || (!x && mg_check_residual_sum(sum) < 0) || mg_expect_float("norm", "the weight", norm->weight) < 0)
        return NULL;
    mg_tensor *input = x ? mg_detach(x) : output_for(sum), *weight = norm->weight;
    const int64_t cols = mg_numel(weight);
    if (!input || mg_expect("norm", "the input", input, mg_with_cols(input, cols), weight) < 0 ||
        (norm->bias && mg_expect("norm", "the bias", norm->bias, weight->shape, weight) < 0))
        return NULL;
    mg_add_norm_args args = arguments(input, sum);
    mg_tensor *y = mg_empty_like(input), *statistics = mg_empty(mg_device_of(input), MG_F32, MG_SHAPE(2, args.rows));
    if (!y || !statistics || (norm->finds_amax && mg_prepare_amax(y, &args.amax) < 0))
        return NULL;
    args.y = mg_data(y);
    args.weight = mg_data(weight);
    args.bias = mg_data(norm->bias);
    args.eps = norm->eps;
    args.gain_offset = norm->gain_offset;
    args.rstd = mg_data(statistics);
    args.mean = norm->rms ? NULL : args.rstd + args.rows;
    if (mg_numel(y) && mg_kernels_of(y)->add_norm_forward(&args) < 0)
        return NULL;
    *passthrough = input;
    return mg_record(y, &(mg_op){"norm",
                                 norm_backward,
                                 {x, sum->residual, sum->branch, weight, norm->bias},
                                 {input, weight, statistics, sum->dropout.coords, norm->bias},
                                 input,
                                 MG_ATTRS(args)});
}

enum { LINEAR_X = 0, LINEAR_WEIGHT = 1, LINEAR_NORM_WEIGHT, LINEAR_NORM_BIAS }; /* what a linear layer saves */

const mg_tensor *mg_save_norm_input(mg_op *op) {
    const mg_tensor *y = op->saved[LINEAR_X], *weight = op->saved[LINEAR_WEIGHT];
    const mg_node *norm = y ? y->node : NULL;
    if (!norm || norm->backward != norm_backward || y->slot || norm->released || y->storage->version ||
        y->storage->is_exported || !weight || weight->storage->bucket != norm->saved[SAVED_WEIGHT]->storage->bucket)
        return NULL;
    op->saved[LINEAR_X] = norm->saved[SAVED_X];
    op->saved[LINEAR_NORM_WEIGHT] = norm->saved[SAVED_WEIGHT];
    op->saved[LINEAR_NORM_BIAS] = norm->saved[SAVED_BIAS];
    return y;
}

mg_tensor *mg_linear_input(const mg_node *n) {
    mg_tensor *x = n->saved[LINEAR_X];
    if (!n->saved[LINEAR_NORM_WEIGHT])
        return x;
    mg_tensor *cached = mg_take_cached(&((mg_linear_state *)n->attrs)->input, mg_device_of(x));
    if (cached)
        return cached;
    const mg_add_norm_args *original = n->in[0].node->attrs;
    const mg_norm norm = {n->saved[LINEAR_NORM_WEIGHT], n->saved[LINEAR_NORM_BIAS], !original->mean, original->eps,
                          original->gain_offset};
    mg_tensor *passthrough;
    return mg_normalize(x, NULL, &norm, &passthrough);
}
