/* Flash attention on the CPU. Keys and values are packed in blocks of KEYS, and multiplied by strips of a few
 * queries. A strip's scores stay in the L1 cache, and it skips most of the keys that its mask hides. */
#pragma once
#include <float.h>

#include "kernels/cpu/gemm/gemm.h"
#include "kernels/softcap.h"

enum { KEYS = 256, SCORE_STEP = KEYS + LINE_FLOATS }; /* rows of scores, spaced to fall in different cache sets */

/* ---- Heads ---- */

MG_INLINE int head_count(const mg_attention_args *a) { return a->groups * a->heads_per_group; }
/* The first query head of `head`'s GQA group. head_at finds the group's key and value under this number. */
MG_INLINE int group_first_head(const mg_attention_args *a, int head) { return head - head % a->heads_per_group; }

/* The view of the output, or of its gradient: [queries, heads, v_size]. */
MG_INLINE mg_head_view output_view(const mg_attention_args *a, const void *out) {
    const int64_t group = (int64_t)a->heads_per_group * a->v_size;
    return (mg_head_view){(void *)out, a->groups * group, group, a->v_size};
}

MG_INLINE void *head_at(const mg_attention_args *a, mg_head_view x, int64_t token, int head) {
    return at(a->dtype, x.data,
              token * x.token + head / a->heads_per_group * x.group + head % a->heads_per_group * x.head);
}

/* `rows` tokens of one head, each of `size` channels, as lines along the channels. */
MG_INLINE operand head_rows(const mg_attention_args *a, mg_head_view x, int64_t token, int head, int64_t rows,
                            int64_t size) {
    return (operand){a->dtype, false, true, head_at(a, x, token, head), x.token, rows, size};
}

/* Stores such tokens from dense fp32. */
MG_INLINE void store_head(const mg_attention_args *a, mg_head_view x, int64_t token, int head, const float *from,
                          int64_t rows, int64_t size) {
    store_tile(a->dtype, head_at(a, x, token, head), x.token, from, rows, size);
}

/* Whether this query shares no key with the query before it. */
MG_INLINE bool starts_sequence(const mg_attention_args *a, int64_t query) {
    return query == 0 || a->ranges.lo[query] >= a->ranges.hi[query - 1];
}

/* ---- block.c ---- */

/* Tokens [first, first + count) of one head, as the right operand of a GEMM: transposed for compute_scores, and not
 * for accumulate_rows. Those pack the tokens as they come to need them. Under a causal mask that is a few for each
 * strip, so prefetching can keep ahead of it. */
typedef struct {
    int64_t first, count, head_size;
    operand tokens;
    float *panels;
    int64_t packed;
} block;
MG_INLINE int64_t block_floats(int64_t tokens, int64_t head_size) {
    return mg_max(packed_floats(tokens, head_size), packed_floats(head_size, tokens));
}
block block_of(const mg_attention_args *a, mg_head_view x, int head, int64_t size, int64_t first, int64_t count,
               float *panels);
/* Prefetches a strip's worth of the tokens that are not packed yet, if the strip that is running needs `needed`. */
void prefetch_block(const block *b, int64_t needed);

/* Tokens [lo, hi) of a block, counted from its first. */
typedef struct {
    int64_t lo, hi;
} span;
/* The block's tokens that lie in the range [lo, hi) of any of `rows` consecutive tokens. */
MG_INLINE span span_of(const block *b, const int32_t *lo, const int32_t *hi, int64_t rows) {
    const int64_t first = mg_min(mg_max(lo[0] - b->first, 0), b->count);
    return (span){first, mg_max(mg_min(hi[rows - 1] - b->first, b->count), first)};
}
/* The columns that `compute_scores` writes for a span. */
MG_INLINE span padded(span s) { return (span){s.lo / PANEL * PANEL, mg_round_up(s.hi, LANES)}; }

/* scores[i, j] = scale * x[i] . token j, for a strip of rows x. */
void compute_scores(block *b, span s, words x, int64_t rows, float scale, float *scores, region ahead);
/* out[i] = scale * the sum over the span of weights[i, j] * token j, plus the old out[i] if `adds`. */
void accumulate_rows(block *b, span s, words weights, int64_t rows, float scale, bool adds, float *out, region ahead);
/* With dropout, the mg_column_key of each of a block's keys. */
void hash_columns(const mg_attention_args *a, const block *keys, uint32_t *columns);
/* factors[j] = 0 if dropout removes key j of the span, and otherwise 1 / (1 - p). */
void dropout_factors(const mg_attention_args *a, const uint32_t *columns, span s, int64_t query, int head,
                     float *factors);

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

MG_INLINE void cap_scores(float *row, span s, float softcap) {
#pragma omp simd
    for (int64_t j = s.lo; j < s.hi; j++)
        row[j] = mg_softcap(row[j], softcap).value;
}

/* The state of an online softmax, which takes its scores a block at a time. */
typedef struct {
    float row_max, row_sum;
} softmax;
#define EMPTY_SOFTMAX ((softmax){-FLT_MAX, 0})

/* Takes in the largest of the next scores. If the maximum rises, the output so far is rescaled to match. */
MG_INLINE void raise_max(softmax *s, float block_max, float *out, int64_t head_size) {
    if (block_max > s->row_max) {
        if (s->row_sum != 0) {
            const float rescale = mg_exp(s->row_max - block_max);
            scale_row(out, rescale, head_size);
            s->row_sum *= rescale;
        }
        s->row_max = block_max;
    }
}

/* Rows of scores go through the softmax this many at a time; see exp_vectors. */
enum { SOFTMAX_ROWS = STRIP / 2 };

/* Which of a block's keys each of up to SOFTMAX_ROWS queries sees. The last query stands in for missing ones. */
typedef struct {
    int64_t offset[SOFTMAX_ROWS]; /* of its row of scores */
    span own[SOFTMAX_ROWS], common;
} visibility;

MG_INLINE visibility visibility_of(const mg_attention_args *a, const block *keys, int64_t query, int64_t rows) {
    visibility v;
    EACH_VECTOR(SOFTMAX_ROWS) {
        const int64_t row = mg_min(i, rows - 1);
        v.offset[i] = row * SCORE_STEP;
        v.own[i] = span_of(keys, a->ranges.lo + query + row, a->ranges.hi + query + row, 1);
    }
    v.common = (span){v.own[SOFTMAX_ROWS - 1].lo, v.own[0].hi};
    return v;
}

/* Whether the vector of keys from `key` on has one that some query does not see. */
MG_INLINE bool is_masked(const visibility *v, int64_t key) { return key < v->common.lo || key + LANES > v->common.hi; }
MG_INLINE lane_mask visible_lanes(span own, int64_t key) {
    return lanes_between((int)(own.lo - key), (int)(own.hi - key));
}

/* Ends a query's softmax: `to` is its row of the output. */
MG_INLINE void store_output(const mg_attention_args *a, softmax s, float *out, void *to, int64_t query, int head) {
    float *result = staging(a->dtype, to, out);
    const float factor = 1 / s.row_sum;
#pragma omp simd
    for (int i = 0; i < a->v_size; i++)
        result[i] = out[i] * factor;
    from_fp32(a->dtype, to, result, a->v_size);
    a->lse[(int64_t)head * a->queries + query] = s.row_max + logf(s.row_sum);
}
