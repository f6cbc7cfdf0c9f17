/* The coarse ops that the layers are made of. */
#pragma once
#include "csrc/core/batch.h"
#include "csrc/core/activation_cache.h"
#include "csrc/comm/group.h"
#include "tensor_ops.h"

/* alpha * residual + dropout(branch); the residual may be NULL. */
typedef struct {
    mg_tensor *residual, *branch;
    float alpha;
    mg_dropout_state dropout;
    bool added_by_gemm; /* the branch's GEMM has added the residual: its memory holds the sum, though its node is its
                           own */
} mg_residual_sum;

/* ---- linear.c ---- */

typedef struct {
    mg_tensor *weight, *bias; /* [out, in], and [out] or NULL */
    bool skips_bias;          /* another tensor rank adds the bias; this one still finds its gradient */
    mg_residual_sum *sum; /* NULL, or one without dropout that the result is the branch of. The GEMM may add it up */
} mg_linear_params;

/* x W^T + b. */
mg_tensor *mg_linear(mg_tensor *x, mg_linear_params params);
/* x W^T, with the weight's gradient scaled. */
mg_tensor *mg_lm_head_logits(mg_tensor *x, mg_tensor *weight, float weight_grad_scale);
/* The halves of mg_linear, for ops that fuse with it. Their node's inputs 1 and 2 are the weight and the bias. */
int mg_check_linear(const char *op, const mg_tensor *x, mg_linear_params params);
mg_tensor *mg_linear_forward(const char *op, mg_tensor *x, mg_linear_params params);
mg_tensor *mg_linear_dgrad(mg_tensor *dy, mg_tensor *weight);
int mg_linear_wgrad(mg_node *node, mg_tensor *dy, mg_tensor *x, float weight_grad_scale);

/* The attributes of a linear layer's node begin with this, zeroed. */
typedef struct {
    mg_cached_activation input; /* the GEMM's, where the backward pass could also compute it again */
    mg_tensor *dy, *sums;       /* a gradient that was sent to the node, and its column sums */
} mg_linear_state;
/* mg_record for such a node. `input` is the tensor to keep if memory allows, or NULL. */
mg_tensor *mg_record_linear(mg_tensor *y, const mg_op *op, const mg_tensor *input);
/* For a kernel that is about to write `grad`, the gradient of one of the node's inputs. If that input is the result of
 * a linear layer with a bias, *sums is where the kernel is to put grad's column sums, and otherwise NULL. */
int mg_bias_gradient_sums(const mg_node *node, int input, const mg_tensor *grad, float **sums);

/* ---- tp_mappings.c ---- */

/* How a tensor moves among a group. The last three join or cut its first axis. */
typedef enum {
    MG_MAP_IDENTITY,
    MG_MAP_ALL_REDUCE,
    MG_MAP_ALL_GATHER,
    MG_MAP_SCATTER,
    MG_MAP_REDUCE_SCATTER
} mg_mapping;
/* Moves x one way and its gradient the other. Joining keeps the first `rows`, or all if that is negative. */
mg_tensor *mg_apply_mapping(mg_tensor *x, const mg_group *group, mg_mapping forward, mg_mapping backward, int64_t rows);

/* The ranks that split a layer. With `sequence_parallel`, each holds a slice of the tokens between layers. */
typedef struct {
    const mg_group *group;
    bool sequence_parallel;
} mg_tensor_parallel;
/* From between the layers to all `tokens` on every rank; and from each rank's partial sum back. */
mg_tensor *mg_enter_tp_region(mg_tensor *x, mg_tensor_parallel tp, int64_t tokens);
mg_tensor *mg_leave_tp_region(mg_tensor *x, mg_tensor_parallel tp);
/* mg_linear after mg_enter_tp_region, keeping only this rank's slice of x. */
mg_tensor *mg_column_linear(mg_tensor *x, mg_linear_params params, mg_tensor_parallel tp, int64_t tokens);

/* ---- mlp.c ---- */

/* linear(activation(x)). Saves x, and keeps the activation's output only if memory allows. */
mg_tensor *mg_activation_linear(mg_tensor *x, mg_activation function, mg_gate gate, mg_linear_params params);

/* ---- norm.c ---- */

typedef struct {
    mg_tensor *weight, *bias; /* the bias may be NULL */
    bool rms;
    float eps, gain_offset;
} mg_norm;

int mg_check_residual_sum(const mg_residual_sum *sum);
mg_tensor *mg_add_dropout(const mg_residual_sum *sum);
/* The norm of x, or if x is NULL, of `sum`. *through receives that input again: a gradient that reaches it there is
 * added by the norm's backward kernel. */
mg_tensor *mg_normalize(mg_tensor *x, const mg_residual_sum *sum, const mg_norm *norm, mg_tensor **passthrough);
/* mg_record_linear for an op that saves {x, weight}. If x comes straight from a norm whose weights are in the same
 * unit, saves what that norm saves anyway instead, and keeps x only if memory allows: it is a sixth of a GPT layer's
 * memory. mg_linear_input gives x either way. */
mg_tensor *mg_record_after_norm(mg_tensor *y, mg_op op);
mg_tensor *mg_linear_input(const mg_node *node);

/* ---- Attention: a row of qkv is [groups, heads_per_group + 2, head_size], each group's queries, key and value ---- */

typedef struct {
    int groups, heads_per_group, head_size;
    int first_head; /* the global number of this rank's first query head */
} mg_head_layout;

static inline int64_t mg_qkv_width(mg_head_layout heads) {
    return (int64_t)heads.groups * (heads.heads_per_group + 2) * heads.head_size;
}
/* The heads of each group from number `first` on: 0 for the queries, heads_per_group for the key, and so on. */
static inline mg_head_view mg_qkv_view(const mg_tensor *qkv, mg_head_layout heads, int first) {
    const int64_t size = heads.head_size;
    return (mg_head_view){mg_data_at(qkv, first * size), mg_cols(qkv), (heads.heads_per_group + 2) * size, size};
}

/* head_norm.c: norms[0] over each query head, norms[1] over each key head. */
mg_tensor *mg_head_norm(mg_tensor *qkv, mg_head_layout heads, const mg_norm norms[2]);

/* rotary.c. Each of the batch's first `axes` rows of positions turns its own 2 * pairs channels. */
typedef struct {
    mg_tensor *frequencies; /* on the host: `pairs` doubles, kept as int64 */
    mg_tensor *table;       /* as in mg_rotary_args; grows with the positions seen */
    int axes;
    bool interleaved;
} mg_rotary;
/* Rotates the queries and keys, in place if nothing else holds qkv. The result is outside the graph. */
mg_tensor *mg_apply_rotary(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch);

/* attention.c. Both ops give [tokens, heads * head_size]. */
int mg_check_heads(mg_head_layout heads);
mg_tensor *mg_attention(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_dropout_state dropout);
/* Outside the graph, query t of qkv attends to the slots [runs[0, t], runs[1, t]) of a cache of keys and values
 * [slots, groups, 2, head_size], whose unused slots must be finite too. `runs` is int32, on the host, and
 * `device_ranges` its copy. mg_check_cache must have passed them. */
mg_tensor *mg_attend_cache(mg_tensor *qkv, mg_head_layout heads, mg_tensor *cache, mg_tensor *runs,
                           mg_tensor *device_ranges);
int mg_check_cache(const mg_tensor *qkv, mg_head_layout heads, const mg_tensor *cache, const mg_tensor *runs);

/* ---- loss.c: fp32 losses, one a row ---- */

/* This rank's first `count` logits are those of the classes from `first` on. The group has the others. */
typedef struct {
    int64_t count, first;
    const mg_group *group;
} mg_vocab_range;

/* `labels` come from mg_checked_indices. */
mg_tensor *mg_cross_entropy(mg_tensor *logits, mg_tensor *labels, mg_vocab_range classes);

typedef struct {
    mg_tensor *weight;
    float weight_grad_scale;
    bool recomputes; /* keeps no logits */
} mg_lm_head;
/* The same for the logits x W^T, whose one buffer becomes their gradient. */
mg_tensor *mg_lm_head_loss(mg_tensor *x, mg_lm_head head, mg_tensor *labels, mg_vocab_range classes);
