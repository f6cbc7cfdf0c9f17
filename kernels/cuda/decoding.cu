// Filling the cache of keys and values, and choosing each row's next token on the card, so that a step downloads a few
// bytes a row. A block takes a row, which stays in its cache. Nothing is sorted: the lightest weight that a filter
// keeps is found bit by bit, with one pass over the row for each bit.
#include "elementwise.cuh"

namespace {

constexpr int MOST_THREADS = 1024;

struct Add {
    DEVICE int64_t operator()(int64_t a, int64_t b) const { return a + b; }
};
struct Larger {
    DEVICE int64_t operator()(int64_t a, int64_t b) const { return mg_max(a, b); }
};

// Every thread of the block makes the same calls, and gets the same results.
template <class T> struct Row {
    const T *logits;
    int32_t *weights;
    int tokens;

    DEVICE int64_t best_below(int64_t limit, int banned) const {
        int64_t best = INT64_MIN;
#pragma unroll 8
        for (int i = threadIdx.x; i < tokens; i += blockDim.x) {
            const int64_t own = mg_sort_key(int32_t(__float_as_uint(float(logits[i]))), i);
            best = mg_max(best, own < limit && i != banned ? own : INT64_MIN);
        }
        return block_reduce(best, Larger());
    }

    // The sum of the weights of at least `least`, each counting for no more than `cap`.
    DEVICE int64_t measure(int32_t least, int32_t cap = INT32_MAX) const {
        int64_t sum = 0;
#pragma unroll 8
        for (int i = threadIdx.x; i < tokens; i += blockDim.x)
            sum += weights[i] >= least ? min(weights[i], cap) : 0;
        return block_reduce(sum, Add());
    }

    // The largest `least` at which the measure exceeds `amount`, or 0.
    DEVICE int32_t lightest_kept(int32_t cap, int64_t amount) const {
        int32_t least = 0;
#pragma unroll 1
        for (int32_t bit = MG_MAX_WEIGHT; bit; bit /= 2)
            least |= measure(least | bit, cap) > amount ? bit : 0;
        return least;
    }

    // Each thread adds up a run of tokens. Halving finds the run in which the draw falls, and its thread walks it.
    DEVICE int token_at(double draw, int32_t least) const {
        const int each = (tokens + blockDim.x - 1) / blockDim.x, first = threadIdx.x * each;
        int64_t own = 0;
        for (int i = first; i < min(first + each, tokens); i++)
            own += weights[i] >= least ? weights[i] : 0;
        const int64_t target = mg_fraction_of(draw, block_reduce(own, Add()));
        int64_t rest = target;
        unsigned holder = 0;
#pragma unroll 1
        for (unsigned bit = MOST_THREADS / 2; bit; bit /= 2) {
            const int64_t before = block_reduce(threadIdx.x < (holder | bit) ? own : 0, Add());
            if (before <= target) {
                holder |= bit;
                rest = target - before;
            }
        }
        int64_t token = -1;
        for (int i = first; threadIdx.x == holder && rest >= 0; token = i++)
            rest -= weights[i] >= least ? weights[i] : 0;
        return int(block_reduce(token, Larger()));
    }

    DEVICE int apply(const mg_sampling_params &params) const {
        if (params.forced >= 0)
            return params.forced;
        const int best = mg_token_of(best_below(INT64_MAX, params.banned));
        const float top = best < tokens ? float(logits[best]) : -INFINITY;
        if (top == -INFINITY || params.top_k == 1)
            return top == -INFINITY ? -1 : best;
#pragma unroll 8
        for (int i = threadIdx.x; i < tokens; i += blockDim.x)
            weights[i] = i == params.banned
                             ? 0
                             : mg_integer_weight(mg_exp((float(logits[i]) - top) * params.inverse_temperature));
        __syncthreads();
        int32_t least = params.top_k ? lightest_kept(1, params.top_k - 1) : 0;
        if (params.top_p < 1)
            least = lightest_kept(INT32_MAX, mg_fraction_of(params.top_p, measure(least)));
        return token_at(params.draw, least);
    }
};

template <class T> __global__ void __launch_bounds__(MOST_THREADS) choose_tokens(mg_sample_args a, int32_t *weights) {
    const int64_t number = blockIdx.x;
    const Row<T> row = {static_cast<const T *>(a.logits) + number * a.cols, weights + number * a.tokens, a.tokens};
    float top = -INFINITY, sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < a.classes; i += blockDim.x)
        top = fmaxf(top, float(row.logits[i]));
    top = block_reduce(top, Max());
#pragma unroll 8
    for (int i = threadIdx.x; i < a.classes; i += blockDim.x)
        sum += mg_exp(float(row.logits[i]) - top);
    sum = block_reduce(sum, Sum());
    int token = sum < INFINITY ? row.apply(a.params[number]) : -1;
    int64_t sort_key = INT64_MAX;
    for (int place = 0; place <= a.top_logprobs; place++) {
        if (place)
            token = mg_token_of(sort_key = row.best_below(sort_key, -1));
        if (threadIdx.x == 0)
            a.results[number * (1 + a.top_logprobs) + place] = {
                token, token < 0 ? NAN : float(row.logits[token]) - top - logf(sum)};
    }
}

} // namespace

int cuda_sample(const mg_sample_args *a) {
    int32_t *weights = scratch<int32_t>(a->rows * a->tokens);
    return !weights ? -1 : with_type(a->dtype, [&](auto type) {
        return launch("choose_tokens", choose_tokens<decltype(type)>, a->rows,
                      threads_for(mg_ceil_div(a->classes, 16), MOST_THREADS), 0, *a, weights);
    });
}
