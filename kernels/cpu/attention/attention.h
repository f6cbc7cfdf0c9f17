/* Attention in blocks of KEYS keys, packed once, which strips of a few queries then pass: a strip's scores never leave
 * the first-level cache, and it multiplies little more than the keys that it sees. */
#pragma once
#include <float.h>

#include "kernels/cpu/gemm/gemm.h"

enum { KEYS = 256, SCORE_STEP = KEYS + LINE_FLOATS }; /* rows of scores, spaced to fall in different cache sets */

/* ---- Heads ---- */

MG_INLINE int head_count(const mg_attention_args *a) { return a->groups * a->heads_per_group; }
/* The first query head of a head's group: where its key and value are addressed. */
MG_INLINE int leader(const mg_attention_args *a, int head) { return head - head % a->heads_per_group; }

/* The view of the output, or of its gradient: [queries, heads, v_size]. */
MG_INLINE mg_head_view output_view(const mg_attention_args *a, const void *out) {
    const int64_t group = (int64_t)a->heads_per_group * a->v_size;
    return (mg_head_view){(void *)out, a->groups * group, group, a->v_size};
}

MG_INLINE void *head_at(const mg_attention_args *a, mg_head_view x, int64_t token, int head) {
    return at(a->dtype, x.data,
              token * x.token + head / a->heads_per_group * x.group + head % a->heads_per_group * x.head);
}

/* Copy `rows` tokens of one head, each of `size` channels, to and from dense fp32. */
MG_INLINE void load_head(const mg_attention_args *a, float *to, mg_head_view x, int64_t token, int head, int64_t rows,
                         int64_t size) {
    load_tile(a->dtype, to, head_at(a, x, token, head), x.token, rows, size);
}

MG_INLINE void store_head(const mg_attention_args *a, mg_head_view x, int64_t token, int head, const float *from,
                          int64_t rows, int64_t size) {
    store_tile(a->dtype, head_at(a, x, token, head), x.token, from, rows, size);
}

/* Whether no run crosses from the query before this one. */
MG_INLINE bool starts_sequence(const mg_attention_args *a, int64_t query) {
    return query == 0 || a->ranges.lo[query] >= a->ranges.hi[query - 1];
}

/* ---- block.c ---- */

/* Tokens [first, first + count) of one head, packed for the products that sum over channels, or over tokens. */
typedef struct {
    int64_t first, count, head_size;
    float *panels;
} block;
MG_INLINE int64_t block_floats(int64_t tokens, int64_t head_size) {
    return mg_max(packed_floats(tokens, head_size), packed_floats(head_size, tokens));
}
block pack_for_scores(const mg_attention_args *a, mg_head_view x, int head, int64_t size, int64_t first, int64_t count,
                      float *panels);
block pack_for_mixing(const mg_attention_args *a, mg_head_view x, int head, int64_t size, int64_t first, int64_t count,
                      float *panels);

/* Tokens [lo, hi) of a block, counted from its first. */
typedef struct {
    int64_t lo, hi;
} span;
/* What the block holds of the runs of `rows` tokens. */
MG_INLINE span span_of(const block *b, const int32_t *lo, const int32_t *hi, int64_t rows) {
    const int64_t first = mg_min(mg_max(lo[0] - b->first, 0), b->count);
    return (span){first, mg_max(mg_min(hi[rows - 1] - b->first, b->count), first)};
}
/* The columns that `find_scores` writes for a span. */
MG_INLINE span padded(span s) { return (span){s.lo / PANEL * PANEL, mg_round_up(s.hi, LANES)}; }

/* scores[i, j] = scale * x[i] . token j, for a strip of dense rows x. */
void find_scores(const block *b, span s, const float *x, int64_t rows, float scale, float *scores);
/* out[i] += scale * the sum over the span of weights[i, j] * token j. */
void mix(const block *b, span s, words weights, int64_t rows, float scale, float *out);
/* With dropout, the mg_column_key of each of a block's keys. */
void hash_columns(const mg_attention_args *a, const block *keys, uint32_t *columns);
/* factors[j] = 0 or the dropout's scale, over a span of those keys. */
void draw_factors(const mg_attention_args *a, const uint32_t *columns, span s, int64_t query, int head, float *factors);

/* ---- Rows of scores ---- */

MG_INLINE void fill(float *row, int64_t first, int64_t end, float value) {
    for (int64_t j = first; j < end; j++)
        row[j] = value;
}

MG_INLINE void scale_row(float *row, float factor, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        row[i] *= factor;
}

MG_INLINE void multiply_rows(float *row, const float *factors, span s) {
#pragma omp simd
    for (int64_t j = s.lo; j < s.hi; j++)
        row[j] *= factors[j];
}

/* A softmax that takes its scores a block at a time. */
typedef struct {
    float top, total;
} softmax;
#define EMPTY_SOFTMAX ((softmax){-FLT_MAX, 0})

/* Turns n scores into exp(score - top). If the top rises, what `out` has gathered shrinks to match. */
MG_INLINE void take_scores(softmax *s, float *scores, int64_t n, float *out, int64_t head_size) {
    const float highest = max_of(scores, n);
    if (highest > s->top) {
        if (s->total != 0) {
            const float shrink = mg_exp(s->top - highest);
            scale_row(out, shrink, head_size);
            s->total *= shrink;
        }
        s->top = highest;
    }
    const float top = s->top;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < n; j++) {
        scores[j] = mg_exp(scores[j] - top);
        sum += scores[j];
    }
    s->total += sum;
}

MG_INLINE void finish_query(const mg_attention_args *a, softmax s, float *out, int64_t query, int head) {
    scale_row(out, 1 / s.total, a->v_size);
    store_head(a, output_view(a, a->out), query, head, out, 1, a->v_size);
    a->lse[(int64_t)head * a->queries + query] = s.top + logf(s.total);
}
