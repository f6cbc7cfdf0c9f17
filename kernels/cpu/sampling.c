/* Sampling. Top-k and top-p sort nothing: the threshold on the weights is found by binary
 * search, with one pass over the row for each bit. */
#include "cpu.h"

/* The largest sort key below `limit`, or INT64_MIN. */
static int64_t best_below(const float *x, int n, int64_t limit, int banned) {
    int64_t best = INT64_MIN;
    for (int i = 0; i < n; i++) {
        const int64_t key = mg_sort_key((int32_t)to_bits(x[i]), i);
        best = mg_max(best, key < limit && i != banned ? key : INT64_MIN);
    }
    return best;
}

/* The sum of the weights of at least `threshold`, each clamped to `cap`. A cap of 1 counts them. */
static int64_t capped_sum(const int32_t *weights, int n, int32_t threshold, int32_t cap) {
    int64_t sum = 0;
    for (int i = 0; i < n; i++) {
        const int32_t capped = weights[i] < cap ? weights[i] : cap;
        sum += weights[i] >= threshold ? capped : 0;
    }
    return sum;
}

/* The largest threshold at which capped_sum exceeds `amount`, or 0. */
static int32_t find_threshold(const int32_t *weights, int n, int32_t cap, int64_t amount) {
    int32_t threshold = 0;
    for (int32_t bit = MG_MAX_WEIGHT; bit; bit /= 2)
        threshold |= capped_sum(weights, n, threshold | bit, cap) > amount ? bit : 0;
    return threshold;
}

static int draw(const float *x, int n, const mg_sampling_params *params, float top, int32_t *weights) {
    const float inverse_temperature = params->inverse_temperature;
#pragma omp simd
    for (int i = 0; i < n; i++)
        weights[i] = mg_integer_weight(mg_exp((x[i] < top ? x[i] - top : 0) * inverse_temperature));
    if (params->banned >= 0)
        weights[params->banned] = 0;
    int32_t threshold = params->top_k ? find_threshold(weights, n, 1, params->top_k - 1) : 0;
    if (params->top_p < 1)
        threshold = find_threshold(weights, n, INT32_MAX,
                                   mg_fraction_of(params->top_p, capped_sum(weights, n, threshold, INT32_MAX)));
    int token = -1;
    for (int64_t rest = mg_fraction_of(params->draw, capped_sum(weights, n, threshold, INT32_MAX)); rest >= 0;) {
        token++;
        rest -= weights[token] >= threshold ? weights[token] : 0;
    }
    return token;
}

static int sample_row(const float *x, int n, const mg_sampling_params *params, int32_t *weights) {
    if (params->forced >= 0)
        return params->forced;
    const int best = mg_token_of(best_below(x, n, INT64_MAX, params->banned));
    if (best >= n || !isfinite(x[best]))
        return -1;
    return params->top_k == 1 ? best : draw(x, n, params, x[best], weights);
}

static void sample_task(const void *context, int64_t row, float *workspace) {
    const mg_sample_args *a = context;
    const float *x = to_fp32(a->dtype, at(a->dtype, a->logits, row * a->cols), a->softmax_vocab_size, workspace);
    const float top = max_of(x, a->softmax_vocab_size);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < a->softmax_vocab_size; i++)
        sum += mg_exp(x[i] - top);
    const float log_sum = logf(sum);
    const int token = isfinite(sum) ? sample_row(x, a->sampled_vocab_size, a->params + row,
                                                 (int32_t *)workspace + a->softmax_vocab_size)
                                    : -1;
    mg_token_logprob *results = a->results + row * (1 + a->top_logprobs);
    results[0] = (mg_token_logprob){token, token < 0 ? NAN : x[token] - top - log_sum};
    int64_t sort_key = INT64_MAX;
    for (int rank = 1; rank <= a->top_logprobs; rank++) {
        sort_key = best_below(x, a->sampled_vocab_size, sort_key, -1);
        results[rank] = (mg_token_logprob){mg_token_of(sort_key), x[mg_token_of(sort_key)] - top - log_sum};
    }
}

int cpu_sample(const mg_sample_args *a) {
    return parallel_for(a->rows, 2 * (int64_t)a->softmax_vocab_size, sample_task, a);
}
