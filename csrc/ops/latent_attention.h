/* Multi-latent attention (MLA), between its projections. */
#pragma once
#include "attention.h"

typedef struct {
    mg_tensor *q;          /* [tokens, heads * (nope_size + rope_size)] */
    mg_tensor *shared_key; /* [tokens, rope_size]: the end of every head's key */
    mg_rotary *rotary;     /* rotates the shared key, and the last rope_size channels of each query */
    int heads, first_head;
    float scale;
    bool overwrites_q; /* nothing reads q afterwards, so it is rotated in place */
} mg_latent_inputs;

/* Attention with kv [tokens, heads * (nope_size + v_size)], which has the start of each head's key, and its value.
 * Returns [tokens, heads * v_size]. The joined keys are not saved: the backward pass joins them again. */
mg_tensor *mg_latent_attention(const mg_latent_inputs *inputs, mg_tensor *kv, const mg_batch *batch,
                               mg_dropout_state dropout);
/* The same with mg_attention_with_kv_cache and a cache [slots, heads, nope_size + rope_size + v_size]. */
mg_tensor *mg_latent_attention_with_kv_cache(const mg_latent_inputs *inputs, mg_tensor *kv, const mg_batch *batch,
                                             mg_tensor *cache);
/* The same for kv = latent weight^T, with a cache [slots, rank + rope_size] of the latent and the rotated shared key. A
 * batch that attends to the cache never computes kv: the weight is absorbed into its queries and its output. */
mg_tensor *mg_absorbed_attention(const mg_latent_inputs *inputs, mg_tensor *latent, mg_tensor *weight,
                                 const mg_batch *batch, mg_tensor *cache);
