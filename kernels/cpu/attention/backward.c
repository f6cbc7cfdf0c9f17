/* Attention's backward pass. A task is one head of one sequence, so no two tasks add to the same gradient. For each
 * block of keys, each tile of queries recomputes its probabilities, and adds to dq, dk and dv. */
#include "attention.h"

enum { QUERIES = 96, SCORES = QUERIES * SCORE_STEP };

typedef struct {
    const mg_attention_args *args;
    const int32_t *bounds; /* of the sequences */
    int64_t sequences;
    float *partials; /* with GQA, each query head's dk [keys, qk_size], then its dv [keys, v_size] */
} backward_job;

typedef struct {
    const mg_attention_args *args;
    int head;
    int64_t start;
    float *dq, *delta;      /* over the sequence */
    float *dk, *dv;         /* over the block of keys */
    float *p, *ds, *panels; /* over the tile of queries */
    float *strip;           /* for converting rows */
    block keys, values, key_rows;
    uint32_t columns[KEYS]; /* see hash_columns */
} task_state;

/* For up to SOFTMAX_ROWS queries, replaces the scores in p by the probabilities, and dp in ds by the gradient of the
 * scores. Masked columns become 0. */
static void softmax_backward(const task_state *w, int64_t query, int64_t rows, span wide, float *p, float *ds) {
    const mg_attention_args *a = w->args;
    const visibility v = visibility_of(a, &w->keys, query, rows);
    float lse[SOFTMAX_ROWS], delta[SOFTMAX_ROWS];
    EACH_VECTOR(SOFTMAX_ROWS) {
        lse[i] = a->lse[(int64_t)w->head * a->queries + query + mg_min(i, rows - 1)];
        delta[i] = w->delta[query - w->start + mg_min(i, rows - 1)];
    }
    for (int64_t j = wide.lo; j < wide.hi; j += LANES) {
        vec x[SOFTMAX_ROWS], d_score[SOFTMAX_ROWS];
        EACH_VECTOR(SOFTMAX_ROWS) x[i] = load(p + v.offset[i] + j) - lse[i];
        exp_vectors(x, SOFTMAX_ROWS);
        EACH_VECTOR(SOFTMAX_ROWS) d_score[i] = x[i] * (load(ds + v.offset[i] + j) - delta[i]);
        if (is_masked(&v, j)) {
            EACH_VECTOR(SOFTMAX_ROWS) {
                const lane_mask visible = visible_lanes(v.own[i], j);
                x[i] = choose(visible, x[i], (vec){0});
                d_score[i] = choose(visible, d_score[i], (vec){0});
            }
        }
        EACH_VECTOR(SOFTMAX_ROWS) {
            store(p + v.offset[i] + j, x[i]);
            store(ds + v.offset[i] + j, d_score[i]);
        }
    }
}

/* accumulate_queries reads up to a strip beyond a query's keys. This clears the part of that outside `wide`. */
MG_INLINE void clear_margins(float *row, span wide) {
    if (wide.lo)
        memset(row + wide.lo - STRIP, 0, STRIP * sizeof(float));
    memset(row + wide.hi, 0, STRIP * sizeof(float));
}

/* Adds a strip's ds k to dq. A query's dq starts with the first block of keys that it sees, and is stored after the
 * last. */
static void accumulate_keys(task_state *w, int64_t query, int64_t rows, span all, const float *ds) {
    const mg_attention_args *a = w->args;
    const int64_t d = a->qk_size;
    const int32_t *lo = a->ranges.lo + query, *hi = a->ranges.hi + query;
    float *dq = w->dq + (query - w->start) * d;
    int64_t started = 0, ended = 0;
    for (int64_t i = 0; i < rows; i++) {
        started += lo[i] < w->keys.first;
        ended += hi[i] <= w->keys.first + w->keys.count;
    }
    if (started)
        fill(dq, started * d, rows * d, 0);
    const operand result = head_rows(a, a->dq, query, w->head, ended, d);
    accumulate_rows(&w->key_rows, all, (words){ds, SCORE_STEP, 1}, rows, a->scale, started, dq, region_of(&result));
    store_tile(a->dtype, (void *)result.data, result.stride, dq, ended, d);
}

static void cap_scores_with_slopes(float *row, span s, float softcap, float *slopes) {
#pragma omp simd
    for (int64_t j = s.lo; j < s.hi; j++) {
        const mg_activated capped = mg_softcap(row[j], softcap);
        row[j] = capped.value;
        slopes[j] = capped.slope;
    }
}

static void backward_strip(task_state *w, int64_t query, int64_t rows, int64_t next_rows, float *p, float *ds) {
    const mg_attention_args *a = w->args;
    const int32_t *lo = a->ranges.lo + query, *hi = a->ranges.hi + query;
    const span all = span_of(&w->keys, lo, hi, rows), wide = padded(all);
    const mg_head_view views[] = {a->q, output_view(a, a->d_out)};
    for (int i = 0; i < 2; i++) {
        block *tokens = i ? &w->values : &w->keys;
        const operand both = head_rows(a, views[i], query, w->head, rows + next_rows, tokens->head_size);
        const operand x = part_of(&both, 0, rows, 0, both.k), next = part_of(&both, rows, STRIP, 0, both.k);
        compute_scores(tokens, all, read_lines(&x, x.k, w->strip), rows, i ? 1 : a->scale, i ? ds : p,
                       region_of(&next));
    }
    float factors[STRIP][KEYS], slopes[STRIP][KEYS];
    for (int64_t i = 0; a->softcap != 0 && i < rows; i++)
        cap_scores_with_slopes(p + i * SCORE_STEP, span_of(&w->keys, lo + i, hi + i, 1), a->softcap, slopes[i]);
    for (int64_t i = 0; a->dropout.threshold && i < rows; i++) {
        const span visible = span_of(&w->keys, lo + i, hi + i, 1);
        dropout_factors(a, w->columns, visible, query + i, w->head, factors[i]);
        multiply_rows(ds + i * SCORE_STEP, factors[i], visible);
    }
    for (int64_t i = 0; i < rows; i += SOFTMAX_ROWS) {
        prefetch_block(i ? &w->values : &w->keys, all.hi);
        softmax_backward(w, query + i, rows - i, wide, p + i * SCORE_STEP, ds + i * SCORE_STEP);
    }
    for (int64_t i = 0; i < rows; i++) {
        if (a->dropout.threshold)
            multiply_rows(p + i * SCORE_STEP, factors[i], span_of(&w->keys, lo + i, hi + i, 1));
        if (a->softcap != 0)
            multiply_rows(ds + i * SCORE_STEP, slopes[i], span_of(&w->keys, lo + i, hi + i, 1));
        clear_margins(p + i * SCORE_STEP, wide);
        clear_margins(ds + i * SCORE_STEP, wide);
    }
    accumulate_keys(w, query, rows, all, ds);
}

/* gradient[key] += scale * the sum over the tile's queries of weights[query, key] * x[query]. */
static void accumulate_queries(const task_state *w, mg_head_view x, int64_t d, int64_t query, int64_t rows,
                               const float *weights, float scale, float *gradient) {
    const mg_key_ranges ranges = w->args->ranges;
    const span tile = span_of(&w->keys, ranges.lo + query, ranges.hi + query, rows);
    block queries = block_of(w->args, x, w->head, d, query, rows, w->panels);
    for (int64_t key = tile.lo; key < tile.hi; key += STRIP) {
        const int64_t keys = mg_min(STRIP, tile.hi - key), token = w->keys.first + key;
        const span attending = span_of(&queries, ranges.query_lo + token, ranges.query_hi + token, keys);
        accumulate_rows(&queries, attending, (words){weights + key, 1, SCORE_STEP}, keys, scale, true,
                        gradient + key * d, (region){0});
    }
}

/* Takes a tile of the queries from `query` to before `end`. */
static void backward_tile(task_state *w, int64_t query, int64_t end) {
    const mg_attention_args *a = w->args;
    const int64_t rows = mg_min(QUERIES, end - query);
    for (int64_t i = 0; i < rows; i += STRIP) {
        const int64_t count = mg_min(STRIP, rows - i);
        backward_strip(w, query + i, count, end - query - i - count, w->p + i * SCORE_STEP, w->ds + i * SCORE_STEP);
    }
    accumulate_queries(w, output_view(a, a->d_out), a->v_size, query, rows, w->p, 1, w->dv);
    accumulate_queries(w, a->q, a->qk_size, query, rows, w->ds, a->scale, w->dk);
}

/* delta = each query's out . d_out, which is the sum of p * dp over its keys. */
static void compute_deltas(const task_state *w, int64_t length) {
    enum { ROWS = 4, AHEAD = 2 * ROWS };
    const mg_attention_args *a = w->args;
    const int64_t d = a->v_size, width = mg_round_up(d, LANES);
    const operand both[] = {head_rows(a, output_view(a, a->out), w->start, w->head, length, d),
                            head_rows(a, output_view(a, a->d_out), w->start, w->head, length, d)};
    for (int64_t row = 0; row < length; row += ROWS) {
        words x[2];
        for (int side = 0; side < 2; side++) {
            const operand part = part_of(both + side, row, ROWS, 0, d),
                          next = part_of(both + side, mg_min(row + AHEAD, length), ROWS, 0, d);
            prefetch(region_of(&next));
            x[side] = read_lines(&part, width, w->strip + side * ROWS * width);
        }
        vec sums[ROWS] = {0};
        for (int64_t c = 0; c < width; c += LANES) {
            EACH_VECTOR(ROWS) {
                const int64_t line = mg_min(i, length - row - 1);
                sums[i] += load(x[0].data + line * x[0].line + c) * load(x[1].data + line * x[1].line + c);
            }
        }
        sum_lanes(sums, w->delta + row);
    }
}

/* Every array has room for the larger of the two head sizes, d. */
static int64_t workspace_floats(int64_t length, int64_t d) {
    return 2 * (int64_t)SCORES + 7 * block_floats(KEYS, d) + length * d + mg_round_up(length, LINE_FLOATS);
}

static void backward_task(const void *context, int64_t task, float *workspace) {
    const backward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task / job->sequences); /* in the forward pass's order */
    const int64_t d = a->qk_size, d_v = a->v_size;
    const int64_t start = job->bounds[task % job->sequences], end = job->bounds[task % job->sequences + 1];
    const int64_t size = block_floats(KEYS, mg_max(d, d_v)), sequence_floats = (end - start) * mg_max(d, d_v);
    float *blocks = workspace + 2 * (int64_t)SCORES, *dq = blocks + 7 * size;
    task_state w = {a,
                    head,
                    start,
                    dq,
                    dq + sequence_floats,
                    .dk = blocks + 3 * size,
                    .dv = blocks + 4 * size,
                    .p = workspace,
                    .ds = workspace + SCORES,
                    .panels = blocks + 5 * size,
                    .strip = blocks + 6 * size};
    compute_deltas(&w, end - start);
    const int64_t end_key = a->ranges.hi[end - 1];
    for (int64_t first = a->ranges.lo[start]; first < end_key; first += KEYS) {
        const int64_t count = mg_min(KEYS, end_key - first), end_query = a->ranges.query_hi[first + count - 1];
        if (job->partials) {
            float *own = job->partials + (d + d_v) * a->keys * head;
            w.dk = own + first * d;
            w.dv = own + a->keys * d + first * d_v;
        }
        w.keys = block_of(a, a->k, group_first_head(a, head), d, first, count, blocks);
        w.values = block_of(a, a->v, group_first_head(a, head), d_v, first, count, blocks + size);
        w.key_rows = block_of(a, a->k, group_first_head(a, head), d, first, count, blocks + 2 * size);
        hash_columns(a, &w.keys, w.columns);
        fill(w.dk, 0, count * d, 0);
        fill(w.dv, 0, count * d_v, 0);
        for (int64_t query = a->ranges.query_lo[first]; query < end_query; query += QUERIES)
            backward_tile(&w, query, end_query);
        if (!job->partials) {
            store_head(a, a->dk, first, head, w.dk, count, d);
            store_head(a, a->dv, first, head, w.dv, count, d_v);
        }
    }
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
    backward_job job = {
        a, bounds, 0, grouped ? core->workspace(core, (size_t)(partial_floats * head_count(a)) * sizeof(float)) : NULL};
    if (!bounds || (grouped && !job.partials))
        return -1;
    int64_t longest = 0;
    bounds[0] = 0;
    for (int32_t t = 1; t <= a->queries; t++) {
        if (t == a->queries || starts_sequence(a, t)) {
            longest = mg_max(longest, t - bounds[job.sequences]);
            bounds[++job.sequences] = t;
        }
    }
    if (parallel_for(job.sequences * head_count(a), workspace_floats(longest, d), backward_task, &job) < 0)
        return -1;
    if (grouped && parallel_for(2 * mg_ceil_div(a->keys, KEYS) * a->groups, 0, reduce_heads_task, &job) < 0)
        return -1;
    for (int axis = 0; axis < a->rotary_axes; axis++)
        if (cpu_rotary(&a->rotary[axis]) < 0)
            return -1;
    return 0;
}
