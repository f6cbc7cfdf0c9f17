// What CUDA kernels use of FP8: conversions, and the amax of what they store.
#pragma once
#include "common.cuh"

// Two values as two bytes, the first in the low one. Code for sm_80, which Ada GPUs run, lacks the instruction.
template <mg_dtype FORMAT> DEVICE uint32_t to_fp8_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t pair;
    if constexpr (FORMAT == MG_E4M3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
#else
    return mg_to_fp8(FORMAT, low) | uint32_t(mg_to_fp8(FORMAT, high)) << 8;
#endif
}

template <mg_dtype FORMAT> DEVICE uint2 to_fp8(const float (&x)[PACK]) {
    return {to_fp8_pair<FORMAT>(x[0], x[1]) | to_fp8_pair<FORMAT>(x[2], x[3]) << 16,
            to_fp8_pair<FORMAT>(x[4], x[5]) | to_fp8_pair<FORMAT>(x[6], x[7]) << 16};
}

DEVICE uint2 to_fp8(mg_dtype format, const float (&x)[PACK]) {
    return format == MG_E4M3 ? to_fp8<MG_E4M3>(x) : to_fp8<MG_E5M2>(x);
}

template <class T> DEVICE uint2 cast_pack(mg_dtype format, const Pack<T> &x, float scale) {
    float scaled[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++)
        scaled[i] = x[i] * scale;
    return to_fp8(format, scaled);
}

template <mg_dtype FORMAT> DEVICE float2 from_fp8_pair(uint16_t pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint32_t halves;
    if constexpr (FORMAT == MG_E4M3)
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    else
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return ptx::unpack<fp16>(halves);
#else
    return {mg_from_fp8(FORMAT, pair & 0xff), mg_from_fp8(FORMAT, pair >> 8)};
#endif
}

template <class T, mg_dtype FORMAT> DEVICE Pack<T> dequantized(uint2 bytes, float scale_inv) {
    float x[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i += 2) {
        const float2 pair = from_fp8_pair<FORMAT>((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8);
        x[i] = pair.x * scale_inv, x[i + 1] = pair.y * scale_inv;
    }
    return pack<T>(x);
}

template <class T> DEVICE Pack<T> dequantized(mg_dtype format, uint2 bytes, float scale_inv) {
    return format == MG_E4M3 ? dequantized<T, MG_E4M3>(bytes, scale_inv) : dequantized<T, MG_E5M2>(bytes, scale_inv);
}

struct MaxBits {
    DEVICE uint32_t operator()(uint32_t a, uint32_t b) const { return a > b ? a : b; }
};

// The larger of each pair of 16-bit halves.
DEVICE uint32_t max_halves(uint32_t a, uint32_t b) {
    PTX_GPU(return __vmaxu2(a, b));
    PTX_SIM(return MaxBits()(a & 0xffff0000, b & 0xffff0000) | MaxBits()(a & 0xffff, b & 0xffff));
}

// A thread's amax of values of type T. It compares their bits, so NaN wins, and the order of the values cannot matter.
template <class T> struct Amax {
    uint32_t top = 0; // for a 16-bit T, one in each half

    template <int N> DEVICE void add(const Pack<T, N> &x) {
#pragma unroll
        for (const auto word : x.words) {
            if constexpr (sizeof(T) == 4) {
                top = MaxBits()(top, mg_abs_bits(word));
            } else {
                uint32_t halves = 0;
                memcpy(&halves, &word, sizeof word);
                top = max_halves(top, halves & 0x7fff7fff);
            }
        }
    }

    // The bits of the amax as a float.
    DEVICE uint32_t bits() const {
        if constexpr (sizeof(T) == 4)
            return top;
        else
            return mg_abs_bits(ptx::unpack<T>(max_halves(top, top >> 16)).x);
    }

    // *amax = max(*amax, the block's amax), unless `amax` is null. All the threads call it, once, and whole warps.
    DEVICE void record(float *amax) const {
        __shared__ uint32_t of_warps[WARP];
        if (!amax)
            return;
        const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / WARP;
        const uint32_t of_warp = warp_reduce(bits(), MaxBits());
        if (thread % WARP == 0)
            of_warps[thread / WARP] = of_warp;
        __syncthreads();
        if (thread >= WARP)
            return;
        const uint32_t of_block = warp_reduce(thread < warps ? of_warps[thread] : 0, MaxBits());
        if (thread == 0)
            atomicMax(reinterpret_cast<uint32_t *>(amax), of_block);
    }
};
