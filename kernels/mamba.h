/* The kernels of a Mamba-2 mixer. Between in_proj and out_proj, a token's row [z | v | raw dt] becomes
 *     [x | B | C] = silu(causal_conv1d(v))
 *     S = exp(dt * A) S + dt * x B^T,   y = S C + D x      the SSM scan of each head, with A = -exp(A_log)
 *     out = weight * rms_norm(y * silu(z))
 * The parts of that row are read, and their gradients written, in place: `stride` is the width of the full row. */
#pragma once
#include "common.h"

enum { MG_MAX_CONV_WIDTH = 4, MG_MAX_STATE_SIZE = 1024 };

/* The tokens [first, first + length) are one sequence. `slot` is its index in the cached conv and SSM states. */
typedef struct {
    int32_t first, length, slot;
} mg_sequence;

/* Every token is in one sequence, and no sequence is empty. The longest come first. */
typedef struct {
    int count, longest;
    const mg_sequence *list;
} mg_sequences;

/* ---- Causal convolution ---- */

/* out[t] = silu(bias + the sum over k of weight[:, k] * v[t - (taps - 1) + k]), with v zero before start[t]. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens, channels, stride;
    int taps; /* the kernel size, Mamba's d_conv: from 2 to MG_MAX_CONV_WIDTH */
    const int32_t *start;
    const void *v, *weight, *bias;
    void *out; /* [tokens, channels]. In the backward pass it holds its gradient, and is only read */
    void *dv;
    float *d_weight, *d_bias; /* accumulated into */
    /* For decoding. conv_update writes only the first taps - 1 output rows of each sequence. It reads the earlier
     * values of v from the sequence's conv state, and then stores the sequence's last values there. */
    mg_sequences sequences;
    void *conv_states; /* [slots, taps - 1, channels], oldest first */
} mg_conv_args;

MG_COST mg_conv_forward_cost(const mg_conv_args *a) {
    return mg_memory_bound("convolution", 2, a->dtype, a->tokens, a->channels);
}
MG_COST mg_conv_backward_cost(const mg_conv_args *a) {
    return mg_memory_bound("convolution backward", 3, a->dtype, a->tokens, a->channels);
}
/* Counts the conv states, and one token for each sequence. */
MG_COST mg_conv_update_cost(const mg_conv_args *a) {
    return mg_memory_bound("convolution update", 2 * a->taps, a->dtype, a->sequences.count, a->channels);
}

/* ---- SSM scan ---- */

/* Head h reads the B and C of group h / (heads / groups). Chunks count from the first token of a sequence, so its
 * values do not depend on what it is packed with. The backward pass recomputes the states. scan_step is scan_forward
 * with `states`, for a decode step, in which every sequence is one token. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens, stride;
    int heads, head_size, groups, state_size;
    float dt_min, dt_max;
    mg_sequences sequences;
    void *xbc;                           /* [tokens, mg_scan_width]. The backward pass replaces it by its gradient */
    const void *raw_dt;                  /* [tokens, heads] */
    const float *dt_bias, *a_log, *skip; /* [heads]; `skip` is D */
    void *y;       /* [tokens, heads, head_size]. In the backward pass it holds its gradient, and is only read */
    float *states; /* [slots, heads, head_size, state_size], to start from and to update; or NULL. Forward only */
    void *d_raw_dt;
    float *d_dt_bias, *d_a_log, *d_skip; /* accumulated into */
} mg_scan_args;

MG_INLINE int64_t mg_scan_inner(const mg_scan_args *a) { return (int64_t)a->heads * a->head_size; }
MG_INLINE int64_t mg_scan_width(const mg_scan_args *a) {
    return mg_scan_inner(a) + 2 * (int64_t)a->groups * a->state_size;
}
/* The first column in xbc of a head's B, or with `which` 1, of its C. */
MG_INLINE int64_t mg_scan_column(const mg_scan_args *a, int head, int which) {
    return mg_scan_inner(a) + (int64_t)(which * a->groups + head / (a->heads / a->groups)) * a->state_size;
}

typedef struct {
    float value, slope; /* dt, and its derivative */
} mg_dt;

/* dt = clamp(softplus(x)), where x is the raw dt plus its bias. */
MG_INLINE mg_dt mg_softplus_dt(float x, float dt_min, float dt_max) {
    const float small = expf(-fabsf(x)), dt = (x < 0 ? 0 : x) + log1pf(small);
    const mg_dt unclamped = {dt, (x < 0 ? small : 1) / (1 + small)}, clamped = {dt < dt_min ? dt_min : dt_max, 0};
    return dt < dt_min || dt > dt_max ? clamped : unclamped;
}

/* The recurrence has two GEMMs with the state. Its backward pass has four, and one that recomputes the state. */
MG_COST mg_scan_cost(const char *name, int gemms, int xbc_passes, const mg_scan_args *a) {
    const mg_kernel_cost cost = {name,
                                 2.0 * gemms * (double)(a->tokens * mg_scan_inner(a)) * a->state_size,
                                 mg_bytes_of(a->dtype, a->tokens * (xbc_passes * mg_scan_width(a) + mg_scan_inner(a))),
                                 {a->tokens, mg_scan_inner(a), a->state_size}};
    return cost;
}
MG_COST mg_scan_forward_cost(const mg_scan_args *a) { return mg_scan_cost("scan", 2, 1, a); }
MG_COST mg_scan_backward_cost(const mg_scan_args *a) { return mg_scan_cost("scan backward", 5, 2, a); }
MG_COST mg_scan_step_cost(const mg_scan_args *a) {
    return mg_memory_bound("scan step", 2, MG_F32, a->tokens, mg_scan_inner(a) * a->state_size);
}

/* ---- Gated RMSNorm ---- */

/* out = weight * g / sqrt(mean(g^2) + eps) with g = y * silu(z); a mean covers group_size adjacent channels.
 * Backward works in place: y becomes its gradient, and `out`, which arrives holding its gradient, the forward value. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens, channels, group_size, stride;
    float eps;
    const void *z, *weight;
    void *y, *out, *dz;
    float *d_weight; /* accumulated into */
    float *amax;     /* see fp8.h. Forward only: of `out` */
} mg_gated_norm_args;

MG_COST mg_gated_norm_forward_cost(const mg_gated_norm_args *a) {
    return mg_memory_bound("gated norm", 3, a->dtype, a->tokens, a->channels);
}
MG_COST mg_gated_norm_backward_cost(const mg_gated_norm_args *a) {
    return mg_memory_bound("gated norm backward", 6, a->dtype, a->tokens, a->channels);
}
