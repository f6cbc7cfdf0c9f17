/* The scan's backward pass walks the chunks from the last, carrying Z, the gradient of the state that leaves each.
 * A task takes one piece of a sequence for a run of heads, and sums their dB and dC as it goes.
 *
 * A piece is a whole sequence unless that would leave threads idle. Then the states and their gradients at the cuts
 * are found first, by the same operations, so the cuts change no bit. */
#include "chunk.h"

enum { MAX_RUN = 4 };
enum { D_STEP_BIAS, D_A_LOG, D_SKIP, HEAD_GRADIENTS };

typedef struct {
    mg_sequence sequence;
    int64_t first, end;    /* its chunks */
    int64_t chunks_before; /* in all earlier sequences */
} piece;

typedef struct {
    const mg_scan_args *args;
    int run;
    piece *pieces;
    int64_t count, cut;  /* of the pieces, and of the first ones, which are not whole sequences */
    int64_t most_chunks; /* in a piece */
    float *borders;      /* [cut, 2, heads, P, N]: the R that enters a piece, and the Z that does from behind */
    float *head_shares;  /* [chunks, HEAD_GRADIENTS, heads] */
    float *bc_shares;    /* where a group has several runs: [runs, tokens, 2, state_size] */
} backward_job;

/* ---- One head in one chunk ---- */

/* The gradient of token k's log decay is the sum of `later` from k on, of `earlier` before k, and `all`. */
typedef struct {
    float later[Q], earlier[Q], all;
} decay_gradient;

static void load_output_gradient(const chunk *c, int head) {
    load_rows(c, c->Y, y_at(c->args, c->first, head), mg_scan_inner(c->args), c->P);
}

/* Z = e[last] Z + (e dY)^T C. Leaves e dY in `scaled`. */
static void carry_back(const chunk *c, float *Z, bool is_zero) {
    scale_rows(c, c->scaled, c->e, c->Y);
    serial_gemm(true, false, c->P, c->N, c->rows, 1, c->scaled, c->P, c->C, c->N, is_zero ? 0 : c->e[c->rows - 1], Z,
                c->N);
}

/* Through Z. Sets dU. */
static void from_later_chunks(const chunk *c, const float *Z, decay_gradient *d) {
    serial_gemm(false, true, c->rows, c->P, c->N, 1, c->B, c->N, Z, c->N, 0, c->dU, c->P);
    scale_rows(c, c->dU, c->f, c->dU);
    for (int64_t j = 0; j < c->rows; j++)
        d->earlier[j] = dot(c->dU + j * c->P, c->U + j * c->P, c->P);
    scale_rows(c, c->scaled, c->f, c->U);
    serial_gemm(false, false, c->rows, c->N, c->P, 1, c->scaled, c->P, Z, c->N, 1, c->dB, c->N);
}

/* Through R, the state that enters the chunk. Makes Z its gradient. */
static void to_earlier_chunks(const chunk *c, const float *R, float *Z, bool is_last, decay_gradient *d) {
    d->all = is_last ? 0 : c->e[c->rows - 1] * dot(Z, R, c->P * c->N);
    carry_back(c, Z, is_last);
    serial_gemm(false, false, c->rows, c->N, c->P, 1, c->scaled, c->P, R, c->N, 0, c->J, c->N);
    for (int64_t i = 0; i < c->rows; i++)
        d->later[i] = dot(c->J + i * c->N, c->C + i * c->N, c->N);
    float *dC = c->dC;
    const float *J = c->J;
    const int64_t count = c->rows * c->N;
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        dC[i] += J[i];
}

/* The diagonal holds no decay. It stays out of the sums, where under fast decay it would drown the rest. */
static void within_chunk(const chunk *c, bool is_last, decay_gradient *d) {
    build_mixing(c);
    multiply_by_triangle(c, c->dU, true, c->M, c->Y, c->P, is_last ? 0 : 1);
    multiply_to_triangle(c, c->d_head, c->Y, c->U, c->P);
    float columns[Q] = {0};
    for (int i = 0; i < c->rows; i++) {
        const int64_t row = (int64_t)i * Q;
        const float *d_head = c->d_head + row, *L = c->L + row;
        float *d_gram = c->d_gram + row, *M = c->M + row;
#pragma omp simd
        for (int j = 0; j < Q; j++) {
            M[j] = j == i ? 0 : M[j];
            d_gram[j] += d_head[j] * L[j];
            columns[j] += d_head[j] * M[j];
        }
        d->later[i] += dot(d_head, M, Q);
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
        from_fp32(a->dtype, at(a->dtype, a->d_raw_dt, (c->first + k) * a->stride + head), &d_raw, 1);
        sums[D_STEP_BIAS] += d_raw;
        sums[D_A_LOG] += c->A * step * da;
#pragma omp simd
        for (int64_t p = k * P; p < (k + 1) * P; p++)
            dU[p] = step * dU[p] + skip * dY[p];
    }
    store_tile(a->dtype, xbc_at(a, c->first, head * P), mg_scan_width(a), dU, c->rows, P);
    for (int which = 0; which < HEAD_GRADIENTS; which++)
        shares[which * a->heads + head] = sums[which];
}

/* ---- The walks ---- */

static void write_group_gradients(const backward_job *job, const chunk *c, int head) {
    const mg_scan_args *a = job->args;
    multiply_by_triangle(c, c->dB, true, c->d_gram, c->C, c->N, 1);
    multiply_by_triangle(c, c->dC, false, c->d_gram, c->B, c->N, 1);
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

static float *border_of(const backward_job *job, int64_t piece_number, bool behind, int head) {
    return job->borders + ((2 * piece_number + behind) * job->args->heads + head) * state_floats(job->args);
}

/* Carries one head's R from a sequence's first piece to all the others, or its Z from the last. */
static void border_task(const void *context, int64_t task, float *workspace) {
    const backward_job *job = context;
    const mg_scan_args *a = job->args;
    const bool backwards = task / a->heads % 2;
    const int head = (int)(task % a->heads), onwards = backwards ? -1 : 1;
    const piece *p = job->pieces + task / a->heads / 2;
    const int64_t last = chunks_in(p->sequence) - 1, start = backwards ? last : 0, finish = last - start;
    if (start < p->first || start >= p->end)
        return;
    chunk c = carve_chunk(a, workspace);
    for (int64_t number = start; finish < p->first || finish >= p->end; p += onwards) {
        for (; number >= p->first && number < p->end; number += onwards) {
            move_to_chunk(&c, p->sequence, number);
            load_shared(&c, head, backwards);
            if (backwards) {
                load_decays(&c, head);
                load_output_gradient(&c, head);
                carry_back(&c, c.states, number == start);
            } else {
                load_head(&c, head);
                advance_state(&c, c.states, number == start);
            }
        }
        from_fp32(MG_F32, border_of(job, p + onwards - job->pieces, backwards, head), c.states, state_floats(a));
    }
}

/* Fills R with the run's states as they enter each chunk of the piece, from those that enter its first. */
static void rebuild_states(chunk *c, const piece *p, int first_head, int run, float *R) {
    const int64_t size = c->P * c->N;
    for (int64_t number = p->first; number + 1 < p->end; number++) {
        move_to_chunk(c, p->sequence, number);
        load_shared(c, first_head, 0);
        for (int head = first_head; head < first_head + run; head++, R += size) {
            if (number)
                from_fp32(MG_F32, R + run * size, R, size);
            load_head(c, head);
            advance_state(c, R + run * size, !number);
        }
    }
}

static void piece_task(const void *context, int64_t task, float *workspace) {
    const backward_job *job = context;
    const mg_scan_args *a = job->args;
    const piece *p = job->pieces + task * job->run / a->heads;
    const int first_head = (int)(task * job->run % a->heads);
    const int64_t last = chunks_in(p->sequence) - 1, size = state_floats(a), run_size = job->run * size;
    chunk c = carve_chunk(a, workspace);
    float *Z = c.states, *R = Z + run_size;
    if (p->first)
        from_fp32(MG_F32, R, border_of(job, p - job->pieces, false, first_head), run_size);
    if (p->end <= last)
        from_fp32(MG_F32, Z, border_of(job, p - job->pieces, true, first_head), run_size);
    rebuild_states(&c, p, first_head, job->run, R);
    for (int64_t number = p->end - 1; number >= p->first; number--) {
        move_to_chunk(&c, p->sequence, number);
        load_group(&c, first_head);
        memset(c.dB, 0, (size_t)(c.rows * c.N) * sizeof(float));
        memset(c.dC, 0, (size_t)(c.rows * c.N) * sizeof(float));
        memset(c.d_gram, 0, (size_t)c.rows * Q * sizeof(float));
        float *shares = job->head_shares + (p->chunks_before + number) * HEAD_GRADIENTS * a->heads;
        for (int h = 0; h < job->run; h++) {
            decay_gradient d = {0};
            load_head(&c, first_head + h);
            load_output_gradient(&c, first_head + h);
            if (number < last)
                from_later_chunks(&c, Z + h * size, &d);
            if (number)
                to_earlier_chunks(&c, R + (number - p->first) * run_size + h * size, Z + h * size, number == last, &d);
            within_chunk(&c, number == last, &d);
            write_head_gradients(&c, first_head + h, &d, shares);
        }
        write_group_gradients(job, &c, first_head);
    }
}

/* Adds up the runs' shares of one group's dB and dC, for Q tokens. */
static void gather_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const backward_job *job = context;
    const mg_scan_args *a = job->args;
    const int head = (int)(task % a->groups) * (a->heads / a->groups);
    const int64_t N = a->state_size, first = task / a->groups * Q, rows = mg_min(Q, a->tokens - first);
    const int64_t stride = a->tokens * 2 * N;
    float *sum = job->bc_shares + head / job->run * stride + first * 2 * N;
    add_rows(sum, sum + stride, a->heads / a->groups / job->run - 1, stride, rows * 2 * N);
    for (int64_t i = 0; i < 2 * rows; i++)
        from_fp32(a->dtype, xbc_at(a, first + i / 2, mg_scan_column(a, head, (int)(i % 2))), sum + i * N, N);
}

/* A sequence gets a piece for each thread that its share of the chunks can keep busy. The longest come first, and so
 * do those that are cut. */
static void cut_into_pieces(backward_job *job, int64_t chunks) {
    const mg_scan_args *a = job->args;
    for (int64_t i = 0, before = 0; i < a->sequences.count; before += chunks_in(a->sequences.list[i++])) {
        const int64_t own = chunks_in(a->sequences.list[i]);
        const int64_t parts = mg_max(1, mg_min(own, own * thread_count() / (chunks * (a->heads / job->run))));
        for (int64_t k = 0; k < parts; k++)
            job->pieces[job->count++] = (piece){a->sequences.list[i], own * k / parts, own * (k + 1) / parts, before};
        job->cut = parts > 1 ? job->count : job->cut;
        job->most_chunks = mg_max(job->most_chunks, mg_ceil_div(own, parts));
    }
}

static float *floats(int64_t count) { return core->workspace(core, (size_t)count * sizeof(float)); }

int cpu_scan_backward(const mg_scan_args *a) {
    int64_t chunks = 0;
    for (int i = 0; i < a->sequences.count; i++)
        chunks += chunks_in(a->sequences.list[i]);
    const size_t most_pieces = (size_t)a->sequences.count + (size_t)thread_count();
    backward_job job = {a, run_of_heads(a, MAX_RUN), core->workspace(core, most_pieces * sizeof(piece))};
    const int64_t runs = a->heads / job.run, share_floats = (int64_t)HEAD_GRADIENTS * a->heads, size = state_floats(a);
    if (!job.pieces || !(job.head_shares = floats(chunks * share_floats)) ||
        (runs > a->groups && !(job.bc_shares = floats(runs * a->tokens * 2 * a->state_size))))
        return -1;
    cut_into_pieces(&job, chunks);
    if (job.cut && (!(job.borders = floats(job.cut * 2 * a->heads * size)) ||
                    parallel_for(job.cut * 2 * a->heads, tile_floats(a) + size, border_task, &job) < 0))
        return -1;
    if (parallel_for(job.count * runs, tile_floats(a) + (1 + job.most_chunks) * job.run * size, piece_task, &job) < 0)
        return -1;
    float *gradients[HEAD_GRADIENTS] = {a->d_dt_bias, a->d_a_log, a->d_skip};
    for (int64_t which = 0; which < HEAD_GRADIENTS; which++)
        add_rows(gradients[which], job.head_shares + which * a->heads, chunks, share_floats, a->heads);
    return job.bc_shares ? parallel_for(mg_ceil_div(a->tokens, Q) * a->groups, 0, gather_task, &job) : 0;
}
