/* The router of a mixture of experts: top-k routing, the sums behind its balance losses, the experts' load, and noise.
 * Logits, scores and weights are fp32. */
#pragma once
#include <string.h>

#include "random.h"
#include "sampling.h"

enum { MG_MAX_ROUTER_EXPERTS = 2048 };

#define MG_SCORE_FUNCTIONS(X) X(MG_SCORE_SOFTMAX) X(MG_SCORE_SIGMOID) X(MG_SCORE_SQRTSOFTPLUS)
typedef enum { MG_SCORE_FUNCTIONS(MG_ENUM_MEMBER) } mg_score_function;

/* How a token's experts are chosen and weighted, from its logits z and its scores s = score(z):
 *   1. An expert's rank is s + bias. Under a normalized softmax it is z.
 *   2. With more than one group, the experts are cut into equal runs. A group's rank is the sum of its experts'
 *      `group_score_topk` best, and only the experts of the `group_topk` best groups stay.
 *   3. The `topk` best experts are chosen, best first. Of equal ranks the lower index wins.
 *   4. Their weights are scale * s, with `normalize` divided by the sum of the chosen s.
 *   5. With a `capacity`, an expert keeps that many tokens: those with the largest weights, or with
 *      `drops_by_position` the first. A dropped choice gets the id -1 and the weight 0. */
typedef struct {
    mg_score_function score;
    int topk, groups, group_topk, group_score_topk;
    bool normalize, drops_by_position;
    float scale;
    int64_t capacity; /* 0: no limit */
} mg_routing;

/* `chosen` has the ids before step 5. Without a capacity it is `ids` itself. Backward overwrites d_logits. */
typedef struct {
    mg_routing routing;
    int64_t tokens;
    int experts;
    const float *logits, *bias; /* [tokens, experts], and [experts] or NULL */
    int32_t *chosen, *ids;      /* [tokens, topk], like the weights */
    float *weights;
    const float *d_weights;
    float *d_logits;
} mg_route_args;

MG_COST mg_route_forward_cost(const mg_route_args *a) {
    return mg_memory_bound("route", 1, MG_F32, a->tokens, a->experts);
}
MG_COST mg_route_backward_cost(const mg_route_args *a) {
    return mg_memory_bound("route backward", 2, MG_F32, a->tokens, a->experts);
}

/* What the balance losses and the z loss are made of. For each sample, `sums` adds up its tokens' s / sum(s), and
 * `counts` their top-k experts by logit alone. `lse` is each token's log-sum-exp of its logits. Backward overwrites
 * d_logits; either of its inputs may be NULL. */
typedef struct {
    mg_score_function score;
    int experts, topk;
    int64_t tokens, samples, columns;
    const int32_t *offsets; /* [samples + 1]: each sample's first token. NULL: each has `columns` tokens */
    const float *logits;
    float *sums, *counts, *lse; /* [samples, experts] twice, and [tokens] */
    const float *d_sums, *d_lse;
    float *d_logits;
} mg_balance_args;

MG_COST mg_balance_forward_cost(const mg_balance_args *a) {
    return mg_memory_bound("router losses", 1, MG_F32, a->tokens, a->experts);
}
MG_COST mg_balance_backward_cost(const mg_balance_args *a) {
    return mg_memory_bound("router losses backward", 2, MG_F32, a->tokens, a->experts);
}

/* counts[e] += how many of the ids are e. counts[experts] takes those that name no expert. */
typedef struct {
    int64_t n;
    int experts;
    const int32_t *ids;
    int64_t *counts;
} mg_expert_load_args;

MG_COST mg_expert_load_cost(const mg_expert_load_args *a) { return mg_memory_bound("expert load", 1, MG_I32, a->n, 1); }

/* out [rows, cols] = shift + scale * a standard normal or a uniform draw, keyed like the rows of a dropout mask. */
typedef struct {
    bool normal;
    float shift, scale;
    mg_dropout keys;
    int64_t rows, cols;
    float *out;
} mg_token_noise_args;

MG_COST mg_token_noise_cost(const mg_token_noise_args *a) {
    return mg_memory_bound("router noise", 1, MG_F32, a->rows, a->cols);
}

/* ---- The formulas that the backends share ---- */

/* Keeps a sum of scores that have all underflowed from dividing by 0. */
#define MG_SCORE_EPSILON 1e-20f

/* `shift` is subtracted from a softmax's logit. The other functions ignore it. */
MG_INLINE float mg_score(mg_score_function function, float z, float shift) {
    if (function == MG_SCORE_SOFTMAX)
        return expf(z - shift);
    return function == MG_SCORE_SIGMOID ? 1.f / (1.f + expf(-z)) : sqrtf(z > 20.f ? z : log1pf(expf(z)));
}

/* The derivative of s = mg_score(function, z, shift) by z. */
MG_INLINE float mg_score_slope(mg_score_function function, float z, float s) {
    if (function == MG_SCORE_SOFTMAX)
        return s;
    return function == MG_SCORE_SIGMOID ? s * (1.f - s) : s == 0 ? 0.f : 0.5f / (s * (1.f + expf(-z)));
}

MG_INLINE bool mg_is_pre_softmax(const mg_routing *r) { return r->score == MG_SCORE_SOFTMAX && !r->normalize; }

/* Step 1. `lse` is the log-sum-exp of the token's logits, and is read only by a softmax that is not normalized. */
MG_INLINE float mg_expert_rank(const mg_route_args *a, const float *z, int expert, float lse) {
    const bool by_logit = a->routing.score == MG_SCORE_SOFTMAX && a->routing.normalize;
    return (by_logit ? z[expert] : mg_score(a->routing.score, z[expert], lse)) + (a->bias ? a->bias[expert] : 0.f);
}

/* Orders all floats, NaN included, and equal ones by the lower index, which mg_token_of returns. */
MG_INLINE int64_t mg_rank_key(float value, int index) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return mg_sort_key(bits, index);
}

/* The largest key below `limit` of values[first], values[first + step] and so on, or INT64_MIN. */
MG_INLINE int64_t mg_best_below(const float *values, int first, int end, int step, int64_t limit) {
    int64_t best = INT64_MIN;
    for (int i = first; i < end; i += step) {
        const int64_t key = mg_rank_key(values[i], i);
        best = key < limit && key > best ? key : best;
    }
    return best;
}

/* Step 2: the rank of the group of `size` experts whose ranks start at `ranks`. */
MG_INLINE float mg_group_rank_sum(const mg_routing *r, const float *ranks, int size) {
    float sum = 0;
    int64_t key = INT64_MAX;
    for (int i = 0; i < r->group_score_topk; i++) {
        key = mg_best_below(ranks, 0, size, 1, key);
        sum += ranks[mg_token_of(key)];
    }
    return sum;
}

/* Step 5: an expert keeps the choices with the largest keys. `slot` is the index in [tokens, topk]. */
MG_INLINE int64_t mg_keep_key(const mg_route_args *a, int64_t slot) {
    return mg_rank_key(a->routing.drops_by_position ? 0.f : a->weights[slot], (int)slot);
}

/* The gradient of the choice's unscaled weight. */
MG_INLINE float mg_weight_gradient(const mg_route_args *a, int64_t slot) {
    return a->ids[slot] < 0 ? 0.f : a->routing.scale * a->d_weights[slot];
}

MG_INLINE int64_t mg_first_token(const mg_balance_args *a, int64_t sample) {
    return a->offsets ? a->offsets[sample] : sample * a->columns;
}

MG_INLINE float mg_noise_at(const mg_token_noise_args *a, uint64_t row_key, int64_t column) {
    return a->shift + a->scale * (a->normal ? mg_normal(row_key, column) : mg_uniform(row_key, column));
}
