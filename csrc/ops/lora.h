/* LoRA inside a linear layer's op: y += scale * dropout(x) A^T B^T, by thin GEMMs that accumulate into y and dx.
 *
 * A fused weight has several parts, such as q, k and v. Each adapted part has `rank` rows of A and a dropout mask of
 * its own. B has one row for each adapted row of the weight, in the weight's order. */
#pragma once
#include "csrc/core/random.h"
#include "tensor_ops.h"

enum { MG_MAX_LORA_PARTS = 3 };

/* The weight's rows are `groups` equal blocks. Part i is `rows` rows of each block, from row `first` on. */
typedef struct {
    int parts;
    int64_t groups;
    struct {
        int64_t first, rows;
    } part[MG_MAX_LORA_PARTS];
    float scale;
    mg_dropout_state dropout;
    int64_t first_channel; /* the global number of x's first column, which selects its dropout mask */
} mg_lora_settings;

typedef struct {
    mg_tensor *a, *b; /* [parts * rank, in] and [adapted rows, rank]; NULL for a layer without an adapter */
    mg_lora_settings settings;
} mg_lora;

/* The last inputs and saved tensors of a linear layer's node. */
enum { MG_LORA_A = MG_MAX_OP_INPUTS - 2, MG_LORA_B };
enum { MG_SAVED_LORA_A = MG_MAX_SAVED - 4, MG_SAVED_LORA_B, MG_SAVED_LORA_HIDDEN, MG_SAVED_LORA_COORDS };

int mg_check_lora(const mg_lora *lora, const mg_tensor *x, const mg_tensor *weight);
/* Adds the adapter's output to y, and its inputs and saved tensors to `op`. */
int mg_lora_forward(const mg_lora *lora, mg_tensor *x, mg_tensor *y, mg_op *op);

static inline bool mg_has_lora(const mg_node *node) { return node->saved[MG_SAVED_LORA_A] != NULL; }
/* The gradient of dropout(x) A^T, which the other two need. */
mg_tensor *mg_lora_hidden_grad(const mg_node *node, const mg_lora_settings *settings);
/* Adds the adapter's term to the input's gradient. */
int mg_lora_dgrad(const mg_node *node, const mg_lora_settings *settings, const mg_tensor *d_hidden, mg_tensor *dx);
/* Accumulates the gradients of A and B. */
int mg_lora_wgrad(mg_node *node, const mg_lora_settings *settings, const mg_tensor *d_hidden, mg_tensor *x);
