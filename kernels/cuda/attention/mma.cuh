// What attention's mma.sync kernels share.
#pragma once
#include "fragments.cuh"

namespace attention {

// Returns body(T(), D, capped): the kernels work on heads padded with zeros to D channels.
template <class Body> int with_mma_head(const Args &a, Body body) {
    return with_head_and_cap<32, 64, 80, 96, 128, LATENT_QK, MAX_TILED_HEAD>(a, body);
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

// x[m] += left[m] * right, for the 2 * C channels of `right` from `first` on.
template <class T, int D, int M, int C, int STEPS>
DEVICE void warp_gemm(float (&x)[M][C], const uint32_t (*left)[STEPS][4], const Row<T, D> *right, int first = 0) {
#pragma unroll
    for (int k = 0; k < STEPS; k++) {
#pragma unroll
        for (int n = 0; n < 2 * C; n += 16) {
            uint32_t b[4];
            ptx::ldmatrix<true>(b, right[16 * k + lane() % 16].channels + first + n + lane() / 16 * 8);
#pragma unroll
            for (int m = 0; m < M; m++)
                mma_16<T>(x[m], n, left[m][k], b);
        }
    }
}

// The same, with weights that are first rounded to T.
template <class T, int D, int M, int C, int R>
DEVICE void warp_gemm(float (&x)[M][C], const float (&weights)[M][R], const Row<T, D> *right, int first = 0) {
    uint32_t left[M][R / 8][4];
#pragma unroll
    for (int m = 0; m < M; m++)
        to_operand<T>(left[m], weights[m]);
    warp_gemm<T, D, M, C, R / 8>(x, left, right, first);
}

// The tiles of the widest heads take all the 99 KB of shared memory that a block has on the smallest GPUs. So their
// kernels read the small arrays that go with a tile from global memory, and the others copy those with the tile.
template <int D> constexpr bool FILLS_SHARED = D == MAX_TILED_HEAD;
template <class Item, int COUNT, bool EMPTY> struct Staged { Item staged[2][COUNT]; };
template <class Item, int COUNT> struct Staged<Item, COUNT, true> {};

template <class T, int D, int KEYS> struct KeyStages : Staged<ColumnKeys, KEYS, FILLS_SHARED<D>> {
    Row<T, D> k[2][KEYS];
    Row<T, V_WIDTH<D>> v[2][KEYS];

    // Calls compute(first key, k, v, column keys) for each tile of a group's keys [first, end).
    template <int THREADS, class Compute>
    DEVICE void for_each(const Args &a, const ColumnKeys *all_columns, int group, int first, int end, Compute compute) {
        auto copy = [&](int step, int stage) {
            copy_tile<THREADS>(k[stage], key_head<T>(a.k, group), first + step * KEYS, end, a.qk_size);
            copy_tile<THREADS>(v[stage], key_head<T>(a.v, group), first + step * KEYS, end, a.v_size);
            if constexpr (!FILLS_SHARED<D>)
                if (all_columns && threadIdx.x < KEYS)
                    ptx::cp_async(&this->staged[stage][threadIdx.x], all_columns + first + step * KEYS + threadIdx.x);
        };
        double_buffered((end - first + KEYS - 1) / KEYS, copy, [&](int step, int stage) {
            const int key = first + step * KEYS;
            if constexpr (FILLS_SHARED<D>)
                compute(key, k[stage], v[stage], all_columns ? all_columns + key : nullptr);
            else
                compute(key, k[stage], v[stage], this->staged[stage]);
        });
    }
};

} // namespace attention
