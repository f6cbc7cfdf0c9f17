/* The ops of decoding. No gradient flows through them. */
#pragma once
#include "fused.h"
#include "kernels/decoding.h"

/* Attention that also puts the batch's keys and values in a cache [slots, groups, 2, head_size], where the batch's
 * cache_ranges say. A batch that resumes attends to the cache; any other, to itself, as in training. */
mg_tensor *mg_attention_with_kv_cache(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_tensor *cache);

/* Room on the host for `count` of mg_sampling_params. */
mg_tensor *mg_new_sampling_params(int64_t count);
/* As mg_sample_args says. The result is int32 [rows, 1 + listed, 2], whose last axis is an mg_token_logprob. */
mg_tensor *mg_sample(mg_tensor *logits, mg_tensor *params, int classes, int tokens, int top_logprobs);
