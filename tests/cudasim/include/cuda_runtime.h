// The CUDA C++ language for g++: qualifiers, built-in variables and device functions.
#pragma once
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cudasim.h"

#define CUDASIM 1
#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local // one copy for all fibers, in a segment that the simulator can find and poison

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;
constexpr int warpSize = 32;

template <class T> cudaError_t cudaMalloc(T **p, size_t bytes) {
    return cudaMalloc(reinterpret_cast<void **>(p), bytes);
}
template <class T> cudaError_t cudaMallocHost(T **p, size_t bytes) {
    return cudaMallocHost(reinterpret_cast<void **>(p), bytes);
}
template <class... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), attribute, value);
}

// ---- Barriers, votes and shuffles ----

inline void __syncthreads() { cudasim::sync_block(false); }
inline int __syncthreads_count(int predicate) { return cudasim::sync_block(predicate); }
inline int __syncthreads_or(int predicate) { return cudasim::sync_block(predicate) != 0; }
inline int __syncthreads_and(int predicate) { return cudasim::sync_block(!predicate) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { cudasim::ballot(mask, false); }
inline void __threadfence() { cudasim::threadfence(); }
inline void __threadfence_block() {}
inline void __nanosleep(unsigned) { cudasim::yield(); }
[[noreturn]] inline void __trap() { cudasim::fail("__trap()"); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return cudasim::ballot(mask, predicate); }
inline int __any_sync(unsigned mask, int predicate) { return cudasim::ballot(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return cudasim::ballot(mask, !predicate) == 0; }

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    static_assert(sizeof(T) <= 8 && (std::is_arithmetic_v<T> || sizeof(T) <= 4), "CUDA shuffles only scalars");
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = cudasim::shuffle(mask, bits, (cudasim::lane() & -width) | (source & (width - 1)));
    memcpy(static_cast<void *>(&value), &bits, sizeof value);
    return value;
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    const unsigned self = cudasim::lane() % width;
    return __shfl_sync(mask, value, self >= delta ? self - delta : self, width);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    const unsigned self = cudasim::lane() % width;
    return __shfl_sync(mask, value, self + delta < unsigned(width) ? self + delta : self, width);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    const int self = cudasim::lane(), other = self ^ (bits & 31);
    return __shfl_sync(mask, value, other / width <= self / width ? other : self);
}

// ---- Atomics: a fiber is never interrupted, so plain code will do ----

#define CUDASIM_ATOMIC(name, result)                                      \
    template <class T> T name(T *address, std::common_type_t<T> value) {  \
        cudasim::note_atomic(address, sizeof(T), !std::is_integral_v<T>); \
        const T old = *address;                                           \
        *address = result;                                                \
        return old;                                                       \
    }
// clang-format off
CUDASIM_ATOMIC(atomicAdd, old + value) CUDASIM_ATOMIC(atomicSub, old - value) CUDASIM_ATOMIC(atomicExch, value)
CUDASIM_ATOMIC(atomicAnd, old & value) CUDASIM_ATOMIC(atomicOr, old | value) CUDASIM_ATOMIC(atomicXor, old ^ value)
CUDASIM_ATOMIC(atomicMin, value < old ? value : old) CUDASIM_ATOMIC(atomicMax, value > old ? value : old)
CUDASIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
    // clang-format on
    inline float2 atomicAdd(float2 *p, float2 v) {
    return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y)};
}
inline float4 atomicAdd(float4 *p, float4 v) {
    return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y), atomicAdd(&p->z, v.z), atomicAdd(&p->w, v.w)};
}
template <class T> T atomicCAS(T *address, std::common_type_t<T> expected, std::common_type_t<T> value) {
    cudasim::note_atomic(address, sizeof(T), false);
    const T old = *address;
    if (old == expected)
        *address = value;
    else
        cudasim::yield(); // the caller may be spinning on a lock
    return old;
}

// ---- Scalar functions. The fast approximations are exact here ----

#define __expf expf // macros, because glibc declares these names without exporting them
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define rsqrtf(x) (1.f / sqrtf(x))
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1.f / x; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline unsigned __float_as_uint(float x) { return cudasim::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return cudasim::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return cudasim::bit_cast<float>(x); }
inline float __int_as_float(int x) { return cudasim::bit_cast<float>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
template <class A, class B, class R = decltype(+A() + +B())> R min(A a, B b) { return R(b) < R(a) || a != a ? b : a; }
template <class A, class B, class R = decltype(+A() + +B())> R max(A a, B b) { return R(b) > R(a) || a != a ? b : a; }
template <class T> T __ldg(const T *p) { return *p; }
template <class T> T __ldcg(const T *p) { return cudasim::note_read("__ldcg", p, sizeof *p), *p; }
template <class T> T __ldcs(const T *p) { return *p; }
template <class T> void __stcs(T *p, T value) { *p = value; }
template <class T> void __stcg(T *p, T value) { cudasim::note_write("__stcg", p, sizeof *p), *p = value; }
inline size_t __cvta_generic_to_shared(const void *p) { return cudasim::shared_address(p); }
