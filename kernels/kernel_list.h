/* Every kernel: its arguments, its formula and its cost, and at the end the list from which the backends' prototypes
 * and tables and the profiler's wrappers are generated. Attention, Mamba and sampling have headers of their own.
 *
 * Kernels see pointers, sizes and strides; the ops above them have checked shapes, and never pass an empty problem.
 * Pointers are device pointers unless named host. Sizes and strides count elements, matrices are row-major, and
 * arithmetic is fp32 whatever the stored type. Every sum has an order fixed by the shapes alone. A kernel returns 0,
 * or -1 after calling the core's `fail`. */
#pragma once
#include "activation_types.h"
#include "attention.h"
#include "common.h"
#include "experts.h"
#include "fp8.h"
#include "latent_attention.h"
#include "mamba.h"
#include "optimizer.h"
#include "random.h"
#include "router.h"
#include "sampling.h"
#include "tensor_ops.h"

/* ---- Elementwise ops and reductions ---- */

// clang-format off
typedef enum {
    MG_COPY, MG_NEG, MG_ABS, MG_EXP, MG_LOG, MG_SQRT, MG_TANH, MG_SIGMOID, MG_ERF, MG_SIN, MG_COS, /* unary */
    MG_ADD, MG_SUB, MG_MUL, MG_DIV, MG_POW, MG_FLOOR_DIV, MG_MOD, MG_MINIMUM, MG_MAXIMUM,          /* binary */
    MG_EQ, MG_NE, MG_LT, MG_LE, MG_AND, MG_OR,                                                     /* binary, to bool */
    MG_WHERE,                                                                                      /* ternary */
} mg_map_op;
// clang-format on
MG_INLINE int mg_arity(mg_map_op op) { return op < MG_ADD ? 1 : op < MG_WHERE ? 2 : 3; }

typedef struct {
    void *data; /* NULL: every element is `value` */
    double value;
    mg_dtype dtype;
    int64_t stride[MG_MAX_DIMS];
} mg_operand;

/* out = op(in...) by the formulas of scalar.h. ndim is at least 1, and adjacent axes are merged where they can be, so
 * contiguous operands arrive with one axis. out may be one of the inputs. */
typedef struct {
    mg_map_op op;
    bool integer; /* compute in int64; no input is then a float */
    int ndim;
    int64_t shape[MG_MAX_DIMS];
    mg_operand out, in[3];
} mg_map_args;

MG_COST mg_map_cost(const mg_map_args *a) {
    mg_kernel_cost cost = {"elementwise", 0, 0, {1}};
    for (int axis = 0; axis < a->ndim; axis++)
        cost.shape[0] *= a->shape[axis];
    for (int i = -1; i < mg_arity(a->op); i++) {
        const mg_operand *x = i < 0 ? &a->out : a->in + i;
        int64_t count = x->data != NULL;
        for (int axis = 0; axis < a->ndim; axis++)
            count *= x->stride[axis] ? a->shape[axis] : 1;
        cost.bytes += mg_bytes_of(x->dtype, count);
    }
    return cost;
}

/* Reduces the middle axis of in [outer, n, inner]. Maxima and minima propagate NaN; MG_ARGMAX gives the first. */
typedef enum { MG_SUM, MG_MAX, MG_MIN, MG_ARGMAX } mg_reduce_op;
typedef struct {
    mg_reduce_op op;
    mg_dtype dtype, out_dtype;
    int64_t outer, n, inner;
    const void *in;
    void *out;
    bool accumulate; /* MG_SUM into fp32 only: out += sum. With outer = 1 this is a bias gradient */
} mg_reduce_args;

MG_COST mg_reduce_cost(const mg_reduce_args *a) {
    return mg_memory_bound("reduce", 1, a->dtype, a->outer * a->n, a->inner);
}

/* out[i] = shift + scale * mg_normal(key, i), or mg_uniform(key, i). */
typedef struct {
    bool normal;
    uint64_t key;
    float shift, scale, *out;
    int64_t n;
} mg_random_args;

MG_COST mg_random_fill_cost(const mg_random_args *a) { return mg_memory_bound("random fill", 1, MG_F32, a->n, 1); }

/* ---- Embedding lookup and its gradient ---- */

/* out[i] = table[index[i]], or zeros where the index is negative. */
typedef struct {
    int64_t rows, row_bytes;
    const void *table;
    const int32_t *index;
    void *out;
} mg_gather_args;

MG_COST mg_gather_rows_cost(const mg_gather_args *a) {
    return mg_memory_bound("gather rows", 2, MG_BOOL, a->rows, a->row_bytes);
}

/* For each segment s: table[target[s]] += scale * the sum of in[order[j]], j in [begin[s], begin[s + 1]). */
typedef struct {
    mg_dtype dtype;
    int64_t segments, cols;
    const int32_t *target, *begin, *order;
    const void *in;
    float *table, scale;
} mg_scatter_args;

/* Only the device knows the number of input rows, so this counts one for each segment. */
MG_COST mg_scatter_add_rows_cost(const mg_scatter_args *a) {
    mg_kernel_cost cost = mg_memory_bound("scatter rows", 2, MG_F32, a->segments, a->cols);
    cost.bytes += mg_bytes_of(a->dtype, a->segments * a->cols);
    return cost;
}

/* ---- GEMM ---- */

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
    const void *addend; /* GPU fusion, instead of `accumulate`: c += beta * addend, which has c's layout */
    float beta;
} mg_gemm_args;

MG_COST mg_gemm_cost(const mg_gemm_args *a) {
    const char *const names[2][2] = {{"GEMM a b", "GEMM a b^T"}, {"GEMM a^T b", "GEMM a^T b^T"}};
    const int64_t outputs = a->batch * a->m * a->n;
    const double bytes = mg_bytes_of(a->dtype, a->batch * (a->m + a->n) * a->k) +
                         (1 + (a->accumulate || a->addend)) * mg_bytes_of(a->out_dtype, outputs);
    const mg_kernel_cost cost = {
        names[a->trans_a][a->trans_b], 2 * (double)outputs * (double)a->k, bytes, {a->batch * a->m, a->n, a->k}};
    return cost;
}

/* A linear layer's GEMM of up to this many rows is batch-invariant on every backend: a row's bits depend neither on
 * the other rows nor on their number. Decoding relies on that. */
enum { MG_SKINNY_GEMM_ROWS = 16 };
MG_INLINE bool mg_is_skinny_gemm(const mg_gemm_args *a) {
    return a->m <= MG_SKINNY_GEMM_ROWS && a->batch == 1 && !a->trans_a && a->trans_b && !a->accumulate && !a->addend &&
           a->out_dtype == a->dtype;
}

/* ---- Norms ---- */

/* Residual add, dropout and LayerNorm or RMSNorm over the rows of [rows, cols]. A call does one step or both:
 *   with `branch`:  x = alpha * residual + dropout(branch), stored; residual may be NULL
 *   with `weight`:  y = (x - mean) * rstd * (gain_offset + weight) + bias, from x as stored
 * The fused call gives the same bits as the two separate calls, forward and backward. */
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
    float *d_weight, *d_bias; /* accumulated into; d_bias may be NULL */
    float *d_branch_sums;     /* GPU fusion: [cols] = the column sums of dropout(dx) as stored */
    float *amax;              /* see fp8.h. Forward: of y. Backward: of d_branch, or of dx if that is NULL */
} mg_add_norm_args;

MG_COST mg_add_norm_forward_cost(const mg_add_norm_args *a) {
    return mg_memory_bound("add + norm", 1 + !!a->residual + !!a->branch + !!a->weight, a->dtype, a->rows, a->cols);
}
MG_COST mg_add_norm_backward_cost(const mg_add_norm_args *a) {
    const int passes = 1 + 2 * !!a->dy + !!a->dx_skip + !!a->d_residual + !!a->d_branch;
    return mg_memory_bound("add + norm backward", passes, a->dtype, a->rows, a->cols);
}

/* QK norm: the same norm over each query and key head of x [groups, heads_per_group + 2, head_size], where `groups`
 * counts the query groups of all tokens. Value heads are copied. Index 0 of each pair is for queries and 1 for keys.
 * Backward recomputes the statistics. */
typedef struct {
    mg_dtype dtype;
    int64_t groups;
    int heads_per_group, head_size;
    bool rms;
    float eps, gain_offset;
    const void *x, *weight[2], *bias[2], *dy;
    void *y, *dx;
    float *d_weight[2], *d_bias[2]; /* accumulated into */
} mg_head_norm_args;

MG_COST mg_head_norm_forward_cost(const mg_head_norm_args *a) {
    return mg_memory_bound("QK norm", 2, a->dtype, a->groups * (a->heads_per_group + 2), a->head_size);
}
MG_COST mg_head_norm_backward_cost(const mg_head_norm_args *a) {
    return mg_memory_bound("QK norm backward", 3, a->dtype, a->groups * (a->heads_per_group + 2), a->head_size);
}

/* ---- Activations ---- */

/* y [rows, cols] = f(x), or with x [rows, 2 * cols], f(one half) * the other, by the formulas of activation.h.
 * Backward works in place: x becomes its gradient, and y, which arrives holding y's gradient, the forward value. */
typedef struct {
    mg_dtype dtype;
    mg_activation function;
    mg_gate gate;
    int64_t rows, cols;
    void *x, *y;
    bool skips_value; /* backward: the caller has cached the forward value, so y need not be written */
    float *dx_sums;   /* GPU fusion: the column sums of x's gradient as stored */
    float *amax;      /* see fp8.h. Forward: of y. Backward: of x's gradient */
} mg_activation_args;

MG_COST mg_activation_forward_cost(const mg_activation_args *a) {
    return mg_memory_bound("activation", a->gate ? 3 : 2, a->dtype, a->rows, a->cols);
}
MG_COST mg_activation_backward_cost(const mg_activation_args *a) {
    return mg_memory_bound("activation backward", (a->gate ? 6 : 4) - a->skips_value, a->dtype, a->rows, a->cols);
}

/* The activation with the FP8 casts around it, as fp8_activation.h spells out. cols is a multiple of 16. Each output is
 * optional. A cast takes its dtype, shape and input from the activation.
 * Forward reads activation.x. It writes `saved`, activation.y and activation.amax, and casts y.
 * Backward reads `saved` and dy. It writes x's gradient to activation.x, with its amax and dx_sums, writes the
 * recomputed y to activation.y, which may be dy, and casts both. */
typedef struct {
    mg_activation_args activation;
    void *saved; /* x in E4M3, in 1-D blocks. With a gate, each half of a row counts as a row */
    float *saved_scale_inv;
    mg_fp8_cast_args y_cast, dx_cast;
    const void *dy;
} mg_fp8_activation_args;

MG_INLINE int64_t mg_fp8_saved_rows(const mg_activation_args *a) { return a->gate ? 2 * a->rows : a->rows; }
MG_INLINE int64_t mg_fp8_saved_bytes(const mg_activation_args *a) {
    return mg_fp8_padded(mg_fp8_saved_rows(a)) * a->cols;
}
MG_INLINE int64_t mg_fp8_saved_scales(const mg_activation_args *a) {
    return mg_fp8_scale_count(MG_BLOCKS_1D, mg_fp8_saved_rows(a), a->cols);
}

MG_COST mg_fp8_activation_cost(const char *name, const mg_fp8_activation_args *args, bool backward) {
    const mg_activation_args *a = &args->activation;
    const int halves = a->gate ? 2 : 1, of_x = !!args->saved + backward * mg_fp8_outputs(&args->dx_cast);
    mg_kernel_cost cost = mg_memory_bound(name, halves * !!a->x + !!a->y + backward, a->dtype, a->rows, a->cols);
    cost.bytes += mg_bytes_of(MG_E4M3, (halves * of_x + mg_fp8_outputs(&args->y_cast)) * a->rows * a->cols);
    return cost;
}
MG_COST mg_fp8_activation_forward_cost(const mg_fp8_activation_args *a) {
    return mg_fp8_activation_cost("FP8 activation", a, false);
}
MG_COST mg_fp8_activation_backward_cost(const mg_fp8_activation_args *a) {
    return mg_fp8_activation_cost("FP8 activation backward", a, true);
}

/* ---- Cross-entropy loss ---- */

/* A row has `cols` logits, of which those past `vocab_size` are vocabulary padding. Forward writes the log-sum-exp of
 * the others (-inf if there are none), and the label's logit (0 if the label is outside [0, vocab_size)). Backward
 * replaces the row by weight * (exp(logit - lse) - onehot), with zeros in the padding, and all zeros where the weight
 * is 0. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols, vocab_size;
    void *logits;
    const int32_t *labels;
    float *lse, *target_logit;
    const float *weights;
    /* GPU fusion: forward also replaces the row by its gradient at a weight of 1, or by zeros if lse is not finite. */
    bool with_gradient;
    float softcap; /* unless it is 0, a logit x counts as softcap * tanh(x / softcap), and the gradient is x's */
} mg_loss_args;

MG_COST mg_loss_forward_cost(const mg_loss_args *a) {
    return mg_memory_bound("loss", 1 + a->with_gradient, a->dtype, a->rows, a->cols);
}
MG_COST mg_loss_backward_cost(const mg_loss_args *a) {
    return mg_memory_bound("loss backward", 2, a->dtype, a->rows, a->cols);
}

/* GPU fusion: applies the weights that `with_gradient` left out, to a GEMM's other operand or its result. A row of
 * `out` is that of `in` times its weight: zeros if that is 0, else NaN if its lse is not finite. out may be in. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols;
    const void *in;
    void *out;
    const float *weights, *lse;
} mg_scale_rows_args;

MG_COST mg_scale_rows_cost(const mg_scale_rows_args *a) {
    return mg_memory_bound("loss weights", 2, a->dtype, a->rows, a->cols);
}

/* ---- The list ---- */

/* An entry X(name, args) is called as kernels->name(&args). The build fails unless cpu_NAME, cuda_NAME and
 * mg_NAME_cost exist. The dry backend needs nothing. */
#define MG_PORTABLE_KERNELS(X)                         \
    X(map, mg_map_args)                                \
    X(reduce, mg_reduce_args)                          \
    X(argsort, mg_argsort_args)                        \
    X(random_fill, mg_random_args)                     \
    X(gather_rows, mg_gather_args)                     \
    X(scatter_add_rows, mg_scatter_args)               \
    X(gemm, mg_gemm_args)                              \
    X(fp8_amax, mg_fp8_amax_args)                      \
    X(fp8_cast, mg_fp8_cast_args)                      \
    X(fp8_transpose, mg_fp8_transpose_args)            \
    X(fp8_dequantize, mg_fp8_dequantize_args)          \
    X(fp8_gemm, mg_fp8_gemm_args)                      \
    X(add_norm_forward, mg_add_norm_args)              \
    X(add_norm_backward, mg_add_norm_args)             \
    X(head_norm_forward, mg_head_norm_args)            \
    X(head_norm_backward, mg_head_norm_args)           \
    X(activation_forward, mg_activation_args)          \
    X(activation_backward, mg_activation_args)         \
    X(fp8_activation_forward, mg_fp8_activation_args)  \
    X(fp8_activation_backward, mg_fp8_activation_args) \
    X(loss_forward, mg_loss_args)                      \
    X(loss_backward, mg_loss_args)                     \
    X(sum_squares, mg_sum_squares_args)                \
    X(optimizer_step, mg_optimizer_args)               \
    X(convert_state, mg_convert_state_args)            \
    X(rotary, mg_rotary_args)                          \
    X(attention_forward, mg_attention_args)            \
    X(attention_backward, mg_attention_args)           \
    X(append_kv, mg_append_kv_args)                    \
    X(join_keys, mg_latent_keys_args)                  \
    X(split_keys, mg_latent_keys_args)                 \
    X(head_gemm, mg_head_gemm_args)                    \
    X(conv_forward, mg_conv_args)                      \
    X(conv_backward, mg_conv_args)                     \
    X(conv_update, mg_conv_args)                       \
    X(scan_forward, mg_scan_args)                      \
    X(scan_backward, mg_scan_args)                     \
    X(scan_step, mg_scan_args)                         \
    X(gated_norm_forward, mg_gated_norm_args)          \
    X(gated_norm_backward, mg_gated_norm_args)         \
    X(route_forward, mg_route_args)                    \
    X(route_backward, mg_route_args)                   \
    X(balance_forward, mg_balance_args)                \
    X(balance_backward, mg_balance_args)               \
    X(expert_load, mg_expert_load_args)                \
    X(token_noise, mg_token_noise_args)                \
    X(sort_by_expert, mg_expert_sort_args)             \
    X(grouped_gemm, mg_grouped_gemm_args)              \
    X(grouped_wgrad, mg_grouped_wgrad_args)            \
    X(expert_bias_gradient, mg_grouped_wgrad_args)     \
    X(clear_spare_rows, mg_spare_rows_args)            \
    X(pad_expert_rows, mg_pad_rows_args)               \
    X(combine_forward, mg_combine_args)                \
    X(combine_backward, mg_combine_args)               \
    X(sample, mg_sample_args)

/* Ops call these only where `has_fusions` is set, so the CPU does not define them. */
#define MG_GPU_FUSION_KERNELS(X) X(scale_rows, mg_scale_rows_args)

#define MG_KERNELS(X) MG_PORTABLE_KERNELS(X) MG_GPU_FUSION_KERNELS(X)
