/* The table of kernels that a back end fills. Each back end is a shared library that exports mg_open_backend.
 *
 * Kernels see pointers, sizes and strides; the ops above them have checked shapes, and never pass an empty problem.
 * Pointers are device pointers unless named host. Sizes and strides count elements, matrices are row-major, and
 * arithmetic is fp32 whatever the stored type. Every sum has an order fixed by the shapes alone. A kernel returns 0,
 * or -1 after calling the host's fail. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "random.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MG_MAX_DIMS = 6, MG_ALIGNMENT = 256, MG_MAX_HEAD_SIZE = 1024 };

typedef enum { MG_F32, MG_BF16, MG_F16, MG_I64, MG_I32, MG_BOOL } mg_dtype;
typedef enum { MG_EVALUE, MG_ETYPE, MG_EINDEX, MG_EMEMORY, MG_EDEVICE, MG_ESTATE } mg_error_kind;

MG_INLINE bool mg_is_float(mg_dtype dtype) { return dtype <= MG_F16; }
MG_INLINE int64_t mg_dtype_size(mg_dtype dtype) {
    return dtype == MG_I64 ? 8 : dtype == MG_BOOL ? 1 : dtype == MG_BF16 || dtype == MG_F16 ? 2 : 4;
}
MG_INLINE int64_t mg_min(int64_t a, int64_t b) { return a < b ? a : b; }
MG_INLINE int64_t mg_max(int64_t a, int64_t b) { return a > b ? a : b; }
MG_INLINE int64_t mg_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MG_INLINE int64_t mg_round_up(int64_t a, int64_t b) { return mg_ceil_div(a, b) * b; }

/* ---- Small ops ---- */

// clang-format off
typedef enum {
    MG_COPY, MG_NEG, MG_ABS, MG_EXP, MG_LOG, MG_SQRT, MG_TANH, MG_SIGMOID, MG_ERF, MG_SIN, MG_COS, /* one input */
    MG_ADD, MG_SUB, MG_MUL, MG_DIV, MG_POW, MG_FLOOR_DIV, MG_MOD, MG_MINIMUM, MG_MAXIMUM,          /* two */
    MG_EQ, MG_NE, MG_LT, MG_LE, MG_AND, MG_OR,                                                     /* two, giving bool */
    MG_WHERE,                                                                                      /* three */
} mg_map_op;
// clang-format on
MG_INLINE int mg_arity(mg_map_op op) { return op < MG_ADD ? 1 : op < MG_WHERE ? 2 : 3; }

typedef struct {
    void *data; /* NULL: every element is `value` */
    double value;
    mg_dtype dtype;
    int64_t stride[MG_MAX_DIMS];
} mg_operand;

/* out = op(in...) by the formulas of scalar.h. ndim is at least 1, and neighbouring axes are merged where they can
 * be, so contiguous operands arrive with one axis. out may be one of the inputs. */
typedef struct {
    mg_map_op op;
    bool integer; /* compute in int64; no input is then a float */
    int ndim;
    int64_t shape[MG_MAX_DIMS];
    mg_operand out, in[3];
} mg_map_args;

/* Folds the middle axis of in [outer, n, inner]. Maxima pass NaN on; MG_ARGMAX gives the first. */
typedef enum { MG_SUM, MG_MAX, MG_MIN, MG_ARGMAX } mg_reduce_op;
typedef struct {
    mg_reduce_op op;
    mg_dtype dtype, out_dtype;
    int64_t outer, n, inner;
    const void *in;
    void *out;
    bool accumulate; /* MG_SUM into fp32 only: out += sum. With outer = 1 this is a bias gradient */
} mg_reduce_args;

/* out[i] = table[index[i]], or zeros where the index is negative. */
typedef struct {
    int64_t rows, row_bytes;
    const void *table;
    const int32_t *index;
    void *out;
} mg_gather_args;

/* For each segment s: table[target[s]] += scale * the sum of in[order[j]], j in [begin[s], begin[s + 1]). */
typedef struct {
    mg_dtype dtype;
    int64_t segments, cols;
    const int32_t *target, *begin, *order;
    const void *in;
    float *table, scale;
} mg_scatter_args;

/* out[i] = shift + scale * mg_normal(key, i), or mg_uniform(key, i). */
typedef struct {
    bool normal;
    uint64_t key;
    float shift, scale, *out;
    int64_t n;
} mg_random_args;

/* ---- Matrix products ---- */

/* c[m, n] = alpha * op(a) op(b) + bias + (accumulate ? c : 0), `batch` times. a is [m, k], or [k, m] if transposed;
 * b is [k, n], or [n, k]. c has `dtype` or is fp32. A bias [n] has `dtype`, and comes only with c of `dtype`. */
typedef struct {
    mg_dtype dtype, out_dtype;
    int64_t m, n, k, batch;
    const void *a, *b, *bias;
    void *c;
    int64_t lda, ldb, ldc, batch_a, batch_b, batch_c;
    bool trans_a, trans_b, accumulate;
    float alpha;
    const void *addend; /* GPU fusion, in place of `accumulate`: c += beta * addend, which is laid out as c is */
    float beta;
} mg_gemm_args;

/* ---- Residual + dropout + norm ---- */

/* Over rows [rows, cols], either half or both:
 *   with `branch`:  x = alpha * residual + dropout(branch), stored; residual may be NULL
 *   with `weight`:  y = (x - mean) * rstd * (gain_offset + weight) + bias, from x as stored
 * The fused call gives the bits of the two separate calls, in both directions. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols;
    const void *residual, *branch;
    float alpha;
    mg_dropout dropout;
    void *x, *y;
    const void *weight, *bias;
    float eps, gain_offset;
    float *mean, *rstd; /* [rows]; mean is NULL for RMSNorm */
    /* Backward. With `dy`: dx = dx_skip + the norm's gradient, stored; dx_skip may be NULL, or dx itself.
     * Without: dx is an input. Then, each unless NULL: d_residual = alpha * dx and d_branch = dropout(dx). */
    const void *dy, *dx_skip;
    void *dx, *d_residual, *d_branch;
    float *d_weight, *d_bias; /* added to; d_bias may be NULL */
    float *d_branch_sums;     /* GPU fusion: [cols] = the column sums of dropout(dx) as stored */
} mg_add_norm_args;

/* The same norm over each query and key head of x [groups, heads_per_group + 2, head_size], a token's groups side by
 * side; value heads are copied. Index 0 of each pair serves queries and 1 keys. Backward finds the statistics anew. */
typedef struct {
    mg_dtype dtype;
    int64_t groups;
    int heads_per_group, head_size;
    bool rms;
    float eps, gain_offset;
    const void *x, *weight[2], *bias[2], *dy;
    void *y, *dx;
    float *d_weight[2], *d_bias[2]; /* added to */
} mg_head_norm_args;

/* ---- Attention ---- */

/* Channel c of head h of group g of token t is data[t * token + g * group + h * head + c]. */
typedef struct {
    void *data;
    int64_t token, group, head;
} mg_head_view;

/* Turns 2 * pairs channels from `first_channel` of each head, in place. Pair i is channels (i, i + pairs), or
 * (2i, 2i + 1) if interleaved. */
typedef struct {
    mg_dtype dtype;
    mg_head_view x;
    int64_t tokens;
    int groups, heads, first_channel, pairs;
    bool interleaved, inverse;
    const int32_t *positions; /* [tokens] */
    const float *table;       /* [positions, 2, pairs]: cosines, then sines */
} mg_rotary_args;

/* Query t sees keys [lo[t], hi[t]), never none; key j is seen by queries [query_lo[j], query_hi[j]).
 * None of the four ever decreases. Only the backward pass reads the last two. */
typedef struct {
    const int32_t *lo, *hi, *query_lo, *query_hi;
} mg_key_ranges;

/* out = dropout(softmax(scale * q k^T over the run)) v. Query head h of group g is head g * heads_per_group + h of
 * `out`. Its probability for key j is kept if
 *   mg_keeps_score(dropout, mg_row_key(dropout, t, first_head + head), mg_column_key(dropout, j)).
 * With dropout, and in the backward pass, queries and keys are the same tokens. */
typedef struct {
    mg_dtype dtype;
    int queries, keys, groups, heads_per_group, head_size, first_head;
    float scale;
    mg_key_ranges ranges, host_ranges;
    mg_dropout dropout;
    mg_head_view q, k, v;
    void *out;  /* [queries, heads, head_size] */
    float *lse; /* [heads, queries]: the natural log of each softmax's denominator */
    const void *d_out;
    mg_head_view dq, dk, dv; /* overwritten */
    /* The backward pass ends with these calls of the rotary kernel, whose heads are those of dq and then dk. They
     * differ only in their positions and channels, which follow each other from channel 0. */
    int rotary_axes;
    mg_rotary_args rotary[2];
} mg_attention_args;

/* ---- Activations ---- */

typedef enum { MG_GELU, MG_GELU_TANH, MG_SILU, MG_RELU, MG_SQUARED_RELU, MG_IDENTITY } mg_activation;
typedef enum { MG_UNGATED, MG_GATE_FIRST, MG_GATE_SECOND } mg_gate; /* which half of a row is activated */

/* y [rows, cols] = f(x), or with x [rows, 2 * cols], f(one half) * the other, by the formulas of activation.h.
 * Backward replaces x by its gradient, and y, which arrives holding y's gradient, by the forward value. */
typedef struct {
    mg_dtype dtype;
    mg_activation function;
    mg_gate gate;
    int64_t rows, cols;
    void *x, *y;
    bool skips_value; /* backward: the caller has kept the forward value, so y need not be written */
    float *dx_sums;   /* GPU fusion: the column sums of x's gradient as stored */
} mg_activation_args;

/* ---- Loss ---- */

/* Only the first `classes` of a row's `cols` logits count. Forward writes their log-sum-exp (-inf if there are none),
 * and the label's logit (0 if the label is outside [0, classes)). Backward replaces the row by
 * weight * (exp(logit - lse) - onehot), with zeros past `classes`, and all zeros where the weight is 0. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols, classes;
    void *logits;
    const int32_t *labels;
    float *lse, *target_logit;
    const float *weights;
    /* GPU fusion: forward also replaces the row by its gradient at a weight of 1, or by zeros if lse is not finite. */
    bool with_gradient;
} mg_loss_args;

/* GPU fusion: applies the weights that `with_gradient` left out, to a GEMM's other operand or its result. A row of
 * `out` is that of `in` times its weight: zeros if that is 0, else NaN if its lse is not finite. out may be in. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols;
    const void *in;
    void *out;
    const float *weights, *lse;
} mg_scale_rows_args;

/* ---- Optimizer ---- */

/* One update of n weights by the formulas of optimizer.h, from gradients times *grad_scale. Does nothing if that factor
 * is not finite. n is a multiple of 8 and the pointers are 16-byte aligned. */
typedef struct {
    int64_t n;
    const float *grad, *grad_scale;
    float *master, *exp_avg, *exp_avg_sq; /* without a second moment: SGD, with beta1 as its momentum */
    void *model_weights;                  /* the 16-bit weights, or NULL */
    mg_dtype model_dtype;
    float lr, weight_decay, beta1, beta2, one_minus_beta1, one_minus_beta2, eps;
    float bias_correction1, bias_correction2; /* 1 / (1 - beta^step) */
} mg_optimizer_args;

/* ---- The two tables ---- */

/* What the core lends a back end. */
typedef struct mg_core_api {
    __attribute__((format(printf, 2, 3))) int (*fail)(mg_error_kind kind, const char *format, ...); /* returns -1 */
    /* Device memory from the caching allocator, valid until the running op ends. NULL with the error set. */
    void *(*workspace)(const struct mg_core_api *core, size_t bytes);
} mg_core_api;

typedef struct {
    const char *description; /* one line for logs: the device, and the libraries in use */
    bool uncached;           /* give each tensor an allocation of its own, so that a checker sees overruns */
    bool has_fusions;        /* has all that is marked "GPU fusion", which saves passes over memory */
    size_t memory_bytes;     /* a GPU's whole memory; else 0 */

    /* Memory is aligned to MG_ALIGNMENT. `allocate` returns NULL, and sets no error, when there is none left. */
    void *(*allocate)(size_t bytes);
    void (*release)(void *data, size_t bytes);
    int (*upload)(void *to, const void *host, size_t bytes);     /* does not wait; `host` is free on return */
    int (*download)(void *host, const void *from, size_t bytes); /* waits */
    int (*synchronize)(void);
    /* For profiles. `mark` notes, without waiting, when the work launched so far ends; a number may be used again.
     * After a wait, `read_mark` gives that time from mark 0. */
    int (*record_event)(int64_t number);
    int (*event_time)(int64_t number, double *seconds);
    /* A GPU's alone: its number for CUDA, and a wait for all its streams, other libraries' too. */
    int ordinal;
    int (*synchronize_all)(void);
    /* Optional. If layers of this shape miss the device's fastest kernels: a sentence with the cause and the shapes
     * that would not, valid until the next call. Otherwise NULL. */
    const char *(*why_slow_attention)(mg_dtype dtype, int head_size);
    const char *(*why_slow_scan)(mg_dtype dtype, int head_size, int state_size);

    int (*map)(const mg_map_args *);
    int (*reduce)(const mg_reduce_args *);
    int (*gather_rows)(const mg_gather_args *);
    int (*scatter_add_rows)(const mg_scatter_args *);
    int (*random_fill)(const mg_random_args *);
    int (*gemm)(const mg_gemm_args *);
    int (*add_norm_forward)(const mg_add_norm_args *);
    int (*add_norm_backward)(const mg_add_norm_args *);
    int (*head_norm_forward)(const mg_head_norm_args *);
    int (*head_norm_backward)(const mg_head_norm_args *);
    int (*rotary)(const mg_rotary_args *);
    int (*attention_forward)(const mg_attention_args *);
    int (*attention_backward)(const mg_attention_args *);
    int (*activation_forward)(const mg_activation_args *);
    int (*activation_backward)(const mg_activation_args *);
    int (*loss_forward)(const mg_loss_args *);
    int (*loss_backward)(const mg_loss_args *);
    int (*scale_rows)(const mg_scale_rows_args *);
    int (*sum_squares)(const float *x, int64_t n, float *total); /* *total += the sum; x as in mg_optimizer_args */
    int (*optimizer_step)(const mg_optimizer_args *);
    const struct mg_mamba_kernels *mamba;       /* mamba.h */
    const struct mg_decoding_kernels *decoding; /* decoding.h */
    const struct mg_comm_backend *comm_backend; /* collectives.h; the CPU has none */
} mg_kernels;

/* Opens device number `index`. Returns NULL after naming what is missing. `host` outlives the back end. */
__attribute__((visibility("default"))) const mg_kernels *mg_open_backend(const mg_core_api *core, int index);

#ifdef __cplusplus
}
#endif
