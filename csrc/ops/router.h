/* The router of a mixture of experts. kernels/router.h has the formulas. */
#pragma once
#include "fused.h"

/* x W^T + b in fp32, whatever the dtype of the three. The bias may be NULL. */
mg_tensor *mg_router_logits(mg_tensor *x, mg_tensor *weight, mg_tensor *bias);
/* Returns the weights [tokens, topk] of each token's experts, and sets *ids. `expert_bias` may be NULL. */
mg_tensor *mg_route(mg_tensor *logits, mg_tensor *expert_bias, mg_routing routing, mg_tensor **ids);

/* See mg_balance_args. `counts` has no gradient. */
typedef struct {
    mg_tensor *sums, *counts, *lse;
} mg_balance_terms;
int mg_balance(mg_tensor *logits, const mg_batch *batch, mg_score_function score, int topk, mg_balance_terms *terms);

/* Adds to counts, int64 [experts + 1], in place: see mg_expert_load_args. */
int mg_add_expert_load(mg_tensor *counts, mg_tensor *ids);
/* fp32 [rows, cols], with a row for each of `keys.coords`: see mg_token_noise_args. */
mg_tensor *mg_token_noise(mg_dropout_state keys, int64_t cols, bool normal, float shift, float scale);
