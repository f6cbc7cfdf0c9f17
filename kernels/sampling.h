/* The kernel that samples each row's next token from its logits: greedy, or by temperature, top-k and top-p. */
#pragma once
#include "common.h"

/* How one row's token is chosen:
 *   1. If `forced` is not negative, it is the token. Otherwise the token is never `banned`.
 *   2. With a top_k of 1, the token is the most likely one, and of equal ones the lowest id.
 *   3. Otherwise each token gets a weight, by mg_integer_weight. The top_k largest stay (all, if top_k is 0); of those,
 *      the fewest that hold more than top_p of their total (all, if top_p is 1); and any that tie with the smallest.
 *   4. The token is the one at which the cumulative weight of those, from id 0 on, passes `draw` of their total. */
typedef struct {
    double draw; /* uniform in [0, 1) */
    float inverse_temperature, top_p;
    int32_t top_k, forced, banned, padding;
} mg_sampling_params;

typedef struct {
    int32_t token; /* -1 if the logits give no distribution */
    float logprob;
} mg_token_logprob;

/* The softmax covers the first `softmax_vocab_size` logits of a row, but only the first `sampled_vocab_size` can be
 * sampled or listed. Log-probabilities are those of that softmax, before temperature, top-k and top-p. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols;
    int softmax_vocab_size, sampled_vocab_size, top_logprobs;
    const void *logits;
    const mg_sampling_params *params;
    mg_token_logprob *results; /* [rows, 1 + top_logprobs]: the sampled token, then the most likely ones in order */
} mg_sample_args;

MG_COST mg_sample_cost(const mg_sample_args *a) {
    return mg_memory_bound("sample", 1, a->dtype, a->rows, a->softmax_vocab_size);
}

/* Weights are integers so that their sums are exact in any order. The most likely token has MG_MAX_WEIGHT. */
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

/* fraction * total, rounded down, and less than the total. */
MG_INLINE int64_t mg_fraction_of(double fraction, int64_t total) {
    return mg_min((int64_t)(fraction * (double)total), total - 1);
}
