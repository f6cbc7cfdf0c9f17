/* Attention with rotary positions: one op, so that its backward kernel can rotate the gradients as it writes them. */
#pragma once
#include "fused.h"

/* ---- Attention: a row of qkv is [groups, heads_per_group + 2, head_size], each group's queries, key and value ---- */

typedef struct {
    int groups, heads_per_group, head_size;
    int first_head; /* the global number of this rank's first query head */
} mg_head_layout;

static inline int64_t mg_qkv_width(mg_head_layout heads) {
    return (int64_t)heads.groups * (heads.heads_per_group + 2) * heads.head_size;
}
/* The heads of each group from number `first` on: 0 for the queries, heads_per_group for the key, and so on. */
static inline mg_head_view mg_qkv_view(const mg_tensor *qkv, mg_head_layout heads, int first) {
    const int64_t size = heads.head_size;
    return (mg_head_view){mg_data_at(qkv, first * size), mg_cols(qkv), (heads.heads_per_group + 2) * size, size};
}

/* rotary.c. Each of the batch's first `axes` rows of positions turns its own 2 * pairs channels. */
typedef struct {
    mg_tensor *frequencies; /* on the host: `pairs` doubles, kept as int64 */
    mg_tensor *table;       /* as in mg_rotary_args; grows with the positions seen */
    int axes;
    bool interleaved;
} mg_rotary;
/* Rotates the queries and keys, in place if nothing else holds qkv. The result is outside the graph. */
mg_tensor *mg_apply_rotary(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch);

/* attention.c. Both ops give [tokens, heads * head_size]. */
int mg_check_heads(mg_head_layout heads);
mg_tensor *mg_attention(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_dropout_state dropout);
/* Outside the graph, query t of qkv attends to the slots [runs[0, t], runs[1, t]) of a cache of keys and values
 * [slots, groups, 2, head_size], whose unused slots must be finite too. `runs` is int32, on the host, and
 * `device_ranges` its copy. mg_check_cache must have passed them. */
mg_tensor *mg_attend_cache(mg_tensor *qkv, mg_head_layout heads, mg_tensor *cache, mg_tensor *runs,
                           mg_tensor *device_ranges);
int mg_check_cache(const mg_tensor *qkv, mg_head_layout heads, const mg_tensor *cache, const mg_tensor *runs);

/* head_norm.c: norms[0] over each query head, norms[1] over each key head. */
mg_tensor *mg_head_norm(mg_tensor *qkv, mg_head_layout heads, const mg_norm norms[2]);

/* Attention that also puts the batch's keys and values in a cache [slots, groups, 2, head_size], where the batch's
 * cache_ranges say. A batch that resumes attends to the cache; any other, to itself, as in training. */
mg_tensor *mg_attention_with_kv_cache(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_tensor *cache);

/* mg_attention of mg_apply_rotary. `rotary` may be NULL. */
mg_tensor *mg_rotary_attention(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch,
                               mg_dropout_state dropout);

/* The kernel call that rotates the queries and keys of qkv by one row of `positions`. */
mg_rotary_args mg_rotary_args_of(const mg_tensor *qkv, mg_head_layout heads, const mg_tensor *table,
                                 const mg_tensor *positions, int axis, bool interleaved);
