/* The fused ops that the layers are made of. Attention, Mamba and tensor parallelism have headers of their own. */
#pragma once
#include "csrc/core/batch.h"
#include "csrc/core/activation_cache.h"
#include "csrc/comm/group.h"
#include "fp8.h"
#include "lora.h"
#include "tensor_ops.h"

/* A residual add that has not run yet: alpha * residual + dropout(branch). The residual may be NULL. */
typedef struct {
    mg_tensor *residual, *branch;
    float alpha;
    mg_dropout_state dropout;
    bool added_by_gemm; /* a GEMM epilogue has already put the sum in the branch's memory */
} mg_residual_sum;

/* ---- linear.c ---- */

typedef struct {
    mg_tensor *weight, *bias;  /* [out, in], and [out] or NULL */
    bool skips_bias;           /* another tensor-parallel rank adds the bias; this one still gets its gradient */
    mg_residual_sum *sum;      /* optional: a residual add without dropout, which the GEMM's epilogue may do */
    mg_fp8_state *fp8;         /* optional: the three GEMMs run in FP8 */
    mg_fp8_operand input_cast; /* optional: the input's `q`, from the kernel that computed it. Only its shape is read */
    mg_lora lora;              /* optional */
} mg_linear_params;

/* x W^T + b. */
mg_tensor *mg_linear(mg_tensor *x, mg_linear_params params);
/* The LM head's x W^T, with the weight's gradient scaled. */
mg_tensor *mg_lm_head_logits(mg_tensor *x, mg_tensor *weight, float weight_grad_scale);
/* The checks of mg_linear, and x W^T outside the autograd graph. */
int mg_check_linear(const char *op, const mg_tensor *x, mg_linear_params params);
mg_tensor *mg_linear_forward(const char *op, mg_tensor *x, mg_tensor *weight);

/* The rest is for ops that end in a linear layer. Their node's inputs 1 and 2 are the weight and the bias, it saves the
 * weight as tensor 1, and its attributes begin with this struct, zeroed. */
typedef struct {
    mg_cached_activation input;     /* the GEMM's input, if the backward pass can do without it; in FP8, x's bytes */
    mg_tensor *dy, *sums, *dy_amax; /* an output gradient, and what the kernel that wrote it found of it */
    mg_fp8_state *fp8;
    mg_fp8_tensor x, grad; /* what the node keeps of the casts of the input and of dy */
    mg_lora_settings lora;
    mg_tensor *d_lora_hidden;
} mg_linear_state;
/* mg_record for such a node. `cached` is the tensor to cache if memory allows, or NULL. */
mg_tensor *mg_record_linear(mg_tensor *y, const mg_op *op, const mg_tensor *cached);
/* Runs the GEMM on `input`, and records it. In FP8, the input's cast takes its place as `cached` or saved tensor 0. */
mg_tensor *mg_run_linear(mg_op op, mg_tensor *input, mg_linear_params params, const mg_tensor *cached);
/* For an op that saves {x, weight}: mg_save_norm_input, or if no gradient needs x, makes the op not save it. */
const mg_tensor *mg_save_linear_input(mg_op *op, mg_linear_params params);
/* The input's gradient. */
mg_tensor *mg_linear_dgrad(mg_node *node);
/* Whether mg_linear_wgrad will read x. Without an adapter, it does not if the weight is frozen, or the node has kept
 * x's FP8 cast. */
bool mg_wgrad_needs_input(mg_node *node);
/* Accumulates the gradients of the weight, the bias and the adapter. */
int mg_linear_wgrad(mg_node *node, mg_tensor *dy, mg_tensor *x, float weight_grad_scale);
/* For a kernel that is about to write `grad`, the gradient of one of the node's inputs. If that input is the output of
 * a linear layer, the kernel must write grad's column sums to *sums for the bias, and its amax to *amax for FP8. Each
 * is NULL if it is not wanted. */
int mg_fuse_with_linear_backward(const mg_node *node, int input, const mg_tensor *grad, float **sums, float **amax);
/* Call it after that, if the input has no other use and the kernel can cast. It may set outputs in *cast. Then the
 * kernel must write those, and may leave `grad` unwritten if *needs_values is false. */
int mg_fuse_gradient_cast(const mg_node *node, int input, const mg_tensor *grad, mg_fp8_cast_args *cast,
                          bool *needs_values);

/* ---- activation.c ---- */

/* function(x), or with a gate, function(one half of each row) times the other half. */
mg_tensor *mg_activate(mg_tensor *x, mg_activation function, mg_gate gate);
/* linear(activation(x)). Saves x, and caches the activation's output only if memory allows. If the weight's
 * gradient is computed in FP8, it saves x in FP8 and caches nothing, and x must have no other use. */
mg_tensor *mg_activation_linear(mg_tensor *x, mg_activation function, mg_gate gate, mg_linear_params params);

/* ---- norm.c ---- */

typedef struct {
    mg_tensor *weight, *bias; /* the bias may be NULL */
    bool rms;
    float eps, gain_offset;
    bool finds_amax; /* of the output, for the FP8 layer that reads it */
} mg_norm;

int mg_check_residual_sum(const mg_residual_sum *sum);
mg_tensor *mg_add_dropout(const mg_residual_sum *sum);
/* The norm of x, or if x is NULL, of `sum`. *passthrough is a second output that equals the norm's input, for the
 * residual connection: the norm's backward kernel adds its gradient to dx. */
mg_tensor *mg_normalize(mg_tensor *x, const mg_residual_sum *sum, const mg_norm *norm, mg_tensor **passthrough);
/* For a linear op that saves {x, weight}. If x is the output of a norm whose weights are in the same bucket, this makes
 * the op save the norm's input instead, which is saved anyway, and returns x as the tensor to cache: x is a sixth of a
 * GPT layer's activation memory. Otherwise it returns NULL. mg_linear_input returns x, recomputed if need be. */
const mg_tensor *mg_save_norm_input(mg_op *op);
mg_tensor *mg_linear_input(const mg_node *node);

/* ---- loss.c: cross-entropy, with one fp32 loss for each row ---- */

/* This rank's shard of the vocabulary: its first `count` logits are those of the ids from `first` on. The other ranks
 * of the tensor-parallel group have the rest. */
typedef struct {
    int64_t count, first;
    const mg_group *group;
} mg_vocab_range;

/* `labels` come from mg_checked_indices. */
mg_tensor *mg_cross_entropy(mg_tensor *logits, mg_tensor *labels, mg_vocab_range vocab);

typedef struct {
    mg_tensor *weight;
    float weight_grad_scale;
    bool recomputes; /* the backward pass recomputes the logits instead of saving them */
    float softcap;   /* as in mg_loss_args */
} mg_lm_head;
int mg_check_softcap(const char *op, float softcap);
/* The LM head x W^T fused with cross-entropy. The logits' gradient overwrites the logits. */
mg_tensor *mg_lm_head_loss(mg_tensor *x, mg_lm_head head, mg_tensor *labels, mg_vocab_range vocab);

/* ---- sampling.c ---- */

/* Allocates `count` mg_sampling_params on the host. */
mg_tensor *mg_new_sampling_params(int64_t count);
/* See mg_sample_args. The result is int32 [rows, 1 + top_logprobs, 2], whose last axis is an mg_token_logprob. */
mg_tensor *mg_sample(mg_tensor *logits, mg_tensor *params, int softmax_vocab_size, int sampled_vocab_size,
                     int top_logprobs);
