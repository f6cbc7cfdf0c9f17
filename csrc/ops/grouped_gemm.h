/* The grouped GEMMs on tensors, in their dtype or in FP8, outside the autograd graph. */
#pragma once
#include "fp8.h"

/* One of the experts' linear layers. */
typedef struct {
    mg_tensor *weight, *bias; /* [experts, out, in], and [experts, out] or NULL */
    mg_fp8_state *fp8;        /* optional: its three GEMMs run in FP8 */
} mg_grouped_linear;

/* An input of such a layer, or its output's gradient. */
typedef struct {
    mg_tensor *values;
    bool is_gathered; /* it has a row for each token, not for each slot */
    mg_tensor *amax;  /* under current scaling, from its first cast on */
} mg_grouped_operand;

int mg_check_grouped_fp8(const char *op, const mg_fp8_state *fp8, const mg_tensor *weight);

/* With args.trans_b the layer's output, without its bias, and otherwise its input's gradient. `args` comes with its
 * rows and its epilogue. */
mg_tensor *mg_grouped_gemm(const mg_grouped_linear *layer, mg_grouped_operand *a, mg_grouped_gemm_args args);
/* Writes the weight's gradient, or adds to it. There is at least one token. */
int mg_grouped_wgrad(mg_tensor *d_weight, bool accumulate, const mg_fp8_state *fp8, const mg_expert_rows *rows,
                     const mg_grouped_operand *dy, const mg_grouped_operand *x);
