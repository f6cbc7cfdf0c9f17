/* Residual add, dropout and norm over rows, and QK norm over attention heads. Each task computes a partial sum of the
 * weight gradients over its rows, and the partial sums are added in order. */
#include "fp8.h"

enum { MAX_PARTS = 128 };

typedef struct {
    int64_t cols;
    bool rms;
    float eps;
    const float *gain, *bias; /* the bias is zeros if there is none */
} row_norm;

typedef struct {
    float mean, rstd;
} statistics;

static int prepare(row_norm *norm, mg_dtype dtype, const void *weight, const void *bias, float gain_offset) {
    const int64_t cols = norm->cols;
    float *gain = core->workspace(core, 2 * (size_t)cols * sizeof(float));
    if (!gain)
        return -1;
    const float *stored = to_fp32(dtype, weight, cols, gain);
    for (int64_t i = 0; i < cols; i++)
        gain[i] = stored[i] + gain_offset;
    norm->gain = gain;
    norm->bias = bias ? to_fp32(dtype, bias, cols, gain + cols) : memset(gain + cols, 0, (size_t)cols * sizeof(float));
    return 0;
}

static statistics row_statistics(const row_norm *norm, const float *x) {
    float sum = 0, squares = 0;
    if (!norm->rms) {
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < norm->cols; i++)
            sum += x[i];
    }
    const float mean = sum / (float)norm->cols;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < norm->cols; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return (statistics){mean, 1 / sqrtf(squares / (float)norm->cols + norm->eps)};
}

static statistics normalize(const row_norm *norm, mg_dtype dtype, void *to, const float *x, float *buffer) {
    const statistics s = row_statistics(norm, x);
    const float *gain = norm->gain, *bias = norm->bias;
    float *y = staging(dtype, to, buffer);
#pragma omp simd
    for (int64_t i = 0; i < norm->cols; i++)
        y[i] = (x[i] - s.mean) * s.rstd * gain[i] + bias[i];
    from_fp32(dtype, to, y, norm->cols);
    return s;
}

/* dx = the norm's gradient. Adds to `partials`: the weight's gradient, then the bias's. */
static void normalize_backward(const row_norm *norm, statistics s, const float *x, const float *dy, float *dx,
                               float *partials) {
    const int64_t cols = norm->cols;
    const float *gain = norm->gain;
    float sum = 0, dot = 0;
#pragma omp simd reduction(+ : sum, dot)
    for (int64_t i = 0; i < cols; i++) {
        const float normed = (x[i] - s.mean) * s.rstd;
        sum += dy[i] * gain[i];
        dot += dy[i] * gain[i] * normed;
        partials[i] += dy[i] * normed;
        partials[cols + i] += dy[i];
    }
    const float shift = norm->rms ? 0 : sum / (float)cols, slope = dot / (float)cols * s.rstd;
#pragma omp simd
    for (int64_t i = 0; i < cols; i++)
        dx[i] = s.rstd * (dy[i] * gain[i] - shift - (x[i] - s.mean) * slope);
}

typedef struct {
    const void *args;
    row_norm norm[2];
    int64_t rows, parts, partial_floats;
    float *partials; /* [parts, partial_floats] */
} norm_job;

static int run_job(norm_job *job, int64_t row_floats, task_fn *task) {
    job->parts = mg_min(MAX_PARTS, mg_ceil_div(job->rows, mg_max(16, rows_per_task(row_floats))));
    const size_t bytes = (size_t)(job->parts * job->partial_floats) * sizeof(float);
    if (bytes && !(job->partials = core->workspace(core, bytes)))
        return -1;
    if (bytes)
        memset(job->partials, 0, bytes);
    return parallel_for(job->parts, 3 * job->norm[0].cols, task, job);
}

static int64_t first_row(const norm_job *job, int64_t part) { return job->rows * part / job->parts; }

static void reduce_partials(const norm_job *job, int64_t offset, float *d_weight, float *d_bias) {
    const int64_t cols = job->norm[0].cols;
    add_rows(d_weight, job->partials + offset, job->parts, job->partial_floats, cols);
    if (d_bias)
        add_rows(d_bias, job->partials + offset + cols, job->parts, job->partial_floats, cols);
}

/* ---- Residual add + dropout + norm ---- */

/* y = dropout(x) for one row; returns x itself if there is no dropout. */
static const float *apply_dropout(mg_dropout dropout, int64_t row, const float *x, float *y, int64_t cols) {
    if (!dropout.threshold)
        return x;
    const uint64_t key = mg_row_key(dropout, row, 0);
#pragma omp simd
    for (int i = 0; i < (int)cols; i++)
        y[i] = mg_dropout_keeps(dropout, key, (uint32_t)i) ? x[i] * dropout.scale : 0;
    return y;
}

static void add_row(const mg_add_norm_args *a, int64_t row, float *buffer) {
    const int64_t cols = a->cols, first = row * cols;
    const float *branch = to_fp32(a->dtype, at(a->dtype, a->branch, first), cols, buffer);
    branch = apply_dropout(a->dropout, row, branch, buffer, cols);
    if (a->residual) {
        const float *residual = to_fp32(a->dtype, at(a->dtype, a->residual, first), cols, buffer + cols),
                    alpha = a->alpha;
        float *sum = staging(a->dtype, at(a->dtype, a->x, first), buffer);
#pragma omp simd
        for (int64_t i = 0; i < cols; i++)
            sum[i] = alpha * residual[i] + branch[i];
        branch = sum;
    }
    from_fp32(a->dtype, at(a->dtype, a->x, first), branch, cols);
}

static void forward_task(const void *context, int64_t part, float *buffer) {
    const norm_job *job = context;
    const mg_add_norm_args *a = job->args;
    for (int64_t row = first_row(job, part); row < first_row(job, part + 1); row++) {
        if (a->branch)
            add_row(a, row, buffer);
        if (!a->weight)
            continue;
        const float *x = to_fp32(a->dtype, at(a->dtype, a->x, row * a->cols), a->cols, buffer);
        const statistics s = normalize(job->norm, a->dtype, at(a->dtype, a->y, row * a->cols), x, buffer);
        record_amax(a->amax, a->dtype, at(a->dtype, a->y, row * a->cols), a->cols);
        a->rstd[row] = s.rstd;
        if (a->mean)
            a->mean[row] = s.mean;
    }
}

int cpu_add_norm_forward(const mg_add_norm_args *a) {
    norm_job job = {a, {{a->cols, !a->mean, a->eps}}, a->rows};
    if (a->weight && prepare(job.norm, a->dtype, a->weight, a->bias, a->gain_offset) < 0)
        return -1;
    return run_job(&job, a->cols, forward_task);
}

static void backward_task(const void *context, int64_t part, float *buffer) {
    const norm_job *job = context;
    const mg_add_norm_args *a = job->args;
    const mg_dtype dtype = a->dtype;
    const int64_t cols = a->cols;
    float *result = buffer + 2 * cols;
    for (int64_t row = first_row(job, part); row < first_row(job, part + 1); row++) {
        const int64_t first = row * cols;
        if (a->dy) {
            normalize_backward(job->norm, (statistics){a->mean ? a->mean[row] : 0, a->rstd[row]},
                               to_fp32(dtype, at(dtype, a->x, first), cols, buffer),
                               to_fp32(dtype, at(dtype, a->dy, first), cols, buffer + cols), result,
                               job->partials + part * job->partial_floats);
            if (a->dx_skip)
                add_rows(result, to_fp32(dtype, at(dtype, a->dx_skip, first), cols, buffer), 1, 0, cols);
            from_fp32(dtype, at(dtype, a->dx, first), result, cols);
        }
        if (!a->d_branch)
            record_amax(a->amax, dtype, at(dtype, a->dx, first), cols);
        if (!a->d_branch && !a->d_residual)
            continue;
        const float *dx = to_fp32(dtype, at(dtype, a->dx, first), cols, buffer);
        if (a->d_branch) {
            from_fp32(dtype, at(dtype, a->d_branch, first), apply_dropout(a->dropout, row, dx, result, cols), cols);
            record_amax(a->amax, dtype, at(dtype, a->d_branch, first), cols);
        }
        if (a->d_residual) {
#pragma omp simd
            for (int64_t i = 0; i < cols; i++)
                result[i] = a->alpha * dx[i];
            from_fp32(dtype, at(dtype, a->d_residual, first), result, cols);
        }
    }
}

int cpu_add_norm_backward(const mg_add_norm_args *a) {
    norm_job job = {a, {{a->cols, !a->mean, a->eps}}, a->rows, .partial_floats = a->dy ? 2 * a->cols : 0};
    if ((a->dy && prepare(job.norm, a->dtype, a->weight, NULL, a->gain_offset) < 0) ||
        run_job(&job, a->cols, backward_task) < 0)
        return -1;
    if (a->dy)
        reduce_partials(&job, 0, a->d_weight, a->d_bias);
    return 0;
}

/* ---- QK norm ---- */

static void heads_task(const void *context, int64_t part, float *buffer) {
    const norm_job *job = context;
    const mg_head_norm_args *a = job->args;
    const int64_t size = a->head_size, per_group = a->heads_per_group + 2;
    const bool backward = job->partials != NULL;
    for (int64_t head = first_row(job, part) * per_group; head < first_row(job, part + 1) * per_group; head++) {
        const int64_t kind = mg_max(head % per_group - a->heads_per_group + 1, 0); /* query, key or value */
        void *out = at(a->dtype, backward ? a->dx : a->y, head * size);
        if (kind == 2) {
            memcpy(out, at(a->dtype, backward ? a->dy : a->x, head * size), (size_t)(size * mg_dtype_size(a->dtype)));
            continue;
        }
        const row_norm *norm = &job->norm[kind];
        const float *x = to_fp32(a->dtype, at(a->dtype, a->x, head * size), size, buffer);
        if (!backward) {
            normalize(norm, a->dtype, out, x, buffer);
            continue;
        }
        normalize_backward(norm, row_statistics(norm, x), x,
                           to_fp32(a->dtype, at(a->dtype, a->dy, head * size), size, buffer + size), buffer + 2 * size,
                           job->partials + part * job->partial_floats + 2 * kind * size);
        from_fp32(a->dtype, out, buffer + 2 * size, size);
    }
}

static int run_heads(const mg_head_norm_args *a, bool backward) {
    const int64_t size = a->head_size;
    norm_job job = {a, .rows = a->groups, .partial_floats = backward ? 4 * size : 0};
    for (int i = 0; i < 2; i++) {
        job.norm[i] = (row_norm){size, a->rms, a->eps};
        if (prepare(&job.norm[i], a->dtype, a->weight[i], backward ? NULL : a->bias[i], a->gain_offset) < 0)
            return -1;
    }
    if (run_job(&job, size * (a->heads_per_group + 2), heads_task) < 0)
        return -1;
    for (int64_t i = 0; backward && i < 2; i++)
        reduce_partials(&job, 2 * i * size, a->d_weight[i], a->d_bias[i]);
    return 0;
}

int cpu_head_norm_forward(const mg_head_norm_args *a) { return run_heads(a, false); }
int cpu_head_norm_backward(const mg_head_norm_args *a) { return run_heads(a, true); }
