/* Attention, the KV cache, RoPE and QK norm. */
#pragma once
#include "fused.h"

/* ---- Attention over separate queries, keys and values (attention.c) ---- */

/* Heads inside a tensor whose first axis counts tokens: an mg_head_view that starts `offset` elements into it. */
typedef struct {
    mg_tensor *tensor;
    int64_t offset, token, group, head;
} mg_tensor_heads;

/* Each GQA group has heads_per_group query heads, one key head and one value head. A view with an offset lies in the
 * same tensor as the view before it, as in a fused projection. Such views must cover their tensor without overlap,
 * because the backward kernel writes its gradient through them. */
enum { MG_Q, MG_K, MG_V };
typedef struct {
    mg_tensor_heads qkv[3];
    int groups, heads_per_group, qk_size, v_size;
    int first_head;           /* the global number of this rank's first query head, which selects its dropout mask */
    float scale;              /* of the scores, before the softmax */
    float softcap;            /* as in mg_attention_args */
    mg_key_exchange exchange; /* the batch's; mg_attention sets it */
} mg_attention_inputs;

/* The keys and values of earlier tokens, with a slot in place of each token. Unused slots must be finite too. */
typedef struct {
    mg_tensor_heads k, v;
} mg_kv_cache;

/* Checks q [tokens, heads, qk_size], k [tokens, groups, qk_size] and v [tokens, groups, v_size], and describes them,
 * with a scale of 1 / sqrt(qk_size). */
int mg_separate_qkv(mg_attention_inputs *inputs, mg_tensor *q, mg_tensor *k, mg_tensor *v, const mg_batch *batch);
/* The same for a cache of k [slots, groups, qk_size] and v [slots, groups, v_size]. */
int mg_separate_kv_cache(mg_kv_cache *cache, mg_tensor *k, mg_tensor *v, const mg_attention_inputs *inputs);

/* dropout(softmax(scale * q k^T)) v under the batch's mask, as [tokens, heads * v_size]. */
mg_tensor *mg_attention(const mg_attention_inputs *inputs, const mg_batch *batch, mg_dropout_state dropout);
/* The same without dropout or a gradient, after writing the keys and values to the slots that the batch's cache_ranges
 * name. A batch that attends_to_cache then sees those ranges of slots; any other sees itself, as in training. */
mg_tensor *mg_attention_with_kv_cache(const mg_attention_inputs *inputs, const mg_batch *batch, mg_kv_cache cache);

/* The steps of those two, for latent attention. */
int mg_check_head_sizes(int64_t groups, int64_t heads_per_group, int64_t size);
/* The strides of `heads`, over the data of t. */
mg_head_view mg_head_view_of(mg_tensor_heads heads, const mg_tensor *t);
mg_attention_args mg_attention_args_of(const mg_attention_inputs *in, const mg_tensor *out, const mg_tensor *lse,
                                       const mg_tensor *ranges, const mg_tensor *host_ranges);
/* Returns the output, outside the autograd graph, and sets *lse. */
mg_tensor *mg_attention_forward(const mg_attention_inputs *in, const mg_tensor *ranges, const mg_tensor *host_ranges,
                                mg_dropout_state dropout, mg_tensor **lse);
int64_t mg_cache_slots(const mg_tensor *cache);
int mg_check_no_cache_gradient(mg_tensor *const *inputs, int count);
int mg_append_to_cache(const mg_attention_inputs *inputs, const mg_batch *batch, mg_kv_cache cache);

/* ---- The fused QKV projection. A row of qkv is [groups, heads_per_group + 2, head_size]: each group's query heads,
 * then its key head and its value head. ---- */

typedef struct {
    int groups, heads_per_group, head_size;
    int first_head; /* these three as in mg_attention_inputs, but a scale of 0 stands for 1 / sqrt(head_size) */
    float scale, softcap;
} mg_head_layout;

static inline int64_t mg_qkv_width(mg_head_layout heads) {
    return (int64_t)heads.groups * (heads.heads_per_group + 2) * heads.head_size;
}
int mg_check_heads(mg_head_layout heads);

/* head_norm.c: QK norm, with norms[0] over each query head and norms[1] over each key head. */
mg_tensor *mg_head_norm(mg_tensor *qkv, mg_head_layout heads, const mg_norm norms[2]);

/* rotary.c: RoPE. Each of the batch's first `axes` rows of position ids rotates its own 2 * pairs channels. */
typedef struct {
    mg_tensor *frequencies; /* on the host: `pairs` doubles, stored in an int64 tensor */
    mg_tensor *table;       /* as in mg_rotary_args; grows with the positions seen */
    int axes;
    bool interleaved;
    double multiplier; /* YaRN's, of the cosines and sines */
} mg_rotary;
/* Checks that the rotated channels fit in `size`, and returns a table that holds the batch's positions. */
mg_tensor *mg_rotary_table(mg_rotary *rotary, int size, const mg_batch *batch, mg_device *device);

typedef struct {
    const mg_tensor *table, *positions;
    int axes;
    bool interleaved, inverse;
} mg_rotation;
/* Rotates each head of x [tokens, heads * size] in place, from `first_channel` on. */
int mg_rotate_heads(mg_tensor *x, int heads, int first_channel, mg_rotation rotation);
/* Rotates the queries and keys, in place if nothing else holds qkv. The result is outside the autograd graph. */
mg_tensor *mg_apply_rotary(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch);
/* The kernel call that rotates the queries and keys of qkv by one row of the positions. */
mg_rotary_args mg_rotary_args_of(const mg_tensor *qkv, mg_head_layout heads, mg_rotation rotation, int axis);

/* attention.c: RoPE, unless `rotary` is NULL, and then mg_attention on views of qkv. They form one op, so that the
 * backward kernel can rotate the gradients as it writes them. */
mg_tensor *mg_fused_qkv_attention(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch,
                                  mg_dropout_state dropout);
/* The same with mg_attention_with_kv_cache, whose keys and values share one tensor [slots, groups, 2, head_size]. */
mg_tensor *mg_fused_qkv_attention_with_kv_cache(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary,
                                                const mg_batch *batch, mg_tensor *cache);
