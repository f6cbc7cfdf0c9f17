/* The kernels that only decoding needs, a part of the table in kernels.h. */
#pragma once
#include "kernels.h"

/* In a linear layer's product of up to this many rows, a row's bits depend neither on the others nor on their number.
 */
enum { MG_SKINNY_GEMM_ROWS = 16 };
MG_INLINE bool mg_is_skinny_gemm(const mg_gemm_args *a) {
    return a->m <= MG_SKINNY_GEMM_ROWS && a->batch == 1 && !a->trans_a && a->trans_b && !a->accumulate && !a->addend &&
           a->out_dtype == a->dtype;
}

/* cache[end[t] - 1] = the keys and values of token t. In `from`, a group's key and value lie side by side. */
typedef struct {
    mg_dtype dtype;
    int64_t tokens;
    int groups, head_size;
    mg_head_view from;
    const int32_t *end;
    void *cache; /* [slots, groups, 2, head_size] */
} mg_append_kv_args;

/* How one row's token is found. It is `forced`, unless that is negative. Otherwise it is not `banned`, and with a
 * top_k of 1 it is the first of the likeliest. Otherwise each token has a weight, by mg_integer_weight, and these are
 * kept: the top_k heaviest, unless that is 0; of those, the fewest that hold more than top_p of their weight, unless
 * that is 1; and any that tie with the lightest one kept. The token is the kept one in whose share of the weight,
 * counted from id 0, `draw` falls. */
typedef struct {
    double draw; /* in [0, 1) */
    float inverse_temperature, top_p;
    int32_t top_k, forced, banned, padding;
} mg_sampling_params;

typedef struct {
    int32_t token; /* -1 if the logits give no distribution */
    float logprob;
} mg_token_logprob;

/* The softmax covers the first `classes` logits of a row, but only the first `tokens` are ever chosen or listed.
 * Log-probabilities are those of that softmax, whatever the rule. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols;
    int classes, tokens, top_logprobs;
    const void *logits;
    const mg_sampling_params *params;
    mg_token_logprob *results; /* [rows, 1 + listed]: the chosen token, then the likeliest in order */
} mg_sample_args;

/* Weights are integers so that their sums are exact in any order. The likeliest token's is the largest. */
enum { MG_MAX_WEIGHT = 1 << 30 };
MG_INLINE int32_t mg_integer_weight(float relative_probability) {
    return (int32_t)(relative_probability * MG_MAX_WEIGHT);
}

/* A number that orders tokens by their logits, and equal ones by the lower id. It is below INT64_MAX. */
MG_INLINE int64_t mg_sort_key(int32_t logit_bits, int token) {
    const int32_t sign = logit_bits >> 31, ordered = ((logit_bits & INT32_MAX) ^ sign) - sign;
    return (int64_t)ordered * ((int64_t)1 << 32) + (INT32_MAX - token);
}
MG_INLINE int mg_token_of(int64_t sort_key) { return INT32_MAX - (int)(sort_key & INT32_MAX); }

/* The whole part of fraction * total, and less than the total. */
MG_INLINE int64_t mg_fraction_of(double fraction, int64_t total) {
    return mg_min((int64_t)(fraction * (double)total), total - 1);
}

typedef struct mg_decoding_kernels {
    int (*append_kv)(const mg_append_kv_args *);
    int (*sample)(const mg_sample_args *);
} mg_decoding_kernels;
