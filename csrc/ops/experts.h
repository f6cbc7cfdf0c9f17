/* The experts of a mixture-of-experts layer, after routing. */
#pragma once
#include "fused.h"
#include "grouped_gemm.h"

typedef struct {
    mg_grouped_linear fc1, fc2; /* weights [experts, f, d], or 2 * f rows with a gate; and [experts, d, f] */
    mg_activation function;
    mg_gate gate;
    int first_expert;      /* the id of the first of them */
    bool weights_on_input; /* the weight scales the expert's input instead of its output; needs top_k = 1 */
    int64_t max_rows;      /* unless negative, a promise that no more ids name these experts, which saves memory */
} mg_experts_params;

/* y[t] = the sum over j of weights[t, j] * the MLP number ids[t, j] of x[t]. x is [tokens, d], ids are int32
 * [tokens, top_k], and weights fp32 of that shape. An id that is negative, or not among these experts, adds nothing,
 * and its weight's gradient is 0. Never waits for the device, and its memory depends only on the shapes. */
mg_tensor *mg_experts(mg_tensor *x, mg_tensor *ids, mg_tensor *weights, const mg_experts_params *params);
