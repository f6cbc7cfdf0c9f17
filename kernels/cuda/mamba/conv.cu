// Mamba's causal conv1d with SiLU. A thread slides over ROWS tokens of one pack of channels, with the weights and the
// last few tokens in registers. It is memory-bound: in 16 bits, 4 bytes an element forward and 6 backward.
#include "kernels/cuda/elementwise.cuh"

#include "kernels/activation.h"

namespace mamba {
namespace {

constexpr int LAGS = MG_MAX_CONV_WIDTH, ROWS = 64, LANES = 128;
template <class T> constexpr int TOKENS_PER_LOAD = sizeof(T) == 2 ? 4 : 2; // tokens loaded before the first is used

// The vectorized kernels take only convolutions of LAGS taps.
template <int N> DEVICE int taps_of(const mg_conv_args &a) { return N == PACK ? LAGS : a.taps; }

template <class T, int N> DEVICE void push(float (&by_lag)[LAGS][N], const Pack<T, N> &newest) {
#pragma unroll
    for (int i = 0; i < N; i++) {
#pragma unroll
        for (int lag = LAGS - 1; lag > 0; lag--)
            by_lag[lag][i] = by_lag[lag - 1][i];
        by_lag[0][i] = newest[i];
    }
}

template <class T, int N> struct SlidingWindow {
    int64_t channel;
    float weight[LAGS][N], bias[N], v[LAGS][N] = {}; // indexed by lag

    DEVICE SlidingWindow(const mg_conv_args &a, int64_t channel) : channel(channel) {
        unpack(load<T, N>(a.bias, channel), bias);
        if constexpr (N == PACK) {
            const Pack<T, N *LAGS> all = load<T, N * LAGS>(a.weight, channel * LAGS);
#pragma unroll
            for (int i = 0; i < N * LAGS; i++)
                weight[LAGS - 1 - i % LAGS][i / LAGS] = all[i];
        } else {
#pragma unroll
            for (int lag = 0; lag < LAGS; lag++)
                weight[lag][0] = lag < a.taps ? load<T, 1>(a.weight, (channel + 1) * a.taps - 1 - lag)[0] : 0;
        }
    }

    DEVICE Pack<T, N> input(const mg_conv_args &a, int64_t token) const {
        return load<T, N>(a.v, token * a.stride + channel);
    }
    DEVICE void advance(const Pack<T, N> &next) { push(v, next); }
    DEVICE void begin_at(const mg_conv_args &a, int64_t first) {
#pragma unroll
        for (int lag = LAGS - 1; lag > 0; lag--)
            advance(input(a, mg_max(first - lag, 0)));
    }

    // The convolution's result before the SiLU, for a token that sees `depth` earlier ones.
    DEVICE float filtered(int i, int depth) const {
        float sum = bias[i];
#pragma unroll
        for (int lag = 0; lag < LAGS; lag++)
            if (lag <= depth)
                sum = fmaf(weight[lag][i], v[lag][i], sum);
        return sum;
    }
    DEVICE void write(const mg_conv_args &a, int64_t token, int depth) const {
        float out[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            out[i] = mg_apply_activation(MG_SILU, filtered(i, depth)).value;
        store<T>(a.out, token * a.channels + channel, out);
    }
};

template <int N> DEVICE int64_t own_channel() { return (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * N; }
template <int N> DEVICE int depth_of(const mg_conv_args &a, int token) {
    return min(token - a.start[token], taps_of<N>(a) - 1);
}

template <class T, int N> __global__ void __launch_bounds__(LANES) convolve(const __grid_constant__ mg_conv_args a) {
    if (own_channel<N>() >= a.channels)
        return;
    const int first = blockIdx.x * ROWS, last = int(mg_min(int64_t(first) + ROWS, a.tokens)) - 1;
    SlidingWindow<T, N> window(a, own_channel<N>());
    window.begin_at(a, first);
#pragma unroll 1
    for (int token = first; token <= last; token += TOKENS_PER_LOAD<T>) {
        Pack<T, N> v[TOKENS_PER_LOAD<T>];
        int depths[TOKENS_PER_LOAD<T>];
#pragma unroll
        for (int k = 0; k < TOKENS_PER_LOAD<T>; k++) {
            v[k] = window.input(a, min(token + k, last));
            depths[k] = depth_of<N>(a, min(token + k, last));
        }
#pragma unroll
        for (int k = 0; k < TOKENS_PER_LOAD<T>; k++) {
            window.advance(v[k]);
            if (token + k <= last)
                window.write(a, token + k, depths[k]);
        }
    }
}

template <class T, int N>
__global__ void __launch_bounds__(LANES) update_conv_state(const __grid_constant__ mg_conv_args a) {
    if (own_channel<N>() >= a.channels)
        return;
    const mg_sequence s = a.sequences.list[blockIdx.x];
    const int kept = taps_of<N>(a) - 1;
    SlidingWindow<T, N> window(a, own_channel<N>());
    const int64_t state_at = int64_t(s.slot) * kept * a.channels + window.channel;
    for (int i = 0; i < kept; i++)
        window.advance(load<T, N>(a.conv_states, state_at + i * a.channels));
    for (int i = 0; i < min(kept, s.length); i++) {
        window.advance(window.input(a, s.first + i));
        window.write(a, s.first + i, kept);
    }
    if (s.length > kept)
        window.begin_at(a, s.first + s.length);
#pragma unroll
    for (int lag = 0; lag < LAGS - 1; lag++)
        if (lag < kept)
            store<T>(a.conv_states, state_at + (kept - 1 - lag) * a.channels, window.v[lag]);
}

template <int N> struct Gradients {
    float weight[LAGS][N] = {}, bias[N] = {};
    float v[LAGS][N] = {}; // the partial input gradients of the last LAGS tokens

    // Adds the newest token's contribution. The weight and bias gradients take it only if the token is the block's
    // `own`.
    template <class T>
    DEVICE void add(const SlidingWindow<T, N> &window, const Pack<T, N> &d_out, int depth, bool own) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float d = d_out[i] * mg_apply_activation(MG_SILU, window.filtered(i, depth)).slope;
            if (own)
                bias[i] += d;
#pragma unroll
            for (int lag = 0; lag < LAGS; lag++) {
                if (lag <= depth)
                    v[lag][i] = fmaf(d, window.weight[lag][i], v[lag][i]);
                if (lag <= depth && own)
                    weight[lag][i] = fmaf(d, window.v[lag][i], weight[lag][i]);
            }
        }
    }
    // Stores the weight gradient in the layout of d_weight.
    DEVICE void store_weights(float *to, int taps) const {
        float all[N * LAGS];
#pragma unroll
        for (int i = 0; i < N * LAGS; i++) {
            all[i] = weight[LAGS - 1 - i % LAGS][i / LAGS];
            if (N == 1 && i >= LAGS - taps)
                to[i - (LAGS - taps)] = all[i];
        }
        if constexpr (N == PACK)
            store<float>(to, 0, all);
    }
};

// A token's gradient needs the three tokens after it, so a block reads that far past its own tokens. Each block writes
// its partial gradients to `weights` [gridDim.x, channels, taps] and `biases`.
template <class T, int N>
__global__ void __launch_bounds__(LANES)
    conv_gradients(const __grid_constant__ mg_conv_args a, float *weights, float *biases) {
    if (own_channel<N>() >= a.channels)
        return;
    const int first = blockIdx.x * ROWS, end = int(mg_min(int64_t(first) + ROWS, a.tokens));
    const int last = int(mg_min(int64_t(end) + LAGS - 1, a.tokens)) - 1;
    SlidingWindow<T, N> window(a, own_channel<N>());
    Gradients<N> d;
    window.begin_at(a, first);
#pragma unroll 1
    for (int token = first; token < end + LAGS - 1; token += TOKENS_PER_LOAD<T>) {
        Pack<T, N> v[TOKENS_PER_LOAD<T>], d_out[TOKENS_PER_LOAD<T>];
        int depths[TOKENS_PER_LOAD<T>];
#pragma unroll
        for (int k = 0; k < TOKENS_PER_LOAD<T>; k++) {
            v[k] = window.input(a, min(token + k, last));
            d_out[k] = load<T, N>(a.out, min(token + k, last) * a.channels + window.channel);
            depths[k] = token + k <= last ? depth_of<N>(a, token + k) : -1;
        }
#pragma unroll
        for (int k = 0; k < TOKENS_PER_LOAD<T>; k++) {
            window.advance(v[k]);
            push(d.v, Pack<T, N>{});
            d.add(window, d_out[k], depths[k], token + k < end);
            if (const int done = token + k - (LAGS - 1); done >= first && done < end)
                store<T>(a.dv, done * a.stride + window.channel, d.v[LAGS - 1]);
        }
    }
    const int64_t partial_at = blockIdx.x * a.channels + window.channel;
    d.store_weights(weights + partial_at * taps_of<N>(a), a.taps);
    store<float>(biases, partial_at, d.bias);
}

// Returns body(T(), width, grid, threads), with `segments` blocks along the tokens.
template <class Body> int dispatch(const mg_conv_args &a, int64_t segments, Body body) {
    const bool vectorized = a.taps == LAGS && (a.channels | a.stride) % PACK == 0 &&
                            aligned(a.v, a.weight, a.bias, a.out, a.dv, a.conv_states);
    return with_type_and_width(a.dtype, vectorized, [&](auto type, auto width) {
        const int threads = threads_for(a.channels / width, LANES);
        return body(type, width, dim3(segments, mg_ceil_div(a.channels / width, threads)), threads);
    });
}

} // namespace

extern "C" int cuda_conv_forward(const mg_conv_args *a) {
    return dispatch(*a, mg_ceil_div(a->tokens, ROWS), [&](auto type, auto width, dim3 grid, int threads) {
        return launch("convolution", convolve<decltype(type), width>, grid, threads, 0, *a);
    });
}

extern "C" int cuda_conv_update(const mg_conv_args *a) {
    return dispatch(*a, a->sequences.count, [&](auto type, auto width, dim3 grid, int threads) {
        return launch("convolution update", update_conv_state<decltype(type), width>, grid, threads, 0, *a);
    });
}

extern "C" int cuda_conv_backward(const mg_conv_args *a) {
    const int parts = int(mg_ceil_div(a->tokens, ROWS));
    float *biases = workspace<float>(parts * a->channels * (1 + a->taps));
    return !biases ? -1 : dispatch(*a, parts, [&](auto type, auto width, dim3 grid, int threads) {
        float *weights = biases + parts * a->channels;
        if (launch("convolution's gradients", conv_gradients<decltype(type), width>, grid, threads, 0, *a, weights,
                   biases) < 0 ||
            reduce_partials({weights, parts, 1, a->channels * a->taps, {a->d_weight}}) < 0)
            return -1;
        return reduce_partials({biases, parts, 1, a->channels, {a->d_bias}});
    });
}

} // namespace mamba
