/* Cross-entropy over rows of logits. */
#include "cpu.h"

static void forward_task(const void *context, int64_t task, float *buffer) {
    const mg_loss_args *a = context;
    const int64_t rows = rows_per_task(a->cols), n = a->vocab_size;
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        const float *x = to_fp32(a->dtype, at(a->dtype, a->logits, row * a->cols), n, buffer);
        const float top = max_of(x, n);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < n; i++)
            sum += mg_exp(x[i] - top);
        a->lse[row] = top + logf(sum);
        a->target_logit[row] = a->labels[row] >= 0 && a->labels[row] < n ? x[a->labels[row]] : 0;
    }
}

static void backward_task(const void *context, int64_t task, float *buffer) {
    const mg_loss_args *a = context;
    const int64_t rows = rows_per_task(a->cols);
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        const float weight = a->weights[row], lse = a->lse[row];
        const int64_t n = weight == 0 ? 0 : a->vocab_size;
        void *stored = at(a->dtype, a->logits, row * a->cols);
        float *x = (float *)to_fp32(a->dtype, stored, n, buffer);
#pragma omp simd
        for (int64_t i = 0; i < n; i++)
            x[i] = weight * mg_exp(x[i] - lse);
        if (a->labels[row] >= 0 && a->labels[row] < n)
            x[a->labels[row]] -= weight;
        memset(x + n, 0, (size_t)(a->cols - n) * sizeof(float));
        from_fp32(a->dtype, stored, x, a->cols);
    }
}

static int run(const mg_loss_args *a, task_fn *task) {
    return parallel_for(mg_ceil_div(a->rows, rows_per_task(a->cols)), a->cols, task, a);
}

int cpu_loss_forward(const mg_loss_args *a) { return run(a, forward_task); }
int cpu_loss_backward(const mg_loss_args *a) { return run(a, backward_task); }
