/* Sums, maxima and minima along an axis. */
#include "cpu.h"
#include "kernels/scalar.h"

enum { CHUNK = 1024, MAX_PARTS = 64 };

void add_rows(float *total, const float *rows, int64_t count, int64_t stride, int64_t cols) {
    for (int64_t row = 0; row < count; row++) {
#pragma omp simd
        for (int64_t i = 0; i < cols; i++)
            total[i] += rows[row * stride + i];
    }
}

static void finish_sums(const mg_reduce_args *a, int64_t first, const float *sums, int64_t n) {
    if (a->accumulate)
        add_rows((float *)a->out + first, sums, 1, 0, n);
    else
        from_fp32(a->out_dtype, at(a->out_dtype, a->out, first), sums, n);
}

/* ---- Sums along the last axis, in double precision ---- */

static void row_sums_task(const void *context, int64_t task, float *buffer) {
    const mg_reduce_args *a = context;
    const int64_t rows = rows_per_task(a->n);
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->outer); row++) {
        double total = 0;
        for (int64_t first = 0; first < a->n; first += CHUNK) {
            const int64_t n = mg_min(CHUNK, a->n - first);
            const float *x = to_fp32(a->dtype, at(a->dtype, a->in, row * a->n + first), n, buffer);
#pragma omp simd reduction(+ : total)
            for (int64_t i = 0; i < n; i++)
                total += x[i];
        }
        finish_sums(a, row, &(float){(float)total}, 1);
    }
}

/* ---- Sums along another axis: a task adds one part of the rows, and the parts are added in order ---- */

typedef struct {
    const mg_reduce_args *args;
    int64_t parts;
    float *partial; /* [outer, parts, inner] */
} column_job;

static void column_sums_task(const void *context, int64_t task, float *buffer) {
    const column_job *job = context;
    const mg_reduce_args *a = job->args;
    const int64_t outer = task / job->parts, part = task % job->parts;
    float *sums = memset(job->partial + task * a->inner, 0, (size_t)a->inner * sizeof(float));
    for (int64_t row = a->n * part / job->parts; row < a->n * (part + 1) / job->parts; row++)
        add_rows(sums, to_fp32(a->dtype, at(a->dtype, a->in, (outer * a->n + row) * a->inner), a->inner, buffer), 1, 0,
                 a->inner);
}

static int column_sums(const mg_reduce_args *a) {
    column_job job = {a, mg_min(MAX_PARTS, mg_ceil_div(a->n, mg_max(64, rows_per_task(a->inner))))};
    job.partial = core->workspace(core, (size_t)(a->outer * job.parts * a->inner) * sizeof(float));
    if (!job.partial || parallel_for(a->outer * job.parts, a->inner, column_sums_task, &job) < 0)
        return -1;
    for (int64_t outer = 0; outer < a->outer; outer++) {
        float *sums = job.partial + outer * job.parts * a->inner;
        add_rows(sums, sums + a->inner, job.parts - 1, a->inner, a->inner);
        finish_sums(a, outer * a->inner, sums, a->inner);
    }
    return 0;
}

/* ---- Maxima and minima, and every reduction of integers ---- */

static void reduce_floats(const mg_reduce_args *a, int64_t result, int64_t first) {
    float best = 0, buffer[CHUNK];
    int64_t best_at = 0;
    for (int64_t done = 0, n = 0; done < a->n; done += n) {
        n = a->inner == 1 ? mg_min(CHUNK, a->n - done) : 1;
        const float *x = to_fp32(a->dtype, at(a->dtype, a->in, first + done * a->inner), n, buffer);
        for (int64_t i = 0; i < n; i++) {
            if (done + i == 0 || mg_beats(a->op, x[i], best)) {
                best = x[i];
                best_at = done + i;
            }
        }
    }
    if (a->op == MG_ARGMAX)
        ((int64_t *)a->out)[result] = best_at;
    else
        from_fp32(a->out_dtype, at(a->out_dtype, a->out, result), &best, 1);
}

static void reduce_integers(const mg_reduce_args *a, int64_t result, int64_t first) {
    int64_t value = mg_load_integer(a->dtype, a->in, first), best_at = 0;
    for (int64_t i = 1; i < a->n; i++) {
        const int64_t x = mg_load_integer(a->dtype, a->in, first + i * a->inner);
        best_at = x > value ? i : best_at;
        value = mg_apply_integer(a->op == MG_SUM ? MG_ADD : a->op == MG_MIN ? MG_MINIMUM : MG_MAXIMUM, value, x, 0);
    }
    mg_store_integer(a->out_dtype, a->out, result, a->op == MG_ARGMAX ? best_at : value);
}

static void general_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const mg_reduce_args *a = context;
    const int64_t results = rows_per_task(a->n);
    for (int64_t i = task * results; i < mg_min((task + 1) * results, a->outer * a->inner); i++)
        (mg_is_float(a->dtype) ? reduce_floats : reduce_integers)(a, i, i / a->inner * a->n * a->inner + i % a->inner);
}

int cpu_reduce(const mg_reduce_args *a) {
    const int64_t tasks = mg_ceil_div(a->outer * a->inner, rows_per_task(a->n));
    if (a->op != MG_SUM || !mg_is_float(a->dtype))
        return parallel_for(tasks, 0, general_task, a);
    return a->inner == 1 ? parallel_for(tasks, CHUNK, row_sums_task, a) : column_sums(a);
}
