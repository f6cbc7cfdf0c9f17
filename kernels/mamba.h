/* The Mamba-2 mixer's kernels, a part of the table in kernels.h. Between the two projections, a token's row
 * [z | v | raw step] becomes
 *     [x | B | C] = silu(causal convolution of v)
 *     S = exp(step * A) S + step * x B^T,   y = S C + D x      for each head, with A = -exp(A_log)
 *     out = weight * rms_norm(y * silu(z))
 * The parts of that row are read, and their gradients written, where they lie: `stride` is the whole row's width. */
#pragma once
#include "kernels.h"

enum { MG_MAX_TAPS = 4, MG_MAX_STATE_SIZE = 1024 };

/* The tokens [first, first + length) share a history. `slot` is their place in a cache. */
typedef struct {
    int32_t first, length, slot;
} mg_sequence;

/* Every token is in one sequence, and none is empty. The longest come first. */
typedef struct {
    int count, longest;
    const mg_sequence *list;
} mg_sequences;

/* out[t] = silu(bias + the sum over k of weight[:, k] * v[t - (taps - 1) + k]), with v zero before start[t]. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens, channels, stride;
    int taps; /* from 2 to MG_MAX_TAPS */
    const int32_t *start;
    const void *v, *weight, *bias;
    void *out; /* [tokens, channels]. In the backward pass it holds its gradient, and is only read */
    void *dv;
    float *d_weight, *d_bias; /* added to */
    /* conv_update writes the first taps - 1 rows of each sequence, taking the values of v before it from its window,
     * and then leaves the sequence's last values there. */
    mg_sequences sequences;
    void *conv_states; /* [slots, taps - 1, channels], oldest first */
} mg_conv_args;

/* Head h reads the B and C of group h / (heads / groups). Chunks count from the first token of a sequence, so its
 * values do not depend on what it is packed with. The backward pass finds the states anew. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens, stride;
    int heads, head_size, groups, state_size;
    float dt_min, dt_max;
    mg_sequences sequences;
    void *xbc;          /* [tokens, mg_scan_width]. The backward pass replaces it by its gradient */
    const void *raw_dt; /* [tokens, heads] */
    const float *dt_bias, *a_log, *skip;
    void *y;       /* [tokens, heads, head_size]. In the backward pass it holds its gradient, and is only read */
    float *states; /* [slots, heads, head_size, state_size], to start from and to update; or NULL. Forward only */
    void *d_raw_dt;
    float *d_dt_bias, *d_a_log, *d_skip; /* added to */
} mg_scan_args;

MG_INLINE int64_t mg_scan_inner(const mg_scan_args *a) { return (int64_t)a->heads * a->head_size; }
MG_INLINE int64_t mg_scan_width(const mg_scan_args *a) {
    return mg_scan_inner(a) + 2 * (int64_t)a->groups * a->state_size;
}
/* Where a head's B begins in a row of xbc, or with `which` 1, its C. */
MG_INLINE int64_t mg_scan_column(const mg_scan_args *a, int head, int which) {
    return mg_scan_inner(a) + (int64_t)(which * a->groups + head / (a->heads / a->groups)) * a->state_size;
}

typedef struct {
    float size, slope;
} mg_dt;

/* clamp(softplus(x)), where x is the raw step plus its bias. */
MG_INLINE mg_dt mg_softplus_dt(float x, float least, float most) {
    const float small = expf(-fabsf(x)), size = (x < 0 ? 0 : x) + log1pf(small);
    const mg_dt unclamped = {size, (x < 0 ? small : 1) / (1 + small)}, clamped = {size < least ? least : most, 0};
    return size < least || size > most ? clamped : unclamped;
}

/* out = weight * g / sqrt(mean(g^2) + eps) with g = y * silu(z); a mean covers group_size neighbouring channels.
 * Backward replaces y by its gradient, and `out`, which arrives holding its own gradient, by the forward value. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens, channels, group_size, stride;
    float eps;
    const void *z, *weight;
    void *y, *out, *dz;
    float *d_weight; /* added to */
} mg_gated_norm_args;

typedef struct mg_mamba_kernels {
    int (*conv_forward)(const mg_conv_args *);
    int (*conv_backward)(const mg_conv_args *);
    int (*conv_update)(const mg_conv_args *);
    int (*scan_forward)(const mg_scan_args *);
    int (*scan_backward)(const mg_scan_args *);
    int (*scan_step)(const mg_scan_args *); /* scan_forward with `states`, where every sequence is one token */
    int (*gated_norm_forward)(const mg_gated_norm_args *);
    int (*gated_norm_backward)(const mg_gated_norm_args *);
} mg_mamba_kernels;
