// The causal convolution with SiLU. A thread walks down ROWS tokens of one pack of channels, with the filter and the
// last few tokens in registers. Memory-bound: in 16 bits, 4 bytes an element forward and 6 backward.
#include "kernels/cuda/elementwise.cuh"

#include "kernels/activation.h"

namespace mamba {
namespace {

constexpr int LAGS = MG_MAX_TAPS, ROWS = 64, LANES = 128;
template <class T> constexpr int AT_ONCE = sizeof(T) == 2 ? 4 : 2; // tokens loaded before the first is used

// Packs serve only filters of LAGS taps.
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

template <class T, int N> struct Walk {
    int64_t channel;
    float weight[LAGS][N], bias[N], v[LAGS][N] = {}; // by how far back they look

    DEVICE Walk(const mg_conv_args &a, int64_t channel) : channel(channel) {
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

    // Before the SiLU, for a token that sees `depth` earlier ones.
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
            out[i] = mg_activate(MG_SILU, filtered(i, depth)).value;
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
    Walk<T, N> walk(a, own_channel<N>());
    walk.begin_at(a, first);
#pragma unroll 1
    for (int token = first; token <= last; token += AT_ONCE<T>) {
        Pack<T, N> v[AT_ONCE<T>];
        int depths[AT_ONCE<T>];
#pragma unroll
        for (int k = 0; k < AT_ONCE<T>; k++) {
            v[k] = walk.input(a, min(token + k, last));
            depths[k] = depth_of<N>(a, min(token + k, last));
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE<T>; k++) {
            walk.advance(v[k]);
            if (token + k <= last)
                walk.write(a, token + k, depths[k]);
        }
    }
}

template <class T, int N> __global__ void __launch_bounds__(LANES) resume(const __grid_constant__ mg_conv_args a) {
    if (own_channel<N>() >= a.channels)
        return;
    const mg_sequence s = a.sequences.list[blockIdx.x];
    const int kept = taps_of<N>(a) - 1;
    Walk<T, N> walk(a, own_channel<N>());
    const int64_t window = int64_t(s.slot) * kept * a.channels + walk.channel;
    for (int i = 0; i < kept; i++)
        walk.advance(load<T, N>(a.conv_states, window + i * a.channels));
    for (int i = 0; i < min(kept, s.length); i++) {
        walk.advance(walk.input(a, s.first + i));
        walk.write(a, s.first + i, kept);
    }
    if (s.length > kept)
        walk.begin_at(a, s.first + s.length);
#pragma unroll
    for (int lag = 0; lag < LAGS - 1; lag++)
        if (lag < kept)
            store<T>(a.conv_states, window + (kept - 1 - lag) * a.channels, walk.v[lag]);
}

template <int N> struct Gradients {
    float weight[LAGS][N] = {}, bias[N] = {};
    float v[LAGS][N] = {}; // of the last tokens, so far

    // The newest token's part. It counts towards the filter's gradient only if it is the block's `own`.
    template <class T> DEVICE void add(const Walk<T, N> &walk, const Pack<T, N> &d_out, int depth, bool own) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float d = d_out[i] * mg_activate(MG_SILU, walk.filtered(i, depth)).slope;
            if (own)
                bias[i] += d;
#pragma unroll
            for (int lag = 0; lag < LAGS; lag++) {
                if (lag <= depth)
                    v[lag][i] = fmaf(d, walk.weight[lag][i], v[lag][i]);
                if (lag <= depth && own)
                    weight[lag][i] = fmaf(d, walk.v[lag][i], weight[lag][i]);
            }
        }
    }
    // As d_weight holds them.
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

// A token's gradient needs the three tokens after it, so a walk runs that far past its end.
// Each block leaves its part of the filter's gradient in `weights` [gridDim.x, channels, taps] and `biases`.
template <class T, int N>
__global__ void __launch_bounds__(LANES)
    conv_gradients(const __grid_constant__ mg_conv_args a, float *weights, float *biases) {
    if (own_channel<N>() >= a.channels)
        return;
    const int first = blockIdx.x * ROWS, end = int(mg_min(int64_t(first) + ROWS, a.tokens));
    const int last = int(mg_min(int64_t(end) + LAGS - 1, a.tokens)) - 1;
    Walk<T, N> walk(a, own_channel<N>());
    Gradients<N> d;
    walk.begin_at(a, first);
#pragma unroll 1
    for (int token = first; token < end + LAGS - 1; token += AT_ONCE<T>) {
        Pack<T, N> v[AT_ONCE<T>], d_out[AT_ONCE<T>];
        int depths[AT_ONCE<T>];
#pragma unroll
        for (int k = 0; k < AT_ONCE<T>; k++) {
            v[k] = walk.input(a, min(token + k, last));
            d_out[k] = load<T, N>(a.out, min(token + k, last) * a.channels + walk.channel);
            depths[k] = token + k <= last ? depth_of<N>(a, token + k) : -1;
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE<T>; k++) {
            walk.advance(v[k]);
            push(d.v, Pack<T, N>{});
            d.add(walk, d_out[k], depths[k], token + k < end);
            if (const int done = token + k - (LAGS - 1); done >= first && done < end)
                store<T>(a.dv, done * a.stride + walk.channel, d.v[LAGS - 1]);
        }
    }
    const int64_t share = blockIdx.x * a.channels + walk.channel;
    d.store_weights(weights + share * taps_of<N>(a), a.taps);
    store<float>(biases, share, d.bias);
}

// Returns body(T(), width, grid, threads), for `walks` down each channel.
template <class Body> int dispatch(const mg_conv_args &a, int64_t walks, Body body) {
    const bool packs = a.taps == LAGS && (a.channels | a.stride) % PACK == 0 &&
                       aligned(a.v, a.weight, a.bias, a.out, a.dv, a.conv_states);
    return with_type_and_width(a.dtype, packs, [&](auto type, auto width) {
        const int threads = threads_for(a.channels / width, LANES);
        return body(type, width, dim3(walks, mg_ceil_div(a.channels / width, threads)), threads);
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
        return launch("convolution from a cache", resume<decltype(type), width>, grid, threads, 0, *a);
    });
}

extern "C" int cuda_conv_backward(const mg_conv_args *a) {
    const int parts = int(mg_ceil_div(a->tokens, ROWS));
    float *biases = scratch<float>(parts * a->channels * (1 + a->taps));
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
