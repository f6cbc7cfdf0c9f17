/* Cross-entropy over rows of logits. */
#include "cpu.h"
#include "kernels/softcap.h"

static const float *capped(const float *x, int64_t n, float softcap, float *out) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        out[i] = mg_softcap(x[i], softcap).value;
    return out;
}

static void forward_task(const void *context, int64_t task, float *buffer) {
    const mg_loss_args *a = context;
    const int64_t rows = rows_per_task(a->cols), n = a->vocab_size;
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        const float *x = to_fp32(a->dtype, at(a->dtype, a->logits, row * a->cols), n, buffer);
        if (a->softcap != 0)
            x = capped(x, n, a->softcap, buffer);
        const float top = max_of(x, n);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < n; i++)
            sum += mg_exp(x[i] - top);
        a->lse[row] = top + logf(sum);
        a->target_logit[row] = a->labels[row] >= 0 && a->labels[row] < n ? x[a->labels[row]] : 0;
    }
}

static void to_gradient(float *x, int64_t n, int64_t label, float lse, float weight) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        x[i] = weight * mg_exp(x[i] - lse);
    if (label >= 0 && label < n)
        x[label] -= weight;
}

static void to_capped_gradient(float *x, int64_t n, int64_t label, float lse, float weight, float softcap) {
    const bool has_label = label >= 0 && label < n;
    const float label_slope = has_label ? mg_softcap(x[label], softcap).slope : 0;
#pragma omp simd
    for (int64_t i = 0; i < n; i++) {
        const mg_activated logit = mg_softcap(x[i], softcap);
        x[i] = weight * mg_exp(logit.value - lse) * logit.slope;
    }
    if (has_label)
        x[label] -= weight * label_slope;
}

static void backward_task(const void *context, int64_t task, float *buffer) {
    const mg_loss_args *a = context;
    const int64_t rows = rows_per_task(a->cols);
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        const float weight = a->weights[row], lse = a->lse[row];
        const int64_t n = weight == 0 ? 0 : a->vocab_size;
        void *stored = at(a->dtype, a->logits, row * a->cols);
        float *x = (float *)to_fp32(a->dtype, stored, n, buffer);
        if (a->softcap != 0)
            to_capped_gradient(x, n, a->labels[row], lse, weight, a->softcap);
        else
            to_gradient(x, n, a->labels[row], lse, weight);
        memset(x + n, 0, (size_t)(a->cols - n) * sizeof(float));
        from_fp32(a->dtype, stored, x, a->cols);
    }
}

static int run(const mg_loss_args *a, task_fn *task) {
    return parallel_for(mg_ceil_div(a->rows, rows_per_task(a->cols)), a->cols, task, a);
}

int cpu_loss_forward(const mg_loss_args *a) { return run(a, forward_task); }
int cpu_loss_backward(const mg_loss_args *a) { return run(a, backward_task); }
