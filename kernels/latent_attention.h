/* The kernels of multi-latent attention (MLA), around those of attention.h. */
#pragma once
#include "attention.h"

/* A head's key is its own `nope_size` channels, which RoPE leaves alone, and then `rope_size` that all heads share.
 *   join_keys:   k = [the first nope_size channels of kv | shared]
 *   split_keys:  its gradient. Those channels of kv are copied from k, and shared = the sum over heads of the rest. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens;
    int heads, nope_size, rope_size, v_size;
    void *kv;     /* [tokens, heads, nope_size + v_size] */
    void *shared; /* [tokens, rope_size] */
    void *k;      /* [tokens, heads, nope_size + rope_size] */
} mg_latent_keys_args;

MG_COST mg_latent_keys_cost(const char *name, const mg_latent_keys_args *a) {
    return mg_memory_bound(name, 1, a->dtype, a->tokens,
                           (int64_t)a->heads * (2 * a->nope_size + a->rope_size) + a->rope_size);
}
MG_COST mg_join_keys_cost(const mg_latent_keys_args *a) { return mg_latent_keys_cost("MLA keys", a); }
MG_COST mg_split_keys_cost(const mg_latent_keys_args *a) { return mg_latent_keys_cost("MLA keys backward", a); }

/* For each token and head, y = x W, or x W^T if `transposed`, where the head's W [rows, cols] starts at
 * weight + head * weight_head. x and y have one group. Decoding applies the absorbed weights with this and not with a
 * batched GEMM, because it is batch-invariant: a token's bits depend neither on the other tokens nor on their number.
 */
typedef struct {
    mg_dtype dtype;
    int64_t tokens, weight_head;
    int heads, rows, cols;
    bool transposed;
    const void *weight;
    mg_head_view x, y;
} mg_head_gemm_args;

MG_COST mg_head_gemm_cost(const mg_head_gemm_args *a) {
    const int64_t weights = (int64_t)a->heads * a->rows * a->cols;
    const mg_kernel_cost cost = {"MLA absorbed GEMM",
                                 2 * (double)a->tokens * (double)weights,
                                 mg_bytes_of(a->dtype, weights + a->tokens * a->heads * (a->rows + a->cols)),
                                 {a->tokens * a->heads, a->rows, a->cols}};
    return cost;
}
