/* The scan, Q tokens at a time, as matrix products; docs/mamba.md has the formulas, in these letters. A task walks one
 * sequence for a run of heads of one group, which share C B^T and sum their dB and dC as they go. */
#include "mamba.h"

enum { Q = 64, SQUARE = Q * Q, MAX_RUN = 4 };
enum { D_STEP_BIAS, D_A_LOG, D_SKIP, HEAD_GRADIENTS };

/* A smaller decay counts as 0, which keeps its products clear of subnormal numbers and their slow arithmetic. */
static const float NEGLIGIBLE = 1e-20f;

typedef struct {
    const mg_scan_args *args;
    int run;            /* heads in a task */
    float *head_shares; /* [sequences, HEAD_GRADIENTS, heads] */
    float *bc_shares;   /* where a group has several runs: [runs, tokens, 2, state_size] */
} scan_job;

typedef struct {
    const mg_scan_args *args;
    int64_t P, N, first, rows;             /* the chunk is the tokens [first, first + rows) */
    float *B, *C, *dB, *dC, *J;            /* [Q, N] */
    float *X, *U, *Y, *dU, *scaled;        /* [Q, P]; Y holds dY in the backward pass */
    float *gram, *d_gram, *L, *M, *d_head; /* [Q, Q]; d_head is one head's part of d_gram */
    float *states;
    /* Of the head at hand. `decay` is a token's own, and A its head's. */
    float A, step[Q], slope[Q], decay[Q], e[Q], f[Q];
} chunk;

static int64_t tile_floats(const mg_scan_args *a) { return 5 * (int64_t)Q * (a->state_size + a->head_size + Q); }

static chunk carve(const mg_scan_args *a, float *memory) {
    chunk c = {a, a->head_size, a->state_size};
    float **tiles[3][5] = {{&c.B, &c.C, &c.dB, &c.dC, &c.J},
                           {&c.X, &c.U, &c.Y, &c.dU, &c.scaled},
                           {&c.gram, &c.d_gram, &c.L, &c.M, &c.d_head}};
    const int64_t widths[] = {c.N, c.P, Q};
    for (int kind = 0; kind < 3; kind++)
        for (int i = 0; i < 5; i++, memory += Q * widths[kind])
            *tiles[kind][i] = memory;
    c.states = memory;
    return c;
}

static void *xbc_at(const mg_scan_args *a, int64_t token, int64_t column) {
    return at(a->dtype, a->xbc, token * mg_scan_width(a) + column);
}

static void *y_at(const mg_scan_args *a, int64_t token, int head) {
    return at(a->dtype, a->y, (token * a->heads + head) * a->head_size);
}

static float *cached_state(const mg_scan_args *a, mg_sequence s, int head) {
    return a->states + ((int64_t)s.slot * a->heads + head) * a->head_size * a->state_size;
}

static mg_step step_at(const mg_scan_args *a, int64_t token, int head) {
    float buffer;
    const float raw = *widen(a->dtype, at(a->dtype, a->raw_step, token * a->stride + head), 1, &buffer);
    return mg_step_of(raw + a->step_bias[head], a->step_min, a->step_max);
}

MG_INLINE float faded(float x, float decay) { return x * decay < NEGLIGIBLE ? 0 : x * decay; }

MG_INLINE float dot(const float *x, const float *y, int64_t n) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < n; i++)
        sum += x[i] * y[i];
    return sum;
}

static void scale_rows(const chunk *c, float *to, const float *factors, const float *from) {
    const int64_t P = c->P;
    for (int64_t i = 0; i < c->rows; i++) {
        const float factor = factors[i];
#pragma omp simd
        for (int64_t p = i * P; p < (i + 1) * P; p++)
            to[p] = factor * from[p];
    }
}

/* Moves to chunk `number` of a sequence and loads B; unless only the states are wanted, also C and C B^T. */
static void load_chunk(chunk *c, mg_sequence s, int64_t number, int head, bool states_only) {
    const mg_scan_args *a = c->args;
    c->first = s.first + number * Q;
    c->rows = mg_min(Q, s.length - number * Q);
    load_tile(a->dtype, c->B, xbc_at(a, c->first, mg_scan_column(a, head, 0)), mg_scan_width(a), c->rows, c->N);
    if (states_only)
        return;
    load_tile(a->dtype, c->C, xbc_at(a, c->first, mg_scan_column(a, head, 1)), mg_scan_width(a), c->rows, c->N);
    if (c->rows < Q)
        memset(c->gram, 0, SQUARE * sizeof(float));
    multiply(false, true, c->rows, c->rows, c->N, 1, c->C, c->N, c->B, c->N, 0, c->gram, Q);
}

/* Decays are running products, not exponentials of running sums: no difference of large numbers is ever taken. */
static void load_head(chunk *c, int head) {
    const mg_scan_args *a = c->args;
    c->A = -expf(a->a_log[head]);
    for (int64_t i = 0; i < c->rows; i++) {
        const mg_step step = step_at(a, c->first + i, head);
        c->step[i] = step.size;
        c->slope[i] = step.slope;
        c->decay[i] = faded(1, expf(step.size * c->A));
        c->e[i] = faded(i ? c->e[i - 1] : 1, c->decay[i]);
    }
    for (int64_t j = c->rows - 1; j >= 0; j--)
        c->f[j] = j == c->rows - 1 ? 1 : faded(c->f[j + 1], c->decay[j + 1]);
    load_tile(a->dtype, c->X, xbc_at(a, c->first, head * c->P), mg_scan_width(a), c->rows, c->P);
    scale_rows(c, c->U, c->step, c->X);
}

static void build_mixing(const chunk *c) {
    static const float zeros[Q];
    for (int i = 0; i < c->rows; i++) {
        float *L = c->L + (int64_t)i * Q, *M = c->M + (int64_t)i * Q;
        const float decay = c->decay[i], *above = i ? L - Q : zeros, *gram = c->gram + (int64_t)i * Q;
#pragma omp simd
        for (int j = 0; j < Q; j++) {
            L[j] = j == i ? 1 : faded(above[j], decay);
            M[j] = L[j] * gram[j];
        }
    }
}

/* R = lambda R + (f U)^T B. If `is_zero`, R holds nothing yet. */
static void advance_state(const chunk *c, float *R, bool is_zero) {
    scale_rows(c, c->scaled, c->f, c->U);
    multiply(true, false, c->P, c->N, c->rows, 1, c->scaled, c->P, c->B, c->N, is_zero ? 0 : c->e[c->rows - 1], R,
             c->N);
}

static int run_length(const mg_scan_args *a) {
    int run = MAX_RUN;
    while (a->heads / a->groups % run)
        run--;
    return run;
}

/* ---- Forward ---- */

/* R is NULL where it is zero. */
static void write_output(const chunk *c, int head, const float *R) {
    const int64_t P = c->P;
    const float skip = c->args->skip[head], *X = c->X;
    float *Y = c->Y;
    if (R)
        multiply(false, true, c->rows, P, c->N, 1, c->C, c->N, R, c->N, 0, Y, P);
    else
        memset(Y, 0, (size_t)(c->rows * P) * sizeof(float));
    for (int64_t i = 0; i < c->rows; i++) {
        const float e = c->e[i];
#pragma omp simd
        for (int64_t p = i * P; p < (i + 1) * P; p++)
            Y[p] = e * Y[p] + skip * X[p];
    }
    build_mixing(c);
    multiply(false, false, c->rows, P, c->rows, 1, c->M, Q, c->U, P, 1, Y, P);
    store_tile(c->args->dtype, y_at(c->args, c->first, head), mg_scan_inner(c->args), Y, c->rows, P);
}

static void forward_task(const void *context, int64_t task, float *scratch) {
    const scan_job *job = context;
    const mg_scan_args *a = job->args;
    const mg_sequence s = a->sequences.list[task * job->run / a->heads];
    const int first_head = (int)(task * job->run % a->heads);
    const int64_t chunks = mg_ceil_div(s.length, Q);
    chunk c = carve(a, scratch);
    float *states = a->states ? cached_state(a, s, first_head) : c.states;
    for (int64_t number = 0; number < chunks; number++) {
        const bool is_zero = !number && !a->states;
        load_chunk(&c, s, number, first_head, false);
        for (int h = 0; h < job->run; h++) {
            float *R = states + h * c.P * c.N;
            load_head(&c, first_head + h);
            write_output(&c, first_head + h, is_zero ? NULL : R);
            if (number + 1 < chunks || a->states)
                advance_state(&c, R, is_zero);
        }
    }
}

int cpu_scan_forward(const mg_scan_args *a) {
    const scan_job job = {a, run_length(a)};
    const int64_t scratch = tile_floats(a) + (int64_t)job.run * a->head_size * a->state_size;
    return parallel_for((int64_t)a->sequences.count * a->heads / job.run, scratch, forward_task, &job);
}

static void step_task(const void *context, int64_t task, float *scratch) {
    const mg_scan_args *a = context;
    const mg_sequence s = a->sequences.list[task / a->heads];
    const int head = (int)(task % a->heads);
    const int64_t P = a->head_size, N = a->state_size;
    const float *B = widen(a->dtype, xbc_at(a, s.first, mg_scan_column(a, head, 0)), N, scratch);
    const float *C = widen(a->dtype, xbc_at(a, s.first, mg_scan_column(a, head, 1)), N, scratch + N);
    const float *x = widen(a->dtype, xbc_at(a, s.first, head * P), P, scratch + 2 * N);
    const float step = step_at(a, s.first, head).size, decay = expf(-step * expf(a->a_log[head]));
    float *y = scratch + 2 * N + P, *S = cached_state(a, s, head);
    for (int64_t p = 0; p < P; p++, S += N) {
        const float u = step * x[p];
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t n = 0; n < N; n++) {
            S[n] = decay * S[n] + u * B[n];
            sum += S[n] * C[n];
        }
        y[p] = sum + a->skip[head] * x[p];
    }
    narrow(a->dtype, y_at(a, s.first, head), y, P);
}

int cpu_scan_step(const mg_scan_args *a) {
    return parallel_for((int64_t)a->sequences.count * a->heads, 2 * ((int64_t)a->head_size + a->state_size), step_task,
                        a);
}

/* ---- Backward ---- */

/* The gradient of token k's log decay is the sum of `later` from k on, of `earlier` before k, and `all`. */
typedef struct {
    float later[Q], earlier[Q], all;
} decay_gradient;

/* Through Z, the gradient of the state that leaves the chunk. Sets dU. */
static void from_later_chunks(const chunk *c, const float *Z, decay_gradient *d) {
    multiply(false, true, c->rows, c->P, c->N, 1, c->B, c->N, Z, c->N, 0, c->dU, c->P);
    scale_rows(c, c->dU, c->f, c->dU);
    for (int64_t j = 0; j < c->rows; j++)
        d->earlier[j] = dot(c->dU + j * c->P, c->U + j * c->P, c->P);
    scale_rows(c, c->scaled, c->f, c->U);
    multiply(false, false, c->rows, c->N, c->P, 1, c->scaled, c->P, Z, c->N, 1, c->dB, c->N);
}

/* Through R, the state that enters the chunk. Makes Z its gradient. */
static void to_earlier_chunks(const chunk *c, const float *R, float *Z, bool is_last, decay_gradient *d) {
    const float lambda = is_last ? 0 : c->e[c->rows - 1];
    scale_rows(c, c->scaled, c->e, c->Y);
    multiply(false, false, c->rows, c->N, c->P, 1, c->scaled, c->P, R, c->N, 0, c->J, c->N);
    for (int64_t i = 0; i < c->rows; i++)
        d->later[i] = dot(c->J + i * c->N, c->C + i * c->N, c->N);
    add_rows(c->dC, c->J, 1, 0, c->rows * c->N);
    d->all = lambda != 0 ? lambda * dot(Z, R, c->P * c->N) : 0;
    multiply(true, false, c->P, c->N, c->rows, 1, c->scaled, c->P, c->C, c->N, lambda, Z, c->N);
}

/* The diagonal holds no decay. It stays out of the sums, where under fast decay it would drown the rest. */
static void within_chunk(const chunk *c, bool is_last, decay_gradient *d) {
    build_mixing(c);
    multiply(true, false, c->rows, c->P, c->rows, 1, c->M, Q, c->Y, c->P, is_last ? 0 : 1, c->dU, c->P);
    if (c->rows < Q)
        memset(c->d_head, 0, SQUARE * sizeof(float));
    multiply(false, true, c->rows, c->rows, c->P, 1, c->Y, c->P, c->U, c->P, 0, c->d_head, Q);
    float columns[Q] = {0};
    for (int i = 0; i < c->rows; i++) {
        const int64_t row = (int64_t)i * Q;
        const float *d_head = c->d_head + row, *L = c->L + row, *M = c->M + row;
        float *d_gram = c->d_gram + row, sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int j = 0; j < Q; j++) {
            const float w = d_head[j] * M[j], off_diagonal = j < i ? w : 0;
            d_gram[j] += d_head[j] * L[j];
            columns[j] += off_diagonal;
            sum += off_diagonal;
        }
        d->later[i] += sum;
    }
    for (int j = 0; j < Q; j++)
        d->later[j] -= columns[j];
}

static void write_head_gradients(const chunk *c, int head, decay_gradient *d, float *shares) {
    const mg_scan_args *a = c->args;
    const int64_t P = c->P;
    const float skip = a->skip[head], *X = c->X, *dY = c->Y;
    float *dU = c->dU, before = d->all, sums[HEAD_GRADIENTS] = {[D_SKIP] = dot(dY, X, c->rows * P)};
    for (int64_t i = c->rows - 2; i >= 0; i--)
        d->later[i] += d->later[i + 1];
    for (int64_t k = 0; k < c->rows; before += d->earlier[k++]) {
        const float da = d->later[k] + before, step = c->step[k];
        const float d_raw = (dot(dU + k * P, X + k * P, P) + c->A * da) * c->slope[k];
        narrow(a->dtype, at(a->dtype, a->d_raw_step, (c->first + k) * a->stride + head), &d_raw, 1);
        sums[D_STEP_BIAS] += d_raw;
        sums[D_A_LOG] += c->A * step * da;
#pragma omp simd
        for (int64_t p = k * P; p < (k + 1) * P; p++)
            dU[p] = step * dU[p] + skip * dY[p];
    }
    store_tile(a->dtype, xbc_at(a, c->first, head * P), mg_scan_width(a), dU, c->rows, P);
    for (int which = 0; which < HEAD_GRADIENTS; which++)
        shares[which * a->heads + head] += sums[which];
}

static void write_group_gradients(const scan_job *job, const chunk *c, int head) {
    const mg_scan_args *a = job->args;
    multiply(true, false, c->rows, c->N, c->rows, 1, c->d_gram, Q, c->C, c->N, 1, c->dB, c->N);
    multiply(false, false, c->rows, c->N, c->rows, 1, c->d_gram, Q, c->B, c->N, 1, c->dC, c->N);
    for (int which = 0; which < 2; which++) {
        const float *gradient = which ? c->dC : c->dB;
        if (job->bc_shares)
            store_tile(MG_F32, job->bc_shares + ((head / job->run * a->tokens + c->first) * 2 + which) * c->N, 2 * c->N,
                       gradient, c->rows, c->N);
        else
            store_tile(a->dtype, xbc_at(a, c->first, mg_scan_column(a, head, which)), mg_scan_width(a), gradient,
                       c->rows, c->N);
    }
}

/* The run's states entering chunk k go to place k of c->states. Place 0 is left for Z. */
static void rebuild_states(chunk *c, mg_sequence s, int first_head, int run) {
    const int64_t size = c->P * c->N;
    for (int64_t number = 0; (number + 1) * Q < s.length; number++) {
        load_chunk(c, s, number, first_head, true);
        for (int h = 0; h < run; h++) {
            float *R = c->states + ((number + 1) * run + h) * size;
            if (number)
                narrow(MG_F32, R, R - run * size, size);
            load_head(c, first_head + h);
            advance_state(c, R, !number);
        }
    }
}

static void backward_task(const void *context, int64_t task, float *scratch) {
    const scan_job *job = context;
    const mg_scan_args *a = job->args;
    const int64_t sequence = task * job->run / a->heads;
    const mg_sequence s = a->sequences.list[sequence];
    const int first_head = (int)(task * job->run % a->heads);
    const int64_t last = (s.length - 1) / Q;
    chunk c = carve(a, scratch);
    rebuild_states(&c, s, first_head, job->run);
    for (int64_t number = last; number >= 0; number--) {
        load_chunk(&c, s, number, first_head, false);
        memset(c.dB, 0, (size_t)(c.rows * c.N) * sizeof(float));
        memset(c.dC, 0, (size_t)(c.rows * c.N) * sizeof(float));
        memset(c.d_gram, 0, (size_t)c.rows * Q * sizeof(float));
        for (int head = first_head; head < first_head + job->run; head++) {
            float *Z = c.states + (head - first_head) * c.P * c.N;
            decay_gradient d = {0};
            load_head(&c, head);
            load_tile(a->dtype, c.Y, y_at(a, c.first, head), mg_scan_inner(a), c.rows, c.P);
            if (number < last)
                from_later_chunks(&c, Z, &d);
            if (number)
                to_earlier_chunks(&c, Z + number * job->run * c.P * c.N, Z, number == last, &d);
            within_chunk(&c, number == last, &d);
            write_head_gradients(&c, head, &d, job->head_shares + sequence * HEAD_GRADIENTS * a->heads);
        }
        write_group_gradients(job, &c, first_head);
    }
}

/* Adds up the runs' shares of one group's dB and dC, for Q tokens. */
static void gather_task(const void *context, int64_t task, float *scratch) {
    (void)scratch;
    const scan_job *job = context;
    const mg_scan_args *a = job->args;
    const int head = (int)(task % a->groups) * (a->heads / a->groups);
    const int64_t N = a->state_size, first = task / a->groups * Q, rows = mg_min(Q, a->tokens - first);
    const int64_t stride = a->tokens * 2 * N;
    float *sum = job->bc_shares + head / job->run * stride + first * 2 * N;
    add_rows(sum, sum + stride, a->heads / a->groups / job->run - 1, stride, rows * 2 * N);
    for (int64_t i = 0; i < 2 * rows; i++)
        narrow(a->dtype, xbc_at(a, first + i / 2, mg_scan_column(a, head, (int)(i % 2))), sum + i * N, N);
}

int cpu_scan_backward(const mg_scan_args *a) {
    const int64_t share_floats = (int64_t)HEAD_GRADIENTS * a->heads;
    const size_t share_bytes = (size_t)(a->sequences.count * share_floats) * sizeof(float);
    scan_job job = {a, run_length(a), host->scratch(host, share_bytes)};
    const int64_t runs = a->heads / job.run;
    if (!job.head_shares ||
        (runs > a->groups &&
         !(job.bc_shares = host->scratch(host, (size_t)(runs * a->tokens * 2 * a->state_size) * sizeof(float)))))
        return -1;
    memset(job.head_shares, 0, share_bytes);
    const int64_t states = mg_ceil_div(a->sequences.longest, Q) * job.run * a->head_size * a->state_size;
    if (parallel_for(a->sequences.count * runs, tile_floats(a) + states, backward_task, &job) < 0)
        return -1;
    float *gradients[HEAD_GRADIENTS] = {a->d_step_bias, a->d_a_log, a->d_skip};
    for (int64_t which = 0; which < HEAD_GRADIENTS; which++)
        add_rows(gradients[which], job.head_shares + which * a->heads, a->sequences.count, share_floats, a->heads);
    return job.bc_shares ? parallel_for(mg_ceil_div(a->tokens, Q) * a->groups, 0, gather_task, &job) : 0;
}
