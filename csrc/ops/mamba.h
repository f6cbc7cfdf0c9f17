/* The two ops of a Mamba-2 mixer that follow in_proj, whose output rows are [z | x | B | C | raw dt]. */
#pragma once
#include "fused.h"

/* The sizes are those of this tensor-parallel rank. */
typedef struct {
    int heads, head_size, groups, state_size;
    float dt_min, dt_max;
} mg_scan_settings;

typedef struct {
    mg_tensor *conv_weight, *conv_bias; /* [channels, 1, taps] and [channels] */
    mg_tensor *dt_bias, *a_log, *skip;  /* [heads], of any float type */
} mg_scan_weights;

/* For generation. Sequence i of the batch starts from the states in slots[i], and stores its final states there. */
typedef struct {
    mg_tensor *conv_states; /* [slots, taps - 1, channels], of the activations' type */
    mg_tensor *states;      /* fp32 [slots, heads, head_size, state_size] */
    mg_tensor *slots;       /* integers. In a CUDA graph, a view of its input with an mg_sequence for each token */
} mg_ssm_cache;

/* The convolution and the scan, giving [tokens, heads * head_size]. The cache may be NULL. *passthrough is a second
 * output that equals `projected`, for mg_gated_norm_linear: the two ops then fill one buffer with its gradient. */
mg_tensor *mg_mamba_scan(mg_tensor *projected, mg_scan_settings settings, const mg_scan_weights *weights,
                         const mg_batch *batch, const mg_ssm_cache *cache, mg_tensor **passthrough);

/* linear(norm(y * silu(z))), with an RMSNorm over each of `groups` groups of adjacent channels. */
mg_tensor *mg_gated_norm_linear(mg_tensor *y, mg_tensor *passthrough, mg_tensor *weight, int groups, float eps,
                                mg_linear_params params);
