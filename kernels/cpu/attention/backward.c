/* Attention's backward pass. A task is one head of one sequence, so no two tasks add to the same gradient. For each
 * block of keys, each tile of queries recomputes its probabilities, and adds to dq, dk and dv. */
#include "attention.h"

enum { QUERIES = 96, SCORES = QUERIES * SCORE_STEP };

typedef struct {
    const mg_attention_args *args;
    const int32_t *bounds; /* of the sequences */
    float *partials;       /* with GQA, each query head's dk [keys, qk_size], then its dv [keys, v_size] */
} backward_job;

typedef struct {
    const mg_attention_args *args;
    int head;
    int64_t start;
    float *q, *d_out, *dq, *delta; /* over the sequence */
    float *dk, *dv;                /* over the block of keys */
    float *p, *ds, *panels;        /* over the tile of queries */
    block keys, values, key_rows;
    uint32_t columns[KEYS]; /* see hash_columns */
} task_state;

/* Replaces the scores in p by the probabilities after dropout, and dp in ds by the gradient of the scores. Masked
 * columns become 0. */
static void softmax_backward_row(const task_state *w, int64_t query, span wide, span tile, float *p, float *ds) {
    const mg_attention_args *a = w->args;
    const span visible = span_of(&w->keys, a->ranges.lo + query, a->ranges.hi + query, 1);
    const float lse = a->lse[(int64_t)w->head * a->queries + query], delta = w->delta[query - w->start];
    float factors[KEYS];
    if (a->dropout.threshold) {
        dropout_factors(a, w->columns, visible, query, w->head, factors);
        multiply_rows(ds, factors, visible);
    }
    const int lo = (int)visible.lo, hi = (int)visible.hi;
#pragma omp simd
    for (int j = (int)wide.lo; j < (int)wide.hi; j++) {
        const float probability = mg_exp(p[j] - lse), d_score = probability * (ds[j] - delta);
        p[j] = j >= lo && j < hi ? probability : 0;
        ds[j] = j >= lo && j < hi ? d_score : 0;
    }
    if (a->dropout.threshold)
        multiply_rows(p, factors, visible);
    for (int i = 0; i < 2; i++) { /* accumulate_queries reads up to a strip beyond the visible keys */
        fill(i ? ds : p, mg_max(tile.lo, visible.lo - STRIP), wide.lo, 0);
        fill(i ? ds : p, wide.hi, mg_min(tile.hi, visible.hi + STRIP), 0);
    }
}

static void backward_strip(const task_state *w, int64_t query, int64_t rows, span tile, float *p, float *ds) {
    const mg_attention_args *a = w->args;
    const span all = span_of(&w->keys, a->ranges.lo + query, a->ranges.hi + query, rows);
    const int64_t row = query - w->start;
    compute_scores(&w->keys, all, w->q + row * a->qk_size, rows, a->scale, p);
    compute_scores(&w->values, all, w->d_out + row * a->v_size, rows, 1, ds);
    for (int64_t i = 0; i < rows; i++)
        softmax_backward_row(w, query + i, padded(all), tile, p + i * SCORE_STEP, ds + i * SCORE_STEP);
    accumulate_rows(&w->key_rows, all, (words){ds, SCORE_STEP, 1}, rows, a->scale, w->dq + row * a->qk_size);
}

/* gradient[key] += scale * the sum over the tile's queries of weights[query, key] * x[query]. */
static void accumulate_queries(const task_state *w, const float *x, int64_t d, int64_t query, int64_t rows, span tile,
                               const float *weights, float scale, float *gradient) {
    const mg_key_ranges ranges = w->args->ranges;
    const block queries = {query, rows, d, w->panels};
    pack_panels(&(operand){MG_F32, false, false, x + (query - w->start) * d, d, d, rows}, w->panels);
    for (int64_t key = tile.lo; key < tile.hi; key += STRIP) {
        const int64_t keys = mg_min(STRIP, tile.hi - key), token = w->keys.first + key;
        const span attending = span_of(&queries, ranges.query_lo + token, ranges.query_hi + token, keys);
        accumulate_rows(&queries, attending, (words){weights + key, 1, SCORE_STEP}, keys, scale, gradient + key * d);
    }
}

static void backward_tile(const task_state *w, int64_t query, int64_t rows) {
    const mg_attention_args *a = w->args;
    const span tile = span_of(&w->keys, a->ranges.lo + query, a->ranges.hi + query, rows);
    for (int64_t i = 0; i < rows; i += STRIP)
        backward_strip(w, query + i, mg_min(STRIP, rows - i), tile, w->p + i * SCORE_STEP, w->ds + i * SCORE_STEP);
    accumulate_queries(w, w->d_out, a->v_size, query, rows, tile, w->p, 1, w->dv);
    accumulate_queries(w, w->q, a->qk_size, query, rows, tile, w->ds, a->scale, w->dk);
}

/* delta = each query's out . d_out, which is the sum of p * dp over its keys. */
static void load_queries(const task_state *w, int64_t length) {
    const mg_attention_args *a = w->args;
    const int64_t d = a->v_size;
    float *out = w->dq; /* borrowed until it is zeroed */
    load_head(a, w->q, a->q, w->start, w->head, length, a->qk_size);
    load_head(a, w->d_out, output_view(a, a->d_out), w->start, w->head, length, d);
    load_head(a, out, output_view(a, a->out), w->start, w->head, length, d);
    for (int64_t i = 0; i < length; i++) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t c = i * d; c < (i + 1) * d; c++)
            dot += out[c] * w->d_out[c];
        w->delta[i] = dot;
    }
    fill(w->dq, 0, length * a->qk_size, 0);
}

/* Every array has room for the larger of the two head sizes, d. */
static int64_t workspace_floats(int64_t length, int64_t d) {
    return 2 * (int64_t)SCORES + 6 * block_floats(KEYS, d) + length * (3 * d + 1);
}

static void backward_task(const void *context, int64_t task, float *workspace) {
    const backward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task % head_count(a));
    const int64_t d = a->qk_size, d_v = a->v_size;
    const int64_t start = job->bounds[task / head_count(a)], end = job->bounds[task / head_count(a) + 1];
    const int64_t size = block_floats(KEYS, mg_max(d, d_v)), sequence_floats = (end - start) * mg_max(d, d_v);
    float *blocks = workspace + 2 * (int64_t)SCORES, *queries = blocks + 6 * size;
    task_state w = {a,
                    head,
                    start,
                    queries,
                    queries + sequence_floats,
                    queries + 2 * sequence_floats,
                    queries + 3 * sequence_floats,
                    .dk = blocks + 3 * size,
                    .dv = blocks + 4 * size,
                    .p = workspace,
                    .ds = workspace + SCORES,
                    .panels = blocks + 5 * size};
    load_queries(&w, end - start);
    for (int64_t first = start; first < end; first += KEYS) {
        const int64_t count = mg_min(KEYS, end - first), end_query = a->ranges.query_hi[first + count - 1];
        if (job->partials) {
            float *own = job->partials + (d + d_v) * a->keys * head;
            w.dk = own + first * d;
            w.dv = own + a->keys * d + first * d_v;
        }
        w.keys = pack_transposed(a, a->k, group_first_head(a, head), d, first, count, blocks);
        w.values = pack_transposed(a, a->v, group_first_head(a, head), d_v, first, count, blocks + size);
        w.key_rows = pack_rows(a, a->k, group_first_head(a, head), d, first, count, blocks + 2 * size);
        hash_columns(a, &w.keys, w.columns);
        fill(w.dk, 0, count * d, 0);
        fill(w.dv, 0, count * d_v, 0);
        for (int64_t query = a->ranges.query_lo[first]; query < end_query; query += QUERIES)
            backward_tile(&w, query, mg_min(QUERIES, end_query - query));
        if (!job->partials) {
            store_head(a, a->dk, first, head, w.dk, count, d);
            store_head(a, a->dv, first, head, w.dv, count, d_v);
        }
    }
    store_head(a, a->dq, start, head, w.dq, end - start, d);
}

/* Sums the partial dk or dv of a group's query heads, for one block of keys. */
static void reduce_heads_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const backward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task / 2 % a->groups) * a->heads_per_group;
    const bool is_dv = task % 2;
    const int64_t first = task / 2 / a->groups * KEYS, count = mg_min(KEYS, a->keys - first);
    const int64_t d = is_dv ? a->v_size : a->qk_size, stride = (int64_t)a->keys * (a->qk_size + a->v_size);
    float *sum = job->partials + head * stride + (is_dv ? (int64_t)a->keys * a->qk_size : 0) + first * d;
    add_rows(sum, sum + stride, a->heads_per_group - 1, stride, count * d);
    store_head(a, is_dv ? a->dv : a->dk, first, head, sum, count, d);
}

int cpu_attention_backward(const mg_attention_args *a) {
    const int64_t d = mg_max(a->qk_size, a->v_size), partial_floats = (int64_t)a->keys * (a->qk_size + a->v_size);
    const bool grouped = a->heads_per_group > 1;
    int32_t *bounds = core->workspace(core, ((size_t)a->queries + 1) * sizeof(int32_t));
    const backward_job job = {
        a, bounds, grouped ? core->workspace(core, (size_t)(partial_floats * head_count(a)) * sizeof(float)) : NULL};
    if (!bounds || (grouped && !job.partials))
        return -1;
    int64_t sequences = 0, longest = 0;
    bounds[0] = 0;
    for (int32_t t = 1; t <= a->queries; t++) {
        if (t == a->queries || starts_sequence(a, t)) {
            longest = mg_max(longest, t - bounds[sequences]);
            bounds[++sequences] = t;
        }
    }
    if (parallel_for(sequences * head_count(a), workspace_floats(longest, d), backward_task, &job) < 0)
        return -1;
    if (grouped && parallel_for(2 * mg_ceil_div(a->keys, KEYS) * a->groups, 0, reduce_heads_task, &job) < 0)
        return -1;
    for (int axis = 0; axis < a->rotary_axes; axis++)
        if (cpu_rotary(&a->rotary[axis]) < 0)
            return -1;
    return 0;
}
