/* The kernels of attention: RoPE, the forward and backward passes, and the write to the KV cache. */
#pragma once
#include "common.h"
#include "random.h"

/* Channel c of head h of group g of token t is data[t * token + g * group + h * head + c]. */
typedef struct {
    void *data;
    int64_t token, group, head;
} mg_head_view;

/* RoPE: rotates 2 * pairs channels of each head in place, from `first_channel` on. Pair i is channels (i, i + pairs),
 * or (2i, 2i + 1) if interleaved. */
typedef struct {
    mg_dtype dtype;
    mg_head_view x;
    int64_t tokens;
    int groups, heads, first_channel, pairs;
    bool interleaved, inverse;
    const int32_t *positions; /* [tokens] */
    const float *table;       /* [positions, 2, pairs]: cosines, then sines */
} mg_rotary_args;

/* The attention mask. Query t sees the keys [lo[t], hi[t]), of which there is at least one. Key j is seen by the
 * queries [query_lo[j], query_hi[j]), which only the backward pass reads. None of the four arrays ever decreases. */
typedef struct {
    const int32_t *lo, *hi, *query_lo, *query_hi;
} mg_key_ranges;

/* out = dropout(softmax(scale * q k^T under the mask)) v. Query head h of group g is head g * heads_per_group + h of
 * `out`. Its probability for key j is kept if
 *   mg_keeps_score(dropout, mg_row_key(dropout, t, first_head + head), mg_column_key(dropout, j)).
 * In the backward pass some query sees each key, and `rotary` needs queries and keys that are the same tokens. */
typedef struct {
    mg_dtype dtype;
    int queries, keys, groups, heads_per_group, qk_size, v_size, first_head;
    float scale;
    mg_key_ranges ranges, host_ranges;
    mg_dropout dropout;
    mg_head_view q, k, v; /* k and v have one head in each GQA group */
    void *out;            /* [queries, heads, v_size] */
    float *lse;           /* [heads, queries]: the natural log of each softmax's denominator */
    const void *d_out;
    mg_head_view dq, dk, dv; /* overwritten */
    /* The backward pass ends with these calls of the rotary kernel, over the heads of dq and dk. They differ only in
     * their positions and their channels, which are consecutive from channel 0. */
    int rotary_axes;
    mg_rotary_args rotary[2];
    float softcap; /* unless it is 0, each scaled score s becomes softcap * tanh(s / softcap) */
} mg_attention_args;

/* GEMMs over the query-key pairs that the mask allows, some with qk_size channels and some with v_size, and `passes`
 * over q, k, v and the output. */
MG_COST mg_attention_cost(const char *name, int qk_gemms, int v_gemms, int passes, const mg_attention_args *a) {
    const int64_t heads = (int64_t)a->groups * a->heads_per_group;
    const int64_t elements = (a->queries * heads + (int64_t)a->keys * a->groups) * (a->qk_size + a->v_size);
    double pairs = 0;
    for (int t = 0; t < a->queries; t++)
        pairs += a->host_ranges.hi[t] - a->host_ranges.lo[t];
    const mg_kernel_cost cost = {name,
                                 2 * pairs * (double)(heads * (qk_gemms * a->qk_size + v_gemms * a->v_size)),
                                 passes * mg_bytes_of(a->dtype, elements),
                                 {a->queries, heads, a->qk_size}};
    return cost;
}
MG_COST mg_attention_forward_cost(const mg_attention_args *a) { return mg_attention_cost("attention", 1, 1, 1, a); }
MG_COST mg_attention_backward_cost(const mg_attention_args *a) {
    return mg_attention_cost("attention backward", 3, 2, 2, a);
}

MG_COST mg_rotary_cost(const mg_rotary_args *a) {
    return mg_memory_bound("rotary", 2, a->dtype, a->tokens, 2 * (int64_t)a->groups * a->heads * a->pairs);
}

/* Writes token t's keys and values to slot end[t] - 1 of the KV cache, whose views have a slot in place of a token. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens;
    int groups, qk_size, v_size;
    mg_head_view k, v, k_cache, v_cache;
    const int32_t *end;
} mg_append_kv_args;

MG_COST mg_append_kv_cost(const mg_append_kv_args *a) {
    return mg_memory_bound("KV cache append", 2, a->dtype, a->tokens, (int64_t)a->groups * (a->qk_size + a->v_size));
}
