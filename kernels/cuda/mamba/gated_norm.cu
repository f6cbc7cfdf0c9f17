// Mamba's gated RMSNorm, over groups of channels. A block takes one group, of every gridDim.y-th token. With one pack
// for each thread, each array passes through memory once: in 16 bits, 6 bytes an element forward and 12 backward.
// Groups that are not multiples of 8, or are wider than 8,192, are read twice.
#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/fp8.cuh"

#include "kernels/activation.h"

namespace mamba {
namespace {

using Args = mg_gated_norm_args;
constexpr int MAX_THREADS = 1024;

struct Moments {
    float fragments = 0, dot = 0; // of g with itself, and with its gradient before the norm
    float rstd, mean;

    template <bool BACKWARD> DEVICE void finish(const Args &a) {
        rstd = rsqrtf(block_reduce(fragments, Sum()) / float(a.group_size) + a.eps);
        mean = BACKWARD ? block_reduce(dot, Sum()) * rstd / float(a.group_size) : 0;
    }
};

// N channels of one token.
template <class T, int N, bool BACKWARD> struct Channels {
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
            const float g = y[i] * mg_apply_activation(MG_SILU, z[i]).value;
            moments.fragments += g * g;
            moments.dot += d_out[i] * weight[i] * g;
        }
    }

    DEVICE void write(const Args &a, const Moments &moments, float *d_weight, Amax<T> &amax) const {
        float out[N], dy[N], dz[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            const mg_activated gate = mg_apply_activation(MG_SILU, z[i]);
            const float normed = y[i] * gate.value * moments.rstd;
            const float dg = moments.rstd * (d_out[i] * weight[i] - normed * moments.mean);
            out[i] = normed * weight[i], dy[i] = dg * gate.value, dz[i] = dg * y[i] * gate.slope;
            if (BACKWARD)
                d_weight[i] += d_out[i] * normed;
        }
        const Pack<T, N> stored = pack<T>(out);
        store(a.out, at, stored);
        amax.add(stored);
        if (BACKWARD) {
            store<T>(a.y, at, dy);
            store<T>(a.dz, wide_at, dz);
        }
    }
};

// In the backward pass, a block writes its partial weight gradient to partials [gridDim.y, channels].
template <class T, bool BACKWARD>
__global__ void __launch_bounds__(MAX_THREADS) gated_norm(const __grid_constant__ Args a, float *partials) {
    const int64_t channel = blockIdx.x * a.group_size + threadIdx.x * PACK;
    const bool active = threadIdx.x * PACK < a.group_size;
    float d_weight[PACK] = {};
    Amax<T> amax;
    for (int64_t token = blockIdx.y; token < a.tokens; token += gridDim.y) {
        Channels<T, PACK, BACKWARD> part;
        Moments moments;
        if (active)
            part.read(a, token, channel);
        part.add_to(moments);
        moments.finish<BACKWARD>(a);
        // Unpacking again costs less than the registers that keeping the values would take.
        PTX_GPU(ptx::detail::pin(part.y.words), ptx::detail::pin(part.weight.words),
                ptx::detail::pin(part.d_out.words));
        if (active)
            part.write(a, moments, d_weight, amax);
    }
    amax.record(BACKWARD ? nullptr : a.amax);
    if (BACKWARD && active)
        store<float>(partials, blockIdx.y * a.channels + channel, d_weight);
}

template <class T, bool BACKWARD>
__global__ void __launch_bounds__(MAX_THREADS) plain_gated_norm(const __grid_constant__ Args a, float *partials) {
    const int64_t first = blockIdx.x * a.group_size + threadIdx.x, end = (blockIdx.x + 1) * a.group_size;
    for (int64_t channel = first; BACKWARD && channel < end; channel += blockDim.x)
        partials[blockIdx.y * a.channels + channel] = 0;
    Amax<T> amax;
    for (int64_t token = blockIdx.y; token < a.tokens; token += gridDim.y) {
        Channels<T, 1, BACKWARD> part;
        Moments moments;
        for (int64_t channel = first; channel < end; channel += blockDim.x) {
            part.read(a, token, channel);
            part.add_to(moments);
        }
        moments.finish<BACKWARD>(a);
        for (int64_t channel = first; channel < end; channel += blockDim.x) {
            part.read(a, token, channel);
            part.write(a, moments, BACKWARD ? partials + blockIdx.y * a.channels + channel : nullptr, amax);
        }
    }
    amax.record(BACKWARD ? nullptr : a.amax);
}

template <bool BACKWARD> int run(const Args &a) {
    // Packs of fp32 would not fit in the 64 registers of a full block's threads.
    const bool vectorized = a.dtype != MG_F32 && (a.group_size | a.stride) % PACK == 0 &&
                            a.group_size <= MAX_THREADS * PACK && aligned(a.z, a.weight, a.y, a.out, a.dz);
    const int threads = threads_for(mg_ceil_div(a.group_size, vectorized ? PACK : 4), MAX_THREADS);
    const int64_t groups = a.channels / a.group_size, resident = gpu.sm_count * (MAX_THREADS / threads);
    // Each block of the backward pass adds a row of partials, so it launches only as many as can be resident.
    const int parts = int(mg_min(mg_ceil_div(a.tokens, 4), mg_max(1, (BACKWARD ? 1 : 4) * resident / groups)));
    float *partials = BACKWARD ? workspace<float>(parts * a.channels) : nullptr;
    return BACKWARD && !partials ? -1 : with_type(a.dtype, [&](auto type) {
        using T = decltype(type);
        auto kernel = plain_gated_norm<T, BACKWARD>;
        if constexpr (sizeof(T) == 2)
            kernel = vectorized ? gated_norm<T, BACKWARD> : kernel;
        if (launch(vectorized ? "gated norm" : "plain gated norm", kernel, dim3(groups, parts), threads, 0, a,
                   partials) < 0)
            return -1;
        return BACKWARD ? reduce_partials({partials, parts, 1, a.channels, {a.d_weight}}) : 0;
    });
}

} // namespace

extern "C" int cuda_gated_norm_forward(const Args *a) { return run<false>(*a); }
extern "C" int cuda_gated_norm_backward(const Args *a) { return run<true>(*a); }

} // namespace mamba
