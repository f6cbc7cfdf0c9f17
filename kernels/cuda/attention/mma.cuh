// What attention's mma.sync kernels share.
#pragma once
#include "fragments.cuh"

namespace attention {

// Returns body(T(), D): the kernels work on heads padded with zeros to D channels.
template <class Body> int with_mma_head(const Args &a, Body body) {
    return with_head<32, 64, 80, 96, 128, MAX_TILED_QK>(a, body);
}

// Calls compute(step, stage) for each step, while the asynchronous copies that copy(step, stage) starts for the next
// step are in flight. Copies that the caller started earlier have arrived by the first compute.
template <class Copy, class Compute> DEVICE void double_buffered(int steps, Copy copy, Compute compute) {
    copy(0, 0);
    for (int step = 0; step < steps; step++) {
        ptx::cp_async_commit();
        ptx::cp_async_wait<0>();
        __syncthreads();
        if (step + 1 < steps)
            copy(step + 1, (step + 1) % 2);
        compute(step, step % 2);
    }
}

// x[m] += left[m] * right.
template <class T, int D, int M, int STEPS>
DEVICE void warp_gemm(float (&x)[M][D / 2], const uint32_t (*left)[STEPS][4], const Row<T, D> *right) {
#pragma unroll
    for (int k = 0; k < STEPS; k++) {
#pragma unroll
        for (int n = 0; n < D; n += 16) {
            uint32_t b[4];
            ptx::ldmatrix<true>(b, right[16 * k + lane() % 16].channels + n + lane() / 16 * 8);
#pragma unroll
            for (int m = 0; m < M; m++)
                mma_16<T>(x[m], n, left[m][k], b);
        }
    }
}

// The same, with weights that are first rounded to T.
template <class T, int D, int M, int R>
DEVICE void warp_gemm(float (&x)[M][D / 2], const float (&weights)[M][R], const Row<T, D> *right) {
    uint32_t left[M][R / 8][4];
#pragma unroll
    for (int m = 0; m < M; m++)
        to_operand<T>(left[m], weights[m]);
    warp_gemm<T, D, M, R / 8>(x, left, right);
}

template <class T, int D, int KEYS> struct KeyStages {
    Row<T, D> k[2][KEYS];
    Row<T, V_WIDTH<D>> v[2][KEYS];
    ColumnKeys columns[2][KEYS];

    // Calls compute(first key, k, v, column keys) for each tile of a group's keys [first, end).
    template <int THREADS, class Compute>
    DEVICE void for_each(const Args &a, const ColumnKeys *all_columns, int group, int first, int end, Compute compute) {
        auto copy = [&](int step, int stage) {
            copy_tile<THREADS>(k[stage], key_head<T>(a.k, group), first + step * KEYS, end, a.qk_size);
            copy_tile<THREADS>(v[stage], key_head<T>(a.v, group), first + step * KEYS, end, a.v_size);
            if (all_columns && threadIdx.x < KEYS)
                ptx::cp_async(&columns[stage][threadIdx.x], all_columns + first + step * KEYS + threadIdx.x);
        };
        double_buffered((end - first + KEYS - 1) / KEYS, copy,
                        [&](int step, int stage) { compute(first + step * KEYS, k[stage], v[stage], columns[stage]); });
    }
};

} // namespace attention
