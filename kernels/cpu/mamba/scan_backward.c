/* The scan's backward pass goes through the chunks from the last, carrying Z, the gradient of the state at each chunk's
 * end. A task takes one segment of a sequence for several heads, and sums their dB and dC as it goes.
 *
 * A segment is a full sequence unless that would leave threads idle. In that case the states and their gradients at the
 * segments' boundaries are computed first, by the same operations, so splitting does not change the result. */
#include "chunk.h"

enum { MAX_TASK_HEADS = 4 };
enum { D_DT_BIAS, D_A_LOG, D_SKIP, HEAD_GRADIENTS };

typedef struct {
    mg_sequence sequence;
    int64_t first, end;    /* its chunks */
    int64_t chunks_before; /* in all earlier sequences */
} segment;

typedef struct {
    const mg_scan_args *args;
    int task_heads;
    segment *segments;
    int64_t count, split; /* all segments, and the first ones, which belong to split sequences */
    int64_t max_chunks;   /* in a segment */
    float *boundaries;    /* [split, 2, heads, P, N]: R at a segment's start, and Z at its end */
    float *head_partials; /* [chunks, HEAD_GRADIENTS, heads] */
    float *bc_partials;   /* if a group takes several tasks: [head_blocks, tokens, 2, state_size] */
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

/* The gradients that arrive through Z. Sets dU. */
static void from_later_chunks(const chunk *c, const float *Z, decay_gradient *d) {
    serial_gemm(false, true, c->rows, c->P, c->N, 1, c->B, c->N, Z, c->N, 0, c->dU, c->P);
    scale_rows(c, c->dU, c->f, c->dU);
    for (int64_t j = 0; j < c->rows; j++)
        d->earlier[j] = dot(c->dU + j * c->P, c->U + j * c->P, c->P);
    scale_rows(c, c->scaled, c->f, c->U);
    serial_gemm(false, false, c->rows, c->N, c->P, 1, c->scaled, c->P, Z, c->N, 1, c->dB, c->N);
}

/* The gradients that pass through R, the state at the chunk's start. Z becomes R's gradient. */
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

/* The diagonal contains no decay, so it is left out of the sums. Under fast decay its rounding error would exceed the
 * other terms. */
static void within_chunk(const chunk *c, bool is_last, decay_gradient *d) {
    compute_l_and_m(c);
    multiply_by_triangle(c, c->dU, true, c->M, c->Y, c->P, is_last ? 0 : 1);
    multiply_to_triangle(c, c->head_dCB, c->Y, c->U, c->P);
    float columns[Q] = {0};
    for (int i = 0; i < c->rows; i++) {
        const int64_t row = (int64_t)i * Q;
        const float *head_dCB = c->head_dCB + row, *L = c->L + row;
        float *dCB = c->dCB + row, *M = c->M + row;
#pragma omp simd
        for (int j = 0; j < Q; j++) {
            M[j] = j == i ? 0 : M[j];
            dCB[j] += head_dCB[j] * L[j];
            columns[j] += head_dCB[j] * M[j];
        }
        d->later[i] += dot(head_dCB, M, Q);
    }
    for (int j = 0; j < Q; j++)
        d->later[j] -= columns[j];
}

static void write_head_gradients(const chunk *c, int head, decay_gradient *d, float *partials) {
    const mg_scan_args *a = c->args;
    const int64_t P = c->P;
    const float skip = a->skip[head], *X = c->X, *dY = c->Y;
    float *dU = c->dU, before = d->all, sums[HEAD_GRADIENTS] = {[D_SKIP] = dot(dY, X, c->rows * P)};
    for (int64_t i = c->rows - 2; i >= 0; i--)
        d->later[i] += d->later[i + 1];
    for (int64_t k = 0; k < c->rows; before += d->earlier[k++]) {
        const float da = d->later[k] + before, dt = c->dt[k];
        const float d_raw = (dot(dU + k * P, X + k * P, P) + c->A * da) * c->dt_slope[k];
        from_fp32(a->dtype, at(a->dtype, a->d_raw_dt, (c->first + k) * a->stride + head), &d_raw, 1);
        sums[D_DT_BIAS] += d_raw;
        sums[D_A_LOG] += c->A * dt * da;
#pragma omp simd
        for (int64_t p = k * P; p < (k + 1) * P; p++)
            dU[p] = dt * dU[p] + skip * dY[p];
    }
    store_tile(a->dtype, xbc_at(a, c->first, head * P), mg_scan_width(a), dU, c->rows, P);
    for (int which = 0; which < HEAD_GRADIENTS; which++)
        partials[which * a->heads + head] = sums[which];
}

/* ---- Segments ---- */

static void write_group_gradients(const backward_job *job, const chunk *c, int head) {
    const mg_scan_args *a = job->args;
    multiply_by_triangle(c, c->dB, true, c->dCB, c->C, c->N, 1);
    multiply_by_triangle(c, c->dC, false, c->dCB, c->B, c->N, 1);
    for (int which = 0; which < 2; which++) {
        const float *gradient = which ? c->dC : c->dB;
        if (job->bc_partials)
            store_tile(MG_F32, job->bc_partials + ((head / job->task_heads * a->tokens + c->first) * 2 + which) * c->N,
                       2 * c->N, gradient, c->rows, c->N);
        else
            store_tile(a->dtype, xbc_at(a, c->first, mg_scan_column(a, head, which)), mg_scan_width(a), gradient,
                       c->rows, c->N);
    }
}

static float *boundary_of(const backward_job *job, int64_t segment_number, bool at_end, int head) {
    return job->boundaries + ((2 * segment_number + at_end) * job->args->heads + head) * state_floats(job->args);
}

/* Carries one head's R from a sequence's first segment to all the others, or its Z from the last. */
static void boundary_task(const void *context, int64_t task, float *workspace) {
    const backward_job *job = context;
    const mg_scan_args *a = job->args;
    const bool backwards = task / a->heads % 2;
    const int head = (int)(task % a->heads), direction = backwards ? -1 : 1;
    const segment *p = job->segments + task / a->heads / 2;
    const int64_t last = chunks_in(p->sequence) - 1, start = backwards ? last : 0, finish = last - start;
    if (start < p->first || start >= p->end)
        return;
    chunk c = init_chunk(a, workspace);
    for (int64_t number = start; finish < p->first || finish >= p->end; p += direction) {
        for (; number >= p->first && number < p->end; number += direction) {
            move_to_chunk(&c, p->sequence, number);
            load_b_or_c(&c, head, backwards);
            if (backwards) {
                load_decays(&c, head);
                load_output_gradient(&c, head);
                carry_back(&c, c.states, number == start);
            } else {
                load_head(&c, head);
                advance_state(&c, c.states, number == start);
            }
        }
        from_fp32(MG_F32, boundary_of(job, p + direction - job->segments, backwards, head), c.states, state_floats(a));
    }
}

/* Fills R with the task's heads' states at the start of each chunk of the segment, given those of its first chunk. */
static void rebuild_states(chunk *c, const segment *p, int first_head, int task_heads, float *R) {
    const int64_t size = c->P * c->N;
    for (int64_t number = p->first; number + 1 < p->end; number++) {
        move_to_chunk(c, p->sequence, number);
        load_b_or_c(c, first_head, 0);
        for (int head = first_head; head < first_head + task_heads; head++, R += size) {
            if (number)
                from_fp32(MG_F32, R + task_heads * size, R, size);
            load_head(c, head);
            advance_state(c, R + task_heads * size, !number);
        }
    }
}

static void segment_task(const void *context, int64_t task, float *workspace) {
    const backward_job *job = context;
    const mg_scan_args *a = job->args;
    const segment *p = job->segments + task * job->task_heads / a->heads;
    const int first_head = (int)(task * job->task_heads % a->heads);
    const int64_t last = chunks_in(p->sequence) - 1, size = state_floats(a), block_size = job->task_heads * size;
    chunk c = init_chunk(a, workspace);
    float *Z = c.states, *R = Z + block_size;
    if (p->first)
        from_fp32(MG_F32, R, boundary_of(job, p - job->segments, false, first_head), block_size);
    if (p->end <= last)
        from_fp32(MG_F32, Z, boundary_of(job, p - job->segments, true, first_head), block_size);
    rebuild_states(&c, p, first_head, job->task_heads, R);
    for (int64_t number = p->end - 1; number >= p->first; number--) {
        move_to_chunk(&c, p->sequence, number);
        load_group(&c, first_head);
        memset(c.dB, 0, (size_t)(c.rows * c.N) * sizeof(float));
        memset(c.dC, 0, (size_t)(c.rows * c.N) * sizeof(float));
        memset(c.dCB, 0, (size_t)c.rows * Q * sizeof(float));
        float *partials = job->head_partials + (p->chunks_before + number) * HEAD_GRADIENTS * a->heads;
        for (int h = 0; h < job->task_heads; h++) {
            decay_gradient d = {0};
            load_head(&c, first_head + h);
            load_output_gradient(&c, first_head + h);
            if (number < last)
                from_later_chunks(&c, Z + h * size, &d);
            if (number)
                to_earlier_chunks(&c, R + (number - p->first) * block_size + h * size, Z + h * size, number == last,
                                  &d);
            within_chunk(&c, number == last, &d);
            write_head_gradients(&c, first_head + h, &d, partials);
        }
        write_group_gradients(job, &c, first_head);
    }
}

/* Adds up the tasks' partial sums of one group's dB and dC, for Q tokens. */
static void reduce_partials_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const backward_job *job = context;
    const mg_scan_args *a = job->args;
    const int head = (int)(task % a->groups) * (a->heads / a->groups);
    const int64_t N = a->state_size, first = task / a->groups * Q, rows = mg_min(Q, a->tokens - first);
    const int64_t stride = a->tokens * 2 * N;
    float *sum = job->bc_partials + head / job->task_heads * stride + first * 2 * N;
    add_rows(sum, sum + stride, a->heads / a->groups / job->task_heads - 1, stride, rows * 2 * N);
    for (int64_t i = 0; i < 2 * rows; i++)
        from_fp32(a->dtype, xbc_at(a, first + i / 2, mg_scan_column(a, head, (int)(i % 2))), sum + i * N, N);
}

/* A sequence gets a segment for each thread that its fraction of all chunks can keep busy. The longest sequences come
 * first, so the split ones do too. */
static void split_into_segments(backward_job *job, int64_t chunks) {
    const mg_scan_args *a = job->args;
    for (int64_t i = 0, before = 0; i < a->sequences.count; before += chunks_in(a->sequences.list[i++])) {
        const int64_t sequence_chunks = chunks_in(a->sequences.list[i]);
        const int64_t parts = mg_max(
            1, mg_min(sequence_chunks, sequence_chunks * thread_count() / (chunks * (a->heads / job->task_heads))));
        for (int64_t k = 0; k < parts; k++)
            job->segments[job->count++] =
                (segment){a->sequences.list[i], sequence_chunks * k / parts, sequence_chunks * (k + 1) / parts, before};
        job->split = parts > 1 ? job->count : job->split;
        job->max_chunks = mg_max(job->max_chunks, mg_ceil_div(sequence_chunks, parts));
    }
}

static float *floats(int64_t count) { return core->workspace(core, (size_t)count * sizeof(float)); }

int cpu_scan_backward(const mg_scan_args *a) {
    int64_t chunks = 0;
    for (int i = 0; i < a->sequences.count; i++)
        chunks += chunks_in(a->sequences.list[i]);
    const size_t max_segments = (size_t)a->sequences.count + (size_t)thread_count();
    backward_job job = {a, heads_per_task(a, MAX_TASK_HEADS), core->workspace(core, max_segments * sizeof(segment))};
    const int64_t head_blocks = a->heads / job.task_heads, partial_floats = (int64_t)HEAD_GRADIENTS * a->heads,
                  size = state_floats(a);
    if (!job.segments || !(job.head_partials = floats(chunks * partial_floats)) ||
        (head_blocks > a->groups && !(job.bc_partials = floats(head_blocks * a->tokens * 2 * a->state_size))))
        return -1;
    split_into_segments(&job, chunks);
    if (job.split && (!(job.boundaries = floats(job.split * 2 * a->heads * size)) ||
                      parallel_for(job.split * 2 * a->heads, tile_floats(a) + size, boundary_task, &job) < 0))
        return -1;
    if (parallel_for(job.count * head_blocks, tile_floats(a) + (1 + job.max_chunks) * job.task_heads * size,
                     segment_task, &job) < 0)
        return -1;
    float *gradients[HEAD_GRADIENTS] = {a->d_dt_bias, a->d_a_log, a->d_skip};
    for (int64_t which = 0; which < HEAD_GRADIENTS; which++)
        add_rows(gradients[which], job.head_partials + which * a->heads, chunks, partial_floats, a->heads);
    return job.bc_partials ? parallel_for(mg_ceil_div(a->tokens, Q) * a->groups, 0, reduce_partials_task, &job) : 0;
}
