// Sampling on the GPU, so that a decode step downloads only a few bytes for each row. A block takes one row of logits,
// which stays in its L1 cache. Top-k and top-p need no sort: the smallest weight to keep is found by a binary search,
// with one pass over the row for each bit.
#include "elementwise.cuh"

namespace {

constexpr int MAX_THREADS = 1024;

struct IntegerSum {
    DEVICE int64_t operator()(int64_t a, int64_t b) const { return a + b; }
};
struct IntegerMax {
    DEVICE int64_t operator()(int64_t a, int64_t b) const { return mg_max(a, b); }
};

// Every thread of the block makes the same calls, and gets the same results.
template <class T> struct Row {
    const T *logits;
    int32_t *weights;
    int vocab_size;

    DEVICE int64_t best_below(int64_t limit, int banned) const {
        int64_t best = INT64_MIN;
#pragma unroll 8
        for (int i = threadIdx.x; i < vocab_size; i += blockDim.x) {
            const int64_t own = mg_sort_key(int32_t(__float_as_uint(float(logits[i]))), i);
            best = mg_max(best, own < limit && i != banned ? own : INT64_MIN);
        }
        return block_reduce(best, IntegerMax());
    }

    // The sum of the weights that reach `threshold`, each clamped to `cap`.
    DEVICE int64_t sum_weights(int32_t threshold, int32_t cap = INT32_MAX) const {
        int64_t sum = 0;
#pragma unroll 8
        for (int i = threadIdx.x; i < vocab_size; i += blockDim.x)
            sum += weights[i] >= threshold ? min(weights[i], cap) : 0;
        return block_reduce(sum, IntegerSum());
    }

    // The largest threshold at which sum_weights exceeds `amount`, or 0.
    DEVICE int32_t find_threshold(int32_t cap, int64_t amount) const {
        int32_t threshold = 0;
#pragma unroll 1
        for (int32_t bit = MG_MAX_WEIGHT; bit; bit /= 2)
            threshold |= sum_weights(threshold | bit, cap) > amount ? bit : 0;
        return threshold;
    }

    // Each thread sums a range of tokens. A binary search finds the range that holds the draw, and its thread scans it.
    DEVICE int token_at(double draw, int32_t threshold) const {
        const int each = (vocab_size + blockDim.x - 1) / blockDim.x, first = threadIdx.x * each;
        int64_t own = 0;
        for (int i = first; i < min(first + each, vocab_size); i++)
            own += weights[i] >= threshold ? weights[i] : 0;
        const int64_t target = mg_fraction_of(draw, block_reduce(own, IntegerSum()));
        int64_t rest = target;
        unsigned owner = 0;
#pragma unroll 1
        for (unsigned bit = MAX_THREADS / 2; bit; bit /= 2) {
            const int64_t before = block_reduce(threadIdx.x < (owner | bit) ? own : 0, IntegerSum());
            if (before <= target) {
                owner |= bit;
                rest = target - before;
            }
        }
        int64_t token = -1;
        for (int i = first; threadIdx.x == owner && rest >= 0; token = i++)
            rest -= weights[i] >= threshold ? weights[i] : 0;
        return int(block_reduce(token, IntegerMax()));
    }

    DEVICE int apply(const mg_sampling_params &params) const {
        if (params.forced >= 0)
            return params.forced;
        const int best = mg_token_of(best_below(INT64_MAX, params.banned));
        const float row_max = best < vocab_size ? float(logits[best]) : -INFINITY;
        if (row_max == -INFINITY || params.top_k == 1)
            return row_max == -INFINITY ? -1 : best;
#pragma unroll 8
        for (int i = threadIdx.x; i < vocab_size; i += blockDim.x)
            weights[i] = i == params.banned
                             ? 0
                             : mg_integer_weight(mg_exp((float(logits[i]) - row_max) * params.inverse_temperature));
        __syncthreads();
        int32_t threshold = params.top_k ? find_threshold(1, params.top_k - 1) : 0;
        if (params.top_p < 1)
            threshold = find_threshold(INT32_MAX, mg_fraction_of(params.top_p, sum_weights(threshold)));
        return token_at(params.draw, threshold);
    }
};

template <class T> __global__ void __launch_bounds__(MAX_THREADS) sample_tokens(mg_sample_args a, int32_t *weights) {
    const int64_t number = blockIdx.x;
    const Row<T> row = {static_cast<const T *>(a.logits) + number * a.cols, weights + number * a.sampled_vocab_size,
                        a.sampled_vocab_size};
    float row_max = -INFINITY, sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < a.softmax_vocab_size; i += blockDim.x)
        row_max = fmaxf(row_max, float(row.logits[i]));
    row_max = block_reduce(row_max, Max());
#pragma unroll 8
    for (int i = threadIdx.x; i < a.softmax_vocab_size; i += blockDim.x)
        sum += mg_exp(float(row.logits[i]) - row_max);
    sum = block_reduce(sum, Sum());
    int token = sum < INFINITY ? row.apply(a.params[number]) : -1;
    int64_t sort_key = INT64_MAX;
    for (int place = 0; place <= a.top_logprobs; place++) {
        if (place)
            token = mg_token_of(sort_key = row.best_below(sort_key, -1));
        if (threadIdx.x == 0)
            a.results[number * (1 + a.top_logprobs) + place] = {
                token, token < 0 ? NAN : float(row.logits[token]) - row_max - logf(sum)};
    }
}

} // namespace

int cuda_sample(const mg_sample_args *a) {
    int32_t *weights = workspace<int32_t>(a->rows * a->sampled_vocab_size);
    return !weights ? -1 : with_type(a->dtype, [&](auto type) {
        return launch("sample_tokens", sample_tokens<decltype(type)>, a->rows,
                      threads_for(mg_ceil_div(a->softmax_vocab_size, 16), MAX_THREADS), 0, *a, weights);
    });
}
