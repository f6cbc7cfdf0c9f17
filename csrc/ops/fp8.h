/* FP8 casts under a recipe, and GEMMs on their results, outside the autograd graph. A linear layer's three GEMMs are
 *   y  = x.q  W.q^T          dx = dy.q  W.transposed^T          dW = dy.transposed  x.transposed^T
 * because tensor cores want both operands contiguous along the axis that is summed. */
#pragma once
#include "csrc/core/copy.h"

/* FP8 bytes with their 1 / s, laid out as kernels/fp8.h says. */
typedef struct {
    mg_tensor *data, *scale_inv;
    mg_fp8_scaling scaling;
} mg_fp8_operand;

/* The casts of one matrix. Those that were not asked for are zeroed. */
typedef struct {
    mg_fp8_operand q, transposed;
    mg_tensor *amax; /* from which their scale came, under current scaling */
} mg_fp8_tensor;

typedef enum { MG_FP8_INPUT, MG_FP8_WEIGHT, MG_FP8_GRAD, MG_FP8_ROLES } mg_fp8_role;

/* The recipe of one weight's GEMMs. Without blocks or `scales`, each tensor is scaled by its own amax. */
typedef struct {
    int refs;
    bool blockwise, hybrid;
    bool wgrad; /* if false, the weight's gradient comes from 16-bit operands */
    /* Delayed scaling, each fp32 [MG_FP8_ROLES]: where casts record this step's amaxes, and the step's scales. */
    mg_tensor *amax, *scales;

    bool caches_weight; /* false under ZeRO-3, where no rank may keep all the weights */
    mg_tensor *source;  /* the weight that was cast */
    uint64_t source_version;
    mg_fp8_tensor weight;
} mg_fp8_state;

/* Both accept NULL. The state is from mg_calloc. */
mg_fp8_state *mg_retain_fp8(mg_fp8_state *state);
void mg_release_fp8(mg_fp8_state *state);
/* Retains the tensors of `t` in *holder, and releases those that were there. */
void mg_hold_fp8(mg_fp8_tensor *holder, mg_fp8_tensor t);
void mg_drop_fp8_weight(mg_fp8_state *state);

/* A sentence that says why the device has no such FP8 GEMMs, or NULL if it has. */
const char *mg_why_no_fp8(const mg_device *device, bool blockwise);
/* Checks that the device can multiply by this weight, [..., outputs, inputs], in FP8. */
int mg_check_fp8(const char *op, const mg_fp8_state *state, const mg_tensor *weight);

/* Whether a cast needs its tensor's amax beforehand, so that the kernel that writes the tensor should find it. */
static inline bool mg_needs_amax(const mg_fp8_state *state) { return state && !state->blockwise && !state->scales; }
/* For such a kernel: it must record t's amax in *amax, where casts of t find it. t is new, and only that kernel writes
 * to it. */
int mg_prepare_amax(mg_tensor *t, float **amax);
/* x's amax: from that kernel, or else by a pass of its own. */
mg_tensor *mg_amax_of(const mg_tensor *x);

/* Returns t, or a copy if the FP8 kernels cannot read it where it is: a view, or another library's memory. */
const mg_tensor *mg_fp8_aligned(const mg_tensor *t);

enum {
    MG_FP8_Q = 1,
    MG_FP8_TRANSPOSED = 2,
    MG_FP8_AGAIN = 4, /* the tensor is recomputed, so its amax is not recorded for delayed scaling */
};
/* Casts x, seen as a matrix, as `options` say. If out->amax is set, it stands for x's amax. x is not empty. */
int mg_fp8_cast(const mg_fp8_state *state, mg_fp8_role role, const mg_tensor *x, int options, mg_fp8_tensor *out);
/* All of that but the launch, for a kernel that computes x and casts it. It reads only x's shape and device, so
 * out->amax must be set if mg_needs_amax. */
int mg_prepare_fp8_cast(const mg_fp8_state *state, mg_fp8_role role, const mg_tensor *x, int options,
                        mg_fp8_tensor *out, mg_fp8_cast_args *args);
/* mg_fp8_cast for the weight, which is cast again only after it or the scales have changed. */
int mg_fp8_weight(mg_fp8_state *state, const mg_tensor *weight, int options, mg_fp8_tensor *out);
/* Makes `cast` what mg_fp8_weight returns until then. */
int mg_cache_fp8_weight(mg_fp8_state *state, const mg_tensor *weight, mg_fp8_tensor cast);

mg_fp8_matrix mg_fp8_matrix_of(mg_fp8_operand operand);
/* c = a b^T, and the rest as in mg_fp8_gemm_args. `options` has only that rest. */
int mg_fp8_gemm(mg_tensor *c, mg_fp8_operand a, mg_fp8_operand b, mg_fp8_gemm_args options);
