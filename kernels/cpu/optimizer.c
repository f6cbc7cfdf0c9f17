/* The sum of squares for the gradient norm, and the optimizer step. */
#include "cpu.h"
#include "kernels/optimizer.h"

enum { CHUNK = 512 }; /* this many squares are summed in fp32: few enough to be accurate even without SIMD lanes */

typedef struct {
    const float *x;
    int64_t n;
    float *partial;
} squares_job;

static void squares_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const squares_job *job = context;
    const float *x = job->x + task * TASK_ELEMENTS;
    const int64_t n = mg_min(TASK_ELEMENTS, job->n - task * TASK_ELEMENTS);
    double sum = 0;
    for (int64_t first = 0; first < n; first += CHUNK) {
        const int64_t end = mg_min(first + CHUNK, n);
        float chunk_sum = 0;
#pragma omp simd reduction(+ : chunk_sum)
        for (int64_t i = first; i < end; i++)
            chunk_sum += x[i] * x[i];
        sum += chunk_sum;
    }
    job->partial[task] = (float)sum;
}

int cpu_sum_squares(const mg_sum_squares_args *a) {
    const int64_t tasks = mg_ceil_div(a->n, TASK_ELEMENTS);
    const squares_job job = {a->x, a->n, core->workspace(core, (size_t)tasks * sizeof(float))};
    if (!job.partial || parallel_for(tasks, 0, squares_task, &job) < 0)
        return -1;
    double sum = *a->total;
    for (int64_t task = 0; task < tasks; task++)
        sum += job.partial[task];
    *a->total = (float)sum;
    return 0;
}

static void update_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const mg_optimizer_args a = *(const mg_optimizer_args *)context; /* a copy, which no store below can change */
    const int64_t first = task * TASK_ELEMENTS, end = mg_min(first + TASK_ELEMENTS, a.n);
    const float scale = *a.grad_scale;
    if (a.exp_avg_sq) {
#pragma omp simd
        for (int64_t i = first; i < end; i++)
            a.master[i] = mg_adamw(&a, a.master[i], a.grad[i] * scale, a.exp_avg + i, a.exp_avg_sq + i);
    } else {
#pragma omp simd
        for (int64_t i = first; i < end; i++)
            a.master[i] = mg_sgd(&a, a.master[i], a.grad[i] * scale, a.exp_avg + i);
    }
    if (a.model_weights)
        from_fp32(a.model_dtype, at(a.model_dtype, a.model_weights, first), a.master + first, end - first);
}

int cpu_optimizer_step(const mg_optimizer_args *a) {
    return isfinite(*a->grad_scale) ? parallel_for(mg_ceil_div(a->n, TASK_ELEMENTS), 0, update_task, a) : 0;
}
