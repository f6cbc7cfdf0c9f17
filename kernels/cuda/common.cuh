// What every CUDA kernel shares: the stream, launches, error checks, 128-bit packs, and sums in a fixed order.
#pragma once
#include <string.h>

#include "kernels/kernels.h"
#include "ptx.cuh"

using ptx::bf16;
using ptx::fp16;

// ---- Host code ----

struct DeviceProperties {
    int sm_count, major, minor;
    int shared_bytes; // the most that one block may ask for
};
extern DeviceProperties gpu;
extern const mg_core_api *core;
extern cudaStream_t stream; // all compute is queued here

// Returns 0, or -1 after reporting the error.
int check(cudaError_t status, const char *what);

// Device memory that lasts until the running op ends, or NULL with the error set.
template <class T> T *workspace(int64_t count) { return static_cast<T *>(core->workspace(core, count * sizeof(T))); }

template <class... Params, class... Args>
int launch(const char *name, void (*kernel)(Params...), dim3 grid, dim3 block, int shared_bytes, const Args &...args) {
    // Static and dynamic shared memory together need permission past 48 KiB; this leaves 16 KiB for the static part.
    if (shared_bytes > 32 << 10 &&
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), name) < 0)
        return -1;
#ifdef __CUDACC__
    kernel<<<grid, block, shared_bytes, stream>>>(args...);
#else
    cudasim::bind(name, kernel, grid, block, shared_bytes, stream)(args...);
#endif
    return check(cudaGetLastError(), name);
}

// Returns body(T()) for the C++ type T of a floating-point dtype.
template <class Body> int with_type(mg_dtype dtype, Body body) {
    return dtype == MG_BF16 ? body(bf16()) : dtype == MG_F16 ? body(fp16()) : body(float());
}

// The elements in one vectorized load or store, called a pack: 128 bits of a 16-bit type, or twice that of fp32.
constexpr int PACK = 8;

// Returns body(T(), width), where the constant `width` is PACK if `vectorized` and otherwise 1.
template <class Body> int with_type_and_width(mg_dtype dtype, bool vectorized, Body body) {
    return with_type(dtype, [&](auto type) {
        return vectorized ? body(type, std::integral_constant<int, PACK>())
                          : body(type, std::integral_constant<int, 1>());
    });
}

template <class... Pointers> bool aligned(Pointers... pointers) {
    return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// ---- Device code ----

#define DEVICE __device__ __forceinline__
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.44269504f;

DEVICE float mg_exp(float x) { return ptx::ex2_approx(x * LOG2_E); }
DEVICE float mg_reciprocal(float x) { return __fdividef(1.f, x); }
DEVICE int64_t global_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE int64_t global_threads() { return int64_t(gridDim.x) * blockDim.x; }
// x as it would be read back after a store as T.
template <class T> DEVICE float rounded(float x) { return float(T(x)); }

// N consecutive elements in their stored type, so that 16-bit values take half as many registers as floats.
template <class T, int N = PACK> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    static constexpr bool PAIRED = sizeof(T) == 2 && N % 2 == 0;
    std::conditional_t<PAIRED, uint32_t, T> words[PAIRED ? N / 2 : N];

    DEVICE float operator[](int i) const {
        if constexpr (!PAIRED) {
            return float(words[i]);
        } else if constexpr (ptx::is_bf16<T>) {
            return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
        } else {
            T pair[2];
            memcpy(static_cast<void *>(pair), &words[i / 2], sizeof pair);
            return float(pair[i % 2]);
        }
    }
};

template <class T, int N> DEVICE Pack<T, N> pack(const float (&values)[N]) {
    Pack<T, N> packed;
#pragma unroll
    for (int i = 0; i < int(sizeof packed.words / sizeof *packed.words); i++) {
        if constexpr (Pack<T, N>::PAIRED)
            packed.words[i] = ptx::pack<T>(values[2 * i], values[2 * i + 1]);
        else
            packed.words[i] = T(values[i]);
    }
    return packed;
}

// Elements [at, at + N) of an array of T. Their address is a multiple of the pack's alignment.
template <class T, int N = PACK> DEVICE Pack<T, N> load(const void *array, int64_t at) {
    const T *from = static_cast<const T *>(array) + at;
    if constexpr (sizeof(Pack<T, N>) % 16) {
        return *reinterpret_cast<const Pack<T, N> *>(from);
    } else {
        Pack<T, N> packed;
#pragma unroll
        for (int i = 0; i < int(sizeof packed / 16); i++) {
            const uint4 bits = reinterpret_cast<const uint4 *>(from)[i];
            memcpy(reinterpret_cast<char *>(&packed) + 16 * i, &bits, 16);
        }
        return packed;
    }
}

template <class T, int N> DEVICE void store(void *array, int64_t at, const Pack<T, N> &packed) {
    T *to = static_cast<T *>(array) + at;
    if constexpr (sizeof packed % 16) {
        *reinterpret_cast<Pack<T, N> *>(to) = packed;
    } else {
#pragma unroll
        for (int i = 0; i < int(sizeof packed / 16); i++) {
            uint4 bits;
            memcpy(&bits, reinterpret_cast<const char *>(&packed) + 16 * i, 16);
            reinterpret_cast<uint4 *>(to)[i] = bits;
        }
    }
}

template <class T, int N> DEVICE void store(void *array, int64_t at, const float (&values)[N]) {
    store(array, at, pack<T>(values));
}

struct Sum {
    DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces each group of `lanes` adjacent lanes, a power of two, and gives them all the result. The whole warp calls it.
template <class V, class Op> DEVICE V warp_reduce(V x, Op op, int lanes = WARP) {
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2)
        if (distance < lanes)
            x = op(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

// Reduces over a one-dimensional block of whole warps. Consecutive calls need no barrier between them.
template <class V, class Op> DEVICE V block_reduce(V x, Op op) {
    __shared__ V partial[WARP];
    x = warp_reduce(x, op);
    if (blockDim.x == WARP)
        return x;
    if (threadIdx.x % WARP == 0)
        partial[threadIdx.x / WARP] = x;
    __syncthreads();
    x = partial[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        x = op(x, partial[warp]);
    __syncthreads();
    return x;
}
