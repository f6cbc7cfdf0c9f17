/* The kernels of attention: RoPE, the forward and backward passes, and the write to the KV cache. */
#pragma once
#include "common.h"
#include "random.h"

/* Channel c of head h of group g of token t is data[t * token + g * group + h * head + c]. */
typedef struct {
    void *data;
    int64_t token, group, head;
} mg_head_view;

/* Turns 2 * pairs channels from `first_channel` of each head, in place. Pair i is channels (i, i + pairs), or
 * (2i, 2i + 1) if interleaved. */
typedef struct {
    mg_dtype dtype;
    mg_head_view x;
    int64_t tokens;
    int groups, heads, first_channel, pairs;
    bool interleaved, inverse;
    const int32_t *positions; /* [tokens] */
    const float *table;       /* [positions, 2, pairs]: cosines, then sines */
} mg_rotary_args;

/* Query t sees keys [lo[t], hi[t]), never none; key j is seen by queries [query_lo[j], query_hi[j]).
 * None of the four ever decreases. Only the backward pass reads the last two. */
typedef struct {
    const int32_t *lo, *hi, *query_lo, *query_hi;
} mg_key_ranges;

/* out = dropout(softmax(scale * q k^T over the run)) v. Query head h of group g is head g * heads_per_group + h of
 * `out`. Its probability for key j is kept if
 *   mg_keeps_score(dropout, mg_row_key(dropout, t, first_head + head), mg_column_key(dropout, j)).
 * With dropout, and in the backward pass, queries and keys are the same tokens. */
typedef struct {
    mg_dtype dtype;
    int queries, keys, groups, heads_per_group, head_size, first_head;
    float scale;
    mg_key_ranges ranges, host_ranges;
    mg_dropout dropout;
    mg_head_view q, k, v;
    void *out;  /* [queries, heads, head_size] */
    float *lse; /* [heads, queries]: the natural log of each softmax's denominator */
    const void *d_out;
    mg_head_view dq, dk, dv; /* overwritten */
    /* The backward pass ends with these calls of the rotary kernel, whose heads are those of dq and then dk. They
     * differ only in their positions and channels, which follow each other from channel 0. */
    int rotary_axes;
    mg_rotary_args rotary[2];
} mg_attention_args;

/* `gemms` GEMMs over the query-key pairs that the ranges allow, and `passes` over q, k, v and the output. */
MG_COST mg_attention_cost(const char *name, int gemms, int passes, const mg_attention_args *a) {
    const int64_t heads = (int64_t)a->groups * a->heads_per_group;
    const int64_t elements = 2 * (a->queries * heads + (int64_t)a->keys * a->groups) * a->head_size;
    double pairs = 0;
    for (int t = 0; t < a->queries; t++)
        pairs += a->host_ranges.hi[t] - a->host_ranges.lo[t];
    const mg_kernel_cost cost = {name,
                                 2 * gemms * pairs * (double)(heads * a->head_size),
                                 passes * mg_bytes_of(a->dtype, elements),
                                 {a->queries, heads, a->head_size}};
    return cost;
}
MG_COST mg_attention_forward_cost(const mg_attention_args *a) { return mg_attention_cost("attention", 2, 1, a); }
MG_COST mg_attention_backward_cost(const mg_attention_args *a) {
    return mg_attention_cost("attention backward", 5, 2, a);
}

MG_COST mg_rotary_cost(const mg_rotary_args *a) {
    return mg_memory_bound("rotary", 2, a->dtype, a->tokens, 2 * (int64_t)a->groups * a->heads * a->pairs);
}

/* Writes token t's keys and values to slot end[t] - 1 of the KV cache. In `from`, a group's value follows its key. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens;
    int groups, head_size;
    mg_head_view from;
    const int32_t *end;
    void *cache; /* [slots, groups, 2, head_size] */
} mg_append_kv_args;

MG_COST mg_append_kv_cost(const mg_append_kv_args *a) {
    return mg_memory_bound("KV cache append", 2, a->dtype, a->tokens, 2 * (int64_t)a->groups * a->head_size);
}
