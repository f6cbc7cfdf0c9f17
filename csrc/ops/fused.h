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

/* ---- activation.c ---- */

/* function(x), or with a gate, function(one half of each row) times the other half. */
mg_tensor *mg_activate(mg_tensor *x, mg_activation function, mg_gate gate);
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

/* ---- sampling.c ---- */

/* Room on the host for `count` of mg_sampling_params. */
mg_tensor *mg_new_sampling_params(int64_t count);
/* As mg_sample_args says. The result is int32 [rows, 1 + listed, 2], whose last axis is an mg_token_logprob. */
mg_tensor *mg_sample(mg_tensor *logits, mg_tensor *params, int classes, int tokens, int top_logprobs);
