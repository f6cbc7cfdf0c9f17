/* The causal convolution with SiLU. A task slides a window over ROWS tokens of WIDTH channels, with the last few rows
 * in a ring buffer. A filter of fewer than four taps is padded with zeros. */
#include "kernels/cpu/cpu.h"

#include "kernels/activation.h"

enum { ROWS = 128, WIDTH = 512, LAGS = MG_MAX_CONV_WIDTH, BIAS = LAGS, FILTER_ROWS = LAGS + 1 };

static const float zeros[WIDTH];

typedef struct {
    const mg_conv_args *args;
    int64_t across;
    float *filter;   /* [FILTER_ROWS, channels]: the weights by how far back they look, then the bias */
    float *partials; /* each block of ROWS tokens' partial sum of the filter's gradient */
} conv_job;

typedef struct {
    const mg_conv_args *args;
    const float *filter;
    int64_t channel, width;
    const float *rows[LAGS]; /* token t's row is at index t % LAGS */
    float ring[LAGS][WIDTH];
} window;

static int prepare(conv_job *job, const mg_conv_args *a) {
    const int64_t channels = a->channels;
    *job = (conv_job){a, mg_ceil_div(channels, WIDTH),
                      core->workspace(core, (size_t)((FILTER_ROWS + LAGS) * channels) * sizeof(float))};
    if (!job->filter)
        return -1;
    const float *weight = to_fp32(a->dtype, a->weight, channels * a->taps, job->filter + FILTER_ROWS * channels);
    for (int lag = 0; lag < LAGS; lag++)
        for (int64_t c = 0; c < channels; c++)
            job->filter[lag * channels + c] = lag < a->taps ? weight[(c + 1) * a->taps - 1 - lag] : 0;
    load_tile(a->dtype, job->filter + BIAS * channels, a->bias, 0, 1, channels);
    return 0;
}

static void init_window(window *w, const conv_job *job, int64_t task) {
    w->args = job->args;
    w->channel = task % job->across * WIDTH;
    w->width = mg_min(WIDTH, job->args->channels - w->channel);
    w->filter = job->filter + w->channel;
}

static void *input_at(const window *w, const void *base, int64_t token) {
    return at(w->args->dtype, base, token * w->args->stride + w->channel);
}

static void *output_at(const window *w, int64_t token) {
    return at(w->args->dtype, w->args->out, token * w->args->channels + w->channel);
}

static void read_token(window *w, int64_t token) {
    w->rows[token % LAGS] = to_fp32(w->args->dtype, input_at(w, w->args->v, token), w->width, w->ring[token % LAGS]);
}

/* Reads a token, and sets v to its row and those before it. */
static void advance(window *w, int64_t token, const float *v[LAGS]) {
    read_token(w, token);
    for (int lag = 0; lag < LAGS; lag++)
        v[lag] = token - lag >= w->args->start[token] ? w->rows[(token - lag) % LAGS] : zeros;
}

static void read_history(window *w, int64_t first) {
    for (int64_t token = mg_max(first - (LAGS - 1), 0); token < first; token++)
        read_token(w, token);
}

MG_INLINE float filtered(const float *filter, int64_t channels, const float *const v[LAGS], int64_t c) {
    return filter[c] * v[0][c] + filter[channels + c] * v[1][c] + filter[2 * channels + c] * v[2][c] +
           filter[3 * channels + c] * v[3][c];
}

static void write_token(const window *w, int64_t token, const float *const rows[LAGS]) {
    const int64_t channels = w->args->channels, width = w->width;
    const float *filter = w->filter, *v[LAGS] = {rows[0], rows[1], rows[2], rows[3]};
    float buffer[WIDTH], *out = staging(w->args->dtype, output_at(w, token), buffer);
#pragma omp simd
    for (int64_t c = 0; c < width; c++)
        out[c] = mg_apply_activation(MG_SILU, filter[BIAS * channels + c] + filtered(filter, channels, v, c)).value;
    from_fp32(w->args->dtype, output_at(w, token), out, width);
}

static void forward_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const conv_job *job = context;
    const int64_t first = task / job->across * ROWS;
    const float *v[LAGS];
    window w;
    init_window(&w, job, task);
    read_history(&w, first);
    for (int64_t token = first; token < mg_min(first + ROWS, job->args->tokens); token++) {
        advance(&w, token, v);
        write_token(&w, token, v);
    }
}

int cpu_conv_forward(const mg_conv_args *a) {
    conv_job job;
    return prepare(&job, a) < 0 ? -1 : parallel_for(mg_ceil_div(a->tokens, ROWS) * job.across, 0, forward_task, &job);
}

static void update_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const conv_job *job = context;
    const mg_conv_args *a = job->args;
    const mg_sequence s = a->sequences.list[task / job->across];
    const int64_t state_rows = a->taps - 1;
    window w;
    init_window(&w, job, task);
    void *conv_state = at(a->dtype, a->conv_states, s.slot * state_rows * a->channels + w.channel);
    float history[2 * LAGS * WIDTH]; /* the conv state, then the first tokens */
    load_tile(a->dtype, history, conv_state, a->channels, state_rows, w.width);
    load_tile(a->dtype, history + state_rows * w.width, input_at(&w, a->v, s.first), a->stride,
              mg_min(state_rows, s.length), w.width);
    for (int64_t i = 0; i < mg_min(state_rows, s.length); i++) {
        const float *v[LAGS];
        for (int lag = 0; lag < LAGS; lag++)
            v[lag] = lag <= state_rows ? history + (state_rows + i - lag) * w.width : zeros;
        write_token(&w, s.first + i, v);
    }
    if (s.length > state_rows)
        load_tile(a->dtype, history + state_rows * w.width, input_at(&w, a->v, s.first + s.length - state_rows),
                  a->stride, state_rows, w.width);
    store_tile(a->dtype, conv_state, a->channels, history + mg_min(state_rows, s.length) * w.width, state_rows,
               w.width);
}

int cpu_conv_update(const mg_conv_args *a) {
    conv_job job;
    return prepare(&job, a) < 0 ? -1 : parallel_for(a->sequences.count * job.across, 0, update_task, &job);
}

/* dr = the gradient of the SiLU's input. Adds the filter's gradient to `partial`. */
static void silu_backward(window *w, int64_t token, float *dr, float partial[FILTER_ROWS][WIDTH]) {
    const int64_t channels = w->args->channels, width = w->width;
    const float *rows[LAGS], *filter = w->filter, *d_out = to_fp32(w->args->dtype, output_at(w, token), width, dr);
    advance(w, token, rows);
    const float *v[LAGS] = {rows[0], rows[1], rows[2], rows[3]};
#pragma omp simd
    for (int64_t c = 0; c < width; c++) {
        const float r = filter[BIAS * channels + c] + filtered(filter, channels, v, c);
        const float d = d_out[c] * mg_apply_activation(MG_SILU, r).slope;
        dr[c] = d;
        partial[0][c] += d * v[0][c];
        partial[1][c] += d * v[1][c];
        partial[2][c] += d * v[2][c];
        partial[3][c] += d * v[3][c];
        partial[BIAS][c] += d;
    }
}

static void write_gradient(const window *w, int64_t token, float dr[LAGS][WIDTH]) {
    const mg_conv_args *a = w->args;
    const int64_t channels = a->channels, width = w->width;
    const float *later[LAGS], *filter = w->filter;
    for (int lag = 0; lag < LAGS; lag++)
        later[lag] = token + lag < a->tokens && a->start[token + lag] <= token ? dr[(token + lag) % LAGS] : zeros;
    float buffer[WIDTH], *dv = staging(a->dtype, input_at(w, a->dv, token), buffer);
#pragma omp simd
    for (int64_t c = 0; c < width; c++)
        dv[c] = filtered(filter, channels, later, c);
    from_fp32(a->dtype, input_at(w, a->dv, token), dv, width);
}

/* A token's gradient needs dr of the three after it, so a task runs that far past its end. */
static void backward_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const conv_job *job = context;
    const mg_conv_args *a = job->args;
    const int64_t first = task / job->across * ROWS, end = mg_min(first + ROWS, a->tokens);
    float dr[LAGS][WIDTH], partial[FILTER_ROWS][WIDTH] = {0};
    window w;
    init_window(&w, job, task);
    read_history(&w, first);
    float *partials = job->partials + task / job->across * FILTER_ROWS * a->channels + w.channel;
    for (int64_t token = first; token < end + LAGS - 1; token++) {
        for (int row = 0; token == end && row < FILTER_ROWS; row++)
            from_fp32(MG_F32, partials + row * a->channels, partial[row], w.width);
        if (token < a->tokens)
            silu_backward(&w, token, dr[token % LAGS], partial);
        if (token - (LAGS - 1) >= first)
            write_gradient(&w, token - (LAGS - 1), dr);
    }
}

int cpu_conv_backward(const mg_conv_args *a) {
    const int64_t row_blocks = mg_ceil_div(a->tokens, ROWS), size = FILTER_ROWS * a->channels;
    conv_job job;
    if (prepare(&job, a) < 0 || !(job.partials = core->workspace(core, (size_t)(row_blocks * size) * sizeof(float))) ||
        parallel_for(row_blocks * job.across, 0, backward_task, &job) < 0)
        return -1;
    add_rows(job.partials, job.partials + size, row_blocks - 1, size, size);
    add_rows(a->d_bias, job.partials + BIAS * a->channels, 1, 0, a->channels);
    for (int64_t c = 0; c < a->channels; c++)
        for (int lag = 0; lag < a->taps; lag++)
            a->d_weight[(c + 1) * a->taps - 1 - lag] += job.partials[lag * a->channels + c];
    return 0;
}
