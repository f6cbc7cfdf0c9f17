#include "work.h"

static double bytes_of(mg_dtype dtype, int64_t count) { return (double)mg_dtype_size(dtype) * (double)count; }

/* Work that is `count` passes over [rows, cols]. */
static mg_kernel_cost passes(const char *name, int count, mg_dtype dtype, int64_t rows, int64_t cols) {
    return (mg_kernel_cost){name, 0, count * bytes_of(dtype, rows * cols), {rows, cols}};
}

static double operand_bytes(const mg_map_args *a, const mg_operand *x) {
    int64_t count = x->data != NULL;
    for (int axis = 0; axis < a->ndim; axis++)
        count *= x->stride[axis] ? a->shape[axis] : 1;
    return bytes_of(x->dtype, count);
}

mg_kernel_cost mg_work_of_map(const mg_map_args *a) {
    mg_kernel_cost work = {"elementwise", 0, operand_bytes(a, &a->out), {1}};
    for (int axis = 0; axis < a->ndim; axis++)
        work.shape[0] *= a->shape[axis];
    for (int i = 0; i < mg_arity(a->op); i++)
        work.bytes += operand_bytes(a, a->in + i);
    return work;
}

mg_kernel_cost mg_work_of_reduce(const mg_reduce_args *a) {
    return passes("reduce", 1, a->dtype, a->outer * a->n, a->inner);
}
mg_kernel_cost mg_work_of_gather_rows(const mg_gather_args *a) {
    return passes("gather rows", 2, MG_BOOL, a->rows, a->row_bytes);
}

/* How many rows come in is known only on the device, so one for each segment is counted. */
mg_kernel_cost mg_work_of_scatter_add_rows(const mg_scatter_args *a) {
    mg_kernel_cost work = passes("scatter rows", 2, MG_F32, a->segments, a->cols);
    work.bytes += bytes_of(a->dtype, a->segments * a->cols);
    return work;
}

mg_kernel_cost mg_work_of_gemm(const mg_gemm_args *a) {
    static const char *const names[2][2] = {{"product a b", "product a b^T"}, {"product a^T b", "product a^T b^T"}};
    const int64_t results = a->batch * a->m * a->n;
    return (mg_kernel_cost){names[a->trans_a][a->trans_b],
                            2 * (double)results * (double)a->k,
                            bytes_of(a->dtype, a->batch * (a->m + a->n) * a->k) +
                                (1 + (a->accumulate || a->addend)) * bytes_of(a->out_dtype, results),
                            {a->batch * a->m, a->n, a->k}};
}

mg_kernel_cost mg_work_of_add_norm_forward(const mg_add_norm_args *a) {
    return passes("add + norm", 1 + !!a->residual + !!a->branch + !!a->weight, a->dtype, a->rows, a->cols);
}

mg_kernel_cost mg_work_of_add_norm_backward(const mg_add_norm_args *a) {
    const int count = 1 + 2 * !!a->dy + !!a->dx_skip + !!a->d_residual + !!a->d_branch;
    return passes("add + norm backward", count, a->dtype, a->rows, a->cols);
}

mg_kernel_cost mg_work_of_head_norm_forward(const mg_head_norm_args *a) {
    return passes("QK norm", 2, a->dtype, a->groups * (a->heads_per_group + 2), a->head_size);
}

mg_kernel_cost mg_work_of_head_norm_backward(const mg_head_norm_args *a) {
    return passes("QK norm backward", 3, a->dtype, a->groups * (a->heads_per_group + 2), a->head_size);
}

mg_kernel_cost mg_work_of_rotary(const mg_rotary_args *a) {
    return passes("rotary", 2, a->dtype, a->tokens, 2 * (int64_t)a->groups * a->heads * a->pairs);
}

/* `products` over the pairs that the runs allow, and `count` passes over queries, results, keys and values. */
static mg_kernel_cost attention(const char *name, int products, int count, const mg_attention_args *a) {
    const int64_t heads = (int64_t)a->groups * a->heads_per_group;
    double pairs = 0;
    for (int t = 0; t < a->queries; t++)
        pairs += a->host_ranges.hi[t] - a->host_ranges.lo[t];
    return (mg_kernel_cost){
        name,
        2 * products * pairs * (double)(heads * a->head_size),
        count * bytes_of(a->dtype, 2 * (a->queries * heads + (int64_t)a->keys * a->groups) * a->head_size),
        {a->queries, heads, a->head_size}};
}

mg_kernel_cost mg_work_of_attention_forward(const mg_attention_args *a) { return attention("attention", 2, 1, a); }
mg_kernel_cost mg_work_of_attention_backward(const mg_attention_args *a) {
    return attention("attention backward", 5, 2, a);
}

mg_kernel_cost mg_work_of_activation_forward(const mg_activation_args *a) {
    return passes("activation", a->gate ? 3 : 2, a->dtype, a->rows, a->cols);
}

mg_kernel_cost mg_work_of_activation_backward(const mg_activation_args *a) {
    return passes("activation backward", (a->gate ? 6 : 4) - a->skips_value, a->dtype, a->rows, a->cols);
}

mg_kernel_cost mg_work_of_loss_forward(const mg_loss_args *a) {
    return passes("loss", 1 + a->with_gradient, a->dtype, a->rows, a->cols);
}

mg_kernel_cost mg_work_of_scale_rows(const mg_scale_rows_args *a) {
    return passes("loss weights", 2, a->dtype, a->rows, a->cols);
}

mg_kernel_cost mg_work_of_loss_backward(const mg_loss_args *a) {
    return passes("loss backward", 2, a->dtype, a->rows, a->cols);
}

mg_kernel_cost mg_work_of_optimizer_step(const mg_optimizer_args *a) {
    const double model_weights = a->model_weights ? bytes_of(a->model_dtype, a->n) : 0;
    return (mg_kernel_cost){"update", 0, (a->exp_avg_sq ? 7 : 5) * bytes_of(MG_F32, a->n) + model_weights, {a->n}};
}

mg_kernel_cost mg_work_of_conv_forward(const mg_conv_args *a) {
    return passes("convolution", 2, a->dtype, a->tokens, a->channels);
}

mg_kernel_cost mg_work_of_conv_backward(const mg_conv_args *a) {
    return passes("convolution backward", 3, a->dtype, a->tokens, a->channels);
}

/* The recurrence has two products with the state. Its backward pass has four, and one that finds the state again. */
static mg_kernel_cost scan(const char *name, int products, int passes_over_xbc, const mg_scan_args *a) {
    return (mg_kernel_cost){name,
                            2.0 * products * (double)(a->tokens * mg_scan_inner(a)) * a->state_size,
                            bytes_of(a->dtype, a->tokens * (passes_over_xbc * mg_scan_width(a) + mg_scan_inner(a))),
                            {a->tokens, mg_scan_inner(a), a->state_size}};
}

mg_kernel_cost mg_work_of_scan_forward(const mg_scan_args *a) { return scan("scan", 2, 1, a); }
mg_kernel_cost mg_work_of_scan_backward(const mg_scan_args *a) { return scan("scan backward", 5, 2, a); }

mg_kernel_cost mg_work_of_gated_norm_forward(const mg_gated_norm_args *a) {
    return passes("gated norm", 3, a->dtype, a->tokens, a->channels);
}

mg_kernel_cost mg_work_of_gated_norm_backward(const mg_gated_norm_args *a) {
    return passes("gated norm backward", 6, a->dtype, a->tokens, a->channels);
}
