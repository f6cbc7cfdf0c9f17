/* The two ops of a Mamba-2 mixer that follow its first projection, whose rows are [z | x | B | C | raw step]. */
#pragma once
#include "fused.h"

/* Sizes are this rank's. */
typedef struct {
    int heads, head_size, groups, state_size;
    float dt_min, dt_max;
} mg_scan_settings;

typedef struct {
    mg_tensor *conv_weight, *conv_bias; /* [channels, 1, taps] and [channels] */
    mg_tensor *dt_bias, *a_log, *skip;  /* [heads], of any float type */
} mg_scan_weights;

/* For decoding. Sequence i of the batch goes on from the states in slots[i], and leaves its own there. */
typedef struct {
    mg_tensor *conv_states; /* [slots, taps - 1, channels], of the activations' type */
    mg_tensor *states;      /* fp32 [slots, heads, head_size, state_size] */
    mg_tensor *slots;       /* integers */
} mg_ssm_cache;

/* mamba_scan.c: the convolution and the scan, [tokens, heads * head_size]. The cache may be NULL. *through receives
 * `projected` again, for mg_gated_norm_linear: the two ops then fill one buffer with its gradient. */
mg_tensor *mg_mamba_scan(mg_tensor *projected, mg_scan_settings settings, const mg_scan_weights *weights,
                         const mg_batch *batch, const mg_ssm_cache *cache, mg_tensor **passthrough);

/* mamba_gate.c: linear(norm(y * silu(z))), with an RMS norm for each of `groups` runs of channels. */
mg_tensor *mg_gated_norm_linear(mg_tensor *y, mg_tensor *passthrough, mg_tensor *weight, int groups, float eps,
                                mg_linear_params params);
