// The gate and the RMS norm of each group of channels. A block keeps to one group, and takes every gridDim.y-th token.
// With a pack for each thread, an array passes through memory once: in 16 bits, 6 bytes an element forward and 12
// backward. Groups that are not whole packs, or are wider than 8,192, are read twice.
#include "kernels/cuda/elementwise.cuh"

#include "kernels/activation.h"

namespace mamba {
namespace {

using Args = mg_gated_norm_args;
constexpr int MAX_THREADS = 1024;

struct Moments {
    float squares = 0, dot = 0; // of g with itself, and with its gradient before the norm
    float rstd, mean;

    template <bool BACKWARD> DEVICE void finish(const Args &a) {
        rstd = rsqrtf(block_reduce(squares, Sum()) / float(a.group_size) + a.eps);
        mean = BACKWARD ? block_reduce(dot, Sum()) * rstd / float(a.group_size) : 0;
    }
};

// N channels of one token.
template <class T, int N, bool BACKWARD> struct Piece {
    int64_t at, wide_at;
    Pack<T, N> y = {}, z = {}, weight = {}, d_out = {};

    DEVICE void read(const Args &a, int64_t token, int64_t channel) {
        at = token * a.channels + channel, wide_at = token * a.stride + channel;
        y = load<T, N>(a.y, at), z = load<T, N>(a.z, wide_at), weight = load<T, N>(a.weight, channel);
        if (BACKWARD)
            d_out = load<T, N>(a.out, at);
    }

    DEVICE void add_to(Moments &moments) const {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float g = y[i] * mg_activate(MG_SILU, z[i]).value;
            moments.squares += g * g;
            moments.dot += d_out[i] * weight[i] * g;
        }
    }

    DEVICE void write(const Args &a, const Moments &moments, float *d_weight) const {
        float out[N], dy[N], dz[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            const mg_activated gate = mg_activate(MG_SILU, z[i]);
            const float normed = y[i] * gate.value * moments.rstd;
            const float dg = moments.rstd * (d_out[i] * weight[i] - normed * moments.mean);
            out[i] = normed * weight[i], dy[i] = dg * gate.value, dz[i] = dg * y[i] * gate.slope;
            if (BACKWARD)
                d_weight[i] += d_out[i] * normed;
        }
        store<T>(a.out, at, out);
        if (BACKWARD) {
            store<T>(a.y, at, dy);
            store<T>(a.dz, wide_at, dz);
        }
    }
};

// Backward, a block leaves its part of the weight's gradient in shares [gridDim.y, channels].
template <class T, bool BACKWARD>
__global__ void __launch_bounds__(MAX_THREADS) gated_norm(const __grid_constant__ Args a, float *shares) {
    const int64_t channel = blockIdx.x * a.group_size + threadIdx.x * PACK;
    const bool active = threadIdx.x * PACK < a.group_size;
    float d_weight[PACK] = {};
    for (int64_t token = blockIdx.y; token < a.tokens; token += gridDim.y) {
        Piece<T, PACK, BACKWARD> piece;
        Moments moments;
        if (active)
            piece.read(a, token, channel);
        piece.add_to(moments);
        moments.finish<BACKWARD>(a);
        // Unpacking again costs less than the registers that keeping the values would take.
        PTX_GPU(ptx::detail::pin(piece.y.words), ptx::detail::pin(piece.weight.words),
                ptx::detail::pin(piece.d_out.words));
        if (active)
            piece.write(a, moments, d_weight);
    }
    if (BACKWARD && active)
        store<float>(shares, blockIdx.y * a.channels + channel, d_weight);
}

template <class T, bool BACKWARD>
__global__ void __launch_bounds__(MAX_THREADS) plain_gated_norm(const __grid_constant__ Args a, float *shares) {
    const int64_t first = blockIdx.x * a.group_size + threadIdx.x, end = (blockIdx.x + 1) * a.group_size;
    for (int64_t channel = first; BACKWARD && channel < end; channel += blockDim.x)
        shares[blockIdx.y * a.channels + channel] = 0;
    for (int64_t token = blockIdx.y; token < a.tokens; token += gridDim.y) {
        Piece<T, 1, BACKWARD> piece;
        Moments moments;
        for (int64_t channel = first; channel < end; channel += blockDim.x) {
            piece.read(a, token, channel);
            piece.add_to(moments);
        }
        moments.finish<BACKWARD>(a);
        for (int64_t channel = first; channel < end; channel += blockDim.x) {
            piece.read(a, token, channel);
            piece.write(a, moments, BACKWARD ? shares + blockIdx.y * a.channels + channel : nullptr);
        }
    }
}

template <bool BACKWARD> int run(const Args &a) {
    // Packs of fp32 would not fit in the 64 registers of a full block's threads.
    const bool packs = a.dtype != MG_F32 && (a.group_size | a.stride) % PACK == 0 &&
                       a.group_size <= MAX_THREADS * PACK && aligned(a.z, a.weight, a.y, a.out, a.dz);
    const int threads = threads_for(mg_ceil_div(a.group_size, packs ? PACK : 4), MAX_THREADS);
    const int64_t groups = a.channels / a.group_size, resident = gpu.multiprocessors * (MAX_THREADS / threads);
    // Backward, every block adds a row of shares, so there are no more than can run at once.
    const int parts = int(mg_min(mg_ceil_div(a.tokens, 4), mg_max(1, (BACKWARD ? 1 : 4) * resident / groups)));
    float *shares = BACKWARD ? scratch<float>(parts * a.channels) : nullptr;
    return BACKWARD && !shares ? -1 : with_type(a.dtype, [&](auto type) {
        using T = decltype(type);
        auto kernel = plain_gated_norm<T, BACKWARD>;
        if constexpr (sizeof(T) == 2)
            kernel = packs ? gated_norm<T, BACKWARD> : kernel;
        if (launch(packs ? "gated norm" : "plain gated norm", kernel, dim3(groups, parts), threads, 0, a, shares) < 0)
            return -1;
        return BACKWARD ? reduce_partials({shares, parts, 1, a.channels, {a.d_weight}}) : 0;
    });
}

} // namespace

extern "C" int cuda_gated_norm_forward(const Args *a) { return run<false>(*a); }
extern "C" int cuda_gated_norm_backward(const Args *a) { return run<true>(*a); }

} // namespace mamba
