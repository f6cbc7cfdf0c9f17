/* The gated RMSNorm over each group of channels. Each task computes a partial sum of the weight's gradient over its
 * rows. */
#include "kernels/cpu/fp8.h"

#include "kernels/activation.h"

enum { MAX_PARTS = 128, BUFFERS = 6 };

typedef struct {
    const mg_gated_norm_args *args;
    const float *weight;
    int64_t parts;
    float *partials; /* [parts, channels]; NULL in the forward pass */
} norm_job;

static void forward_group(const norm_job *job, int64_t token, int64_t channel, float *buffer) {
    const mg_gated_norm_args *a = job->args;
    const int64_t n = a->group_size, first = token * a->channels + channel;
    const float *y = to_fp32(a->dtype, at(a->dtype, a->y, first), n, buffer), *weight = job->weight + channel;
    const float *z = to_fp32(a->dtype, at(a->dtype, a->z, token * a->stride + channel), n, buffer + n);
    float *g = staging(a->dtype, at(a->dtype, a->out, first), buffer), squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < n; i++) {
        g[i] = y[i] * mg_apply_activation(MG_SILU, z[i]).value;
        squares += g[i] * g[i];
    }
    const float rstd = 1 / sqrtf(squares / (float)n + a->eps);
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        g[i] = g[i] * rstd * weight[i];
    from_fp32(a->dtype, at(a->dtype, a->out, first), g, n);
    record_amax(a->amax, a->dtype, at(a->dtype, a->out, first), n);
}

static void backward_group(const norm_job *job, int64_t token, int64_t channel, float *partial, float *buffer) {
    const mg_gated_norm_args *a = job->args;
    const mg_dtype dtype = a->dtype;
    const int64_t n = a->group_size, first = token * a->channels + channel, strided = token * a->stride + channel;
    float *y = (float *)to_fp32(dtype, at(dtype, a->y, first), n, buffer);
    float *out = (float *)to_fp32(dtype, at(dtype, a->out, first), n, buffer + n);
    const float *z = to_fp32(dtype, at(dtype, a->z, strided), n, buffer + 2 * n), *weight = job->weight + channel;
    float *dz = staging(dtype, at(dtype, a->dz, strided), buffer + 3 * n), *gate = buffer + 4 * n, *slope = gate + n;
    float squares = 0, dot = 0;
#pragma omp simd reduction(+ : squares, dot)
    for (int64_t i = 0; i < n; i++) {
        const float sigmoid = mg_sigmoid(z[i]), g = y[i] * (z[i] * sigmoid);
        gate[i] = z[i] * sigmoid;
        slope[i] = sigmoid + gate[i] * (1 - sigmoid);
        squares += g * g;
        dot += out[i] * weight[i] * g;
    }
    const float rstd = 1 / sqrtf(squares / (float)n + a->eps), mean = dot * rstd / (float)n;
#pragma omp simd
    for (int64_t i = 0; i < n; i++) {
        const float normed = y[i] * gate[i] * rstd, dg = rstd * (out[i] * weight[i] - normed * mean);
        partial[i] += out[i] * normed;
        out[i] = normed * weight[i];
        dz[i] = dg * y[i] * slope[i];
        y[i] = dg * gate[i];
    }
    from_fp32(dtype, at(dtype, a->y, first), y, n);
    from_fp32(dtype, at(dtype, a->out, first), out, n);
    from_fp32(dtype, at(dtype, a->dz, strided), dz, n);
}

static void norm_task(const void *context, int64_t part, float *buffer) {
    const norm_job *job = context;
    const mg_gated_norm_args *a = job->args;
    float *partial =
        job->partials ? memset(job->partials + part * a->channels, 0, (size_t)a->channels * sizeof(float)) : NULL;
    for (int64_t token = a->tokens * part / job->parts; token < a->tokens * (part + 1) / job->parts; token++) {
        for (int64_t channel = 0; channel < a->channels; channel += a->group_size) {
            if (partial)
                backward_group(job, token, channel, partial + channel, buffer);
            else
                forward_group(job, token, channel, buffer);
        }
    }
}

static int run(const mg_gated_norm_args *a, bool backward) {
    const int64_t parts = mg_min(MAX_PARTS, mg_ceil_div(a->tokens, mg_max(16, rows_per_task(a->channels))));
    float *memory = core->workspace(core, (size_t)((1 + backward * parts) * a->channels) * sizeof(float));
    if (!memory)
        return -1;
    const norm_job job = {a, to_fp32(a->dtype, a->weight, a->channels, memory), parts,
                          backward ? memory + a->channels : NULL};
    if (parallel_for(parts, BUFFERS * a->group_size, norm_task, &job) < 0)
        return -1;
    if (backward)
        add_rows(a->d_weight, job.partials, parts, a->channels, a->channels);
    return 0;
}

int cpu_gated_norm_forward(const mg_gated_norm_args *a) { return run(a, false); }
int cpu_gated_norm_backward(const mg_gated_norm_args *a) { return run(a, true); }
