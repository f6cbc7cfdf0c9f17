/* Attention in tiles of QUERIES x KEYS scores, which stay in the cache; only the keys that a tile's queries see are
 * multiplied. Forward, a task is a tile of queries of one head, with a running softmax. Backward, a task is a whole
 * sequence of one head, so that no two tasks add to the same gradient. */
#include "cpu.h"

enum { QUERIES = 64, KEYS = 256, LANES = 16, SCORES = QUERIES * KEYS };

static void *head_at(const mg_attention_args *a, mg_heads x, int64_t token, int head) {
    return at(a->dtype, x.data,
              token * x.token + head / a->heads_per_group * x.group + head % a->heads_per_group * x.head);
}

static void load_head(const mg_attention_args *a, float *to, mg_heads x, int64_t token, int head, int64_t rows) {
    load_tile(a->dtype, to, head_at(a, x, token, head), x.token, rows, a->head_size);
}

static void store_head(const mg_attention_args *a, mg_heads x, int64_t token, int head, const float *from,
                       int64_t rows) {
    store_tile(a->dtype, head_at(a, x, token, head), x.token, from, rows, a->head_size);
}

static int head_count(const mg_attention_args *a) { return a->groups * a->heads_per_group; }
/* The first query head of a head's group: where its key and value are addressed. */
static int leader(const mg_attention_args *a, int head) { return head - head % a->heads_per_group; }

static mg_heads as_heads(const mg_attention_args *a, const void *out) {
    const int64_t group = (int64_t)a->heads_per_group * a->head_size;
    return (mg_heads){(void *)out, a->groups * group, group, a->head_size};
}

/* One query's view of the keys [first, first + count): it sees [lo, hi) of them, and loops run to `padded`. */
typedef struct {
    int lo, hi, padded;
} row_span;

static row_span span_of(const mg_attention_args *a, int64_t query, int64_t first, int64_t count) {
    const int64_t lo = mg_min(mg_max(a->runs.lo[query] - first, 0), count),
                  hi = mg_max(mg_min(a->runs.hi[query] - first, count), lo);
    return (row_span){(int)lo, (int)hi, (int)mg_round_up(count, LANES)};
}

/* factors[j] = 0 or the dropout's scale, for the keys from `first` on. */
static void draw_factors(const mg_attention_args *a, float *factors, int64_t query, int head, int64_t first,
                         int64_t count) {
    const mg_dropout dropout = a->dropout;
    const uint64_t key = mg_row_key(dropout, query, a->first_head + head);
#pragma omp simd
    for (int64_t j = 0; j < count; j++)
        factors[j] = mg_keeps(dropout, key, (uint32_t)dropout.place[first + j]) ? dropout.scale : 0;
}

/* Turns a row of scores into exp(score - shift), with zeros for hidden keys, and returns their sum. */
MG_INLINE float exponentiate(float *row, row_span span, float shift) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int j = 0; j < span.padded; j++) {
        const float p = mg_exp(row[j] - shift);
        row[j] = j >= span.lo && j < span.hi ? p : 0;
        sum += row[j];
    }
    return sum;
}

MG_INLINE void scale_row(float *row, float factor, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        row[i] *= factor;
}

MG_INLINE void multiply_rows(float *row, const float *factors, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        row[i] *= factors[i];
}

/* ---- Forward ---- */

static void forward_task(const void *context, int64_t task, float *scores) {
    const mg_attention_args *a = context;
    const int head = (int)(task % head_count(a));
    const int64_t d = a->head_size, query = (mg_ceil_div(a->queries, QUERIES) - 1 - task / head_count(a)) * QUERIES;
    const int64_t rows = mg_min(QUERIES, a->queries - query), end = a->runs.hi[query + rows - 1];
    float *q = scores + SCORES, *out = q + QUERIES * d, *k = out + QUERIES * d, *v = k + KEYS * d;
    float top[QUERIES], total[QUERIES] = {0}, factors[KEYS];
    load_head(a, q, a->q, query, head, rows);
    memset(out, 0, (size_t)(rows * d) * sizeof(float));
    for (int64_t first = a->runs.lo[query]; first < end; first += KEYS) {
        const int64_t count = mg_min(KEYS, end - first);
        load_head(a, k, a->k, first, leader(a, head), count);
        load_head(a, v, a->v, first, leader(a, head), count);
        multiply(false, true, rows, count, d, a->scale, q, d, k, d, 0, scores, KEYS);
        for (int64_t i = 0; i < rows; i++) {
            float *row = scores + i * KEYS;
            const row_span span = span_of(a, query + i, first, count);
            const bool is_first = first <= a->runs.lo[query + i];
            const float highest = largest(row + span.lo, span.hi - span.lo);
            if (is_first) {
                top[i] = highest;
            } else if (highest > top[i]) {
                const float shrink = mg_exp(top[i] - highest);
                scale_row(out + i * d, shrink, d);
                total[i] *= shrink;
                top[i] = highest;
            }
            total[i] += exponentiate(row, span, top[i]);
            if (a->dropout.threshold) {
                draw_factors(a, factors, query + i, head, first, count);
                multiply_rows(row, factors, count);
            }
        }
        multiply(false, false, rows, d, count, 1, scores, KEYS, v, d, 1, out, d);
    }
    for (int64_t i = 0; i < rows; i++) {
        scale_row(out + i * d, 1 / total[i], d);
        a->lse[(int64_t)head * a->queries + query + i] = top[i] + logf(total[i]);
    }
    store_head(a, as_heads(a, a->out), query, head, out, rows);
}

int cpu_attention_forward(const mg_attention_args *a) {
    const int64_t scratch = SCORES + 2 * (int64_t)(QUERIES + KEYS) * a->head_size;
    return parallel_for(mg_ceil_div(a->queries, QUERIES) * head_count(a), scratch, forward_task, a);
}

/* ---- Backward ---- */

typedef struct {
    const mg_attention_args *args;
    const int32_t *bounds; /* of the sequences: no run crosses one */
    float *shares;         /* with grouped heads, each query head's dk and dv: [heads, 2, tokens, head_size] */
} backward_job;

/* A task's memory. q, d_out, dq and delta span the sequence; the rest, a block of keys. */
typedef struct {
    float *p, *dp, *k, *v, *dk, *dv, *q, *d_out, *dq, *delta;
    int64_t start, first_key, end_key;
} workspace;

static void backward_tile(const mg_attention_args *a, const workspace *w, int head, int64_t query, int64_t rows) {
    const int64_t d = a->head_size, first = mg_max(w->first_key, a->runs.lo[query]);
    const int64_t count = mg_min(w->end_key, a->runs.hi[query + rows - 1]) - first;
    const int64_t row = (query - w->start) * d, key = (first - w->first_key) * d;
    multiply(false, true, rows, count, d, a->scale, w->q + row, d, w->k + key, d, 0, w->p, KEYS);
    multiply(false, true, rows, count, d, 1, w->d_out + row, d, w->v + key, d, 0, w->dp, KEYS);
    for (int64_t i = 0; i < rows; i++) {
        float *p = w->p + i * KEYS, *dp = w->dp + i * KEYS, factors[KEYS];
        const row_span span = span_of(a, query + i, first, count);
        const float delta = w->delta[query - w->start + i];
        exponentiate(p, span, a->lse[(int64_t)head * a->queries + query + i]);
        if (a->dropout.threshold) {
            draw_factors(a, factors, query + i, head, first, count);
            multiply_rows(dp, factors, count);
        }
#pragma omp simd
        for (int j = 0; j < span.padded; j++)
            dp[j] = p[j] * (dp[j] - delta);
        if (a->dropout.threshold)
            multiply_rows(p, factors, count);
    }
    multiply(true, false, count, d, rows, 1, w->p, KEYS, w->d_out + row, d, 1, w->dv + key, d);
    multiply(true, false, count, d, rows, a->scale, w->dp, KEYS, w->q + row, d, 1, w->dk + key, d);
    multiply(false, false, rows, d, count, a->scale, w->dp, KEYS, w->k + key, d, 1, w->dq + row, d);
}

/* delta = each query's out . d_out, which is the sum of p * dp over its keys. */
static void load_queries(const mg_attention_args *a, const workspace *w, int head, int64_t length) {
    const int64_t d = a->head_size;
    load_head(a, w->q, a->q, w->start, head, length);
    load_head(a, w->d_out, as_heads(a, a->d_out), w->start, head, length);
    load_head(a, w->dq, as_heads(a, a->out), w->start, head, length);
    for (int64_t i = 0; i < length; i++) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t c = i * d; c < (i + 1) * d; c++)
            dot += w->dq[c] * w->d_out[c];
        w->delta[i] = dot;
    }
    memset(w->dq, 0, (size_t)(length * d) * sizeof(float));
}

static void backward_task(const void *context, int64_t task, float *scratch) {
    const backward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task % head_count(a));
    const int64_t d = a->head_size, block = KEYS * d, start = job->bounds[task / head_count(a)];
    const int64_t end = job->bounds[task / head_count(a) + 1], whole = (end - start) * d;
    float *keys = scratch + 2 * (int64_t)SCORES, *queries = keys + 4 * block;
    workspace w = {scratch,
                   scratch + SCORES,
                   keys,
                   keys + block,
                   keys + 2 * block,
                   keys + 3 * block,
                   queries,
                   queries + whole,
                   queries + 2 * whole,
                   queries + 3 * whole,
                   start};
    load_queries(a, &w, head, end - start);
    for (w.first_key = start; w.first_key < end; w.first_key += KEYS) {
        w.end_key = mg_min(w.first_key + KEYS, end);
        const int64_t count = w.end_key - w.first_key, end_query = a->runs.query_hi[w.end_key - 1];
        if (job->shares) {
            w.dk = job->shares + (2 * (int64_t)head * a->keys + w.first_key) * d;
            w.dv = w.dk + a->keys * d;
        }
        load_head(a, w.k, a->k, w.first_key, leader(a, head), count);
        load_head(a, w.v, a->v, w.first_key, leader(a, head), count);
        memset(w.dk, 0, (size_t)(count * d) * sizeof(float));
        memset(w.dv, 0, (size_t)(count * d) * sizeof(float));
        for (int64_t query = a->runs.query_lo[w.first_key]; query < end_query; query += QUERIES)
            backward_tile(a, &w, head, query, mg_min(QUERIES, end_query - query));
        if (!job->shares) {
            store_head(a, a->dk, w.first_key, head, w.dk, count);
            store_head(a, a->dv, w.first_key, head, w.dv, count);
        }
    }
    store_head(a, a->dq, start, head, w.dq, end - start);
}

/* Adds up one group's shares of dk or of dv, for a block of keys. */
static void gather_task(const void *context, int64_t task, float *scratch) {
    (void)scratch;
    const backward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task / 2 % a->groups) * a->heads_per_group;
    const int64_t d = a->head_size, first = task / 2 / a->groups * KEYS, count = mg_min(KEYS, a->keys - first);
    const int64_t stride = 2 * d * a->keys;
    float *sum = job->shares + head * stride + (task % 2 * a->keys + first) * d;
    add_rows(sum, sum + stride, a->heads_per_group - 1, stride, count * d);
    store_head(a, task % 2 ? a->dv : a->dk, first, head, sum, count);
}

int cpu_attention_backward(const mg_attention_args *a) {
    const int64_t d = a->head_size;
    const bool grouped = a->heads_per_group > 1;
    int32_t *bounds = host->scratch(host, ((size_t)a->queries + 1) * sizeof(int32_t));
    const backward_job job = {
        a, bounds, grouped ? host->scratch(host, (size_t)(2 * d * a->keys * head_count(a)) * sizeof(float)) : NULL};
    if (!bounds || (grouped && !job.shares))
        return -1;
    int64_t sequences = 0, longest = 0;
    bounds[0] = 0;
    for (int32_t t = 1; t <= a->queries; t++) {
        if (t == a->queries || (a->runs.lo[t] == t && a->runs.hi[t - 1] == t)) {
            longest = mg_max(longest, t - bounds[sequences]);
            bounds[++sequences] = t;
        }
    }
    const int64_t scratch = 2 * (int64_t)SCORES + 4 * d * KEYS + longest * (3 * d + 1);
    if (parallel_for(sequences * head_count(a), scratch, backward_task, &job) < 0)
        return -1;
    return grouped ? parallel_for(2 * mg_ceil_div(a->keys, KEYS) * a->groups, 0, gather_task, &job) : 0;
}
