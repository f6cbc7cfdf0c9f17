// Helpers for memory-bound kernels: grid sizes, loads and stores of a run-time dtype, and column sums.
#pragma once
#include "backend.cuh"
#include "kernels/scalar.h"

constexpr int THREADS = 256;

// A thread takes `each` items, a block's width apart, and loads them all before it uses the first.
inline unsigned blocks_for(int64_t items, int each = 1) { return unsigned(mg_ceil_div(items, THREADS * each)); }
DEVICE int64_t item(int number, int each) { return (int64_t(blockIdx.x) * each + number) * THREADS + threadIdx.x; }

// Enough whole warps for `items`, up to a limit.
inline int threads_for(int64_t items, int limit = THREADS) { return int(mg_min(mg_round_up(items, WARP), limit)); }

template <class T, int N> DEVICE void unpack(const Pack<T, N> &packed, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] = packed[i];
}

template <int N> DEVICE void load_floats(mg_dtype dtype, const void *array, int64_t at, float (&values)[N]) {
    if (dtype == MG_BF16)
        unpack(load<bf16, N>(array, at), values);
    else if (dtype == MG_F16)
        unpack(load<fp16, N>(array, at), values);
    else
        unpack(load<float, N>(array, at), values);
}

template <int N> DEVICE void store_floats(mg_dtype dtype, void *array, int64_t at, const float (&values)[N]) {
    if (dtype == MG_BF16)
        store<bf16>(array, at, values);
    else if (dtype == MG_F16)
        store<fp16>(array, at, values);
    else
        store<float>(array, at, values);
}

// One element of any dtype.
DEVICE float read_float(mg_dtype dtype, const void *array, int64_t at) {
    if (!mg_is_float(dtype))
        return float(mg_load_integer(dtype, array, at));
    float value[1];
    load_floats(dtype, array, at, value);
    return value[0];
}

DEVICE void write_float(mg_dtype dtype, void *array, int64_t at, float value) {
    const float values[] = {value};
    if (mg_is_float(dtype))
        store_floats(dtype, array, at, values);
    else
        mg_store_integer(dtype, array, at, dtype == MG_BOOL ? value != 0 : mg_to_integer(value));
}

// ---- Column sums in a fixed order. A block is WARP lanes wide, and its blockDim.y slices divide the rows. ----

constexpr int SLICES = THREADS / WARP;

// Gives the threads of slice 0 the total over all slices.
template <int MAX_SLICES, int N> DEVICE void reduce_slices(float (&sums)[N]) {
    __shared__ float slices[MAX_SLICES][N][WARP];
#pragma unroll
    for (int i = 0; i < N; i++)
        slices[threadIdx.y][i][threadIdx.x] = sums[i];
    __syncthreads();
    for (unsigned slice = 1; threadIdx.y == 0 && slice < blockDim.y; slice++) {
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] += slices[slice][i][threadIdx.x];
    }
}
