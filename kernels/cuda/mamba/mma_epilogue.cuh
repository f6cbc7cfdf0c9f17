// The epilogues of the scan's backward pass: row and column sums of accumulators, and additions to dB and dC.
#pragma once
#include "mma.cuh"

namespace mamba {

// Adds up the lanes' sums for a warp's 16 rows.
DEVICE void write_row_sums(float *to, const float (&sums)[2]) {
    const bool second = lane() % 2;
    float sum = (second ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, second ? sums[0] : sums[1], 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    if (lane() % 4 < 2)
        to[lane_row() + 8 * second] = sum;
}

// The same for 32 columns. Each exchange halves the sums that a lane has left.
DEVICE void write_column_sums(float *to, float (&sums)[8]) {
#pragma unroll
    for (int left = 4; left; left /= 2) {
        const bool upper = lane_row() & left;
#pragma unroll
        for (int i = 0; i < left; i++)
            sums[i] = (upper ? sums[i + left] : sums[i]) +
                      __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[i + left], 4 * left);
    }
    to[lane_row() / 2 * 8 + lane_column() + lane_row() % 2] = sums[0];
}

// to[token] = the dot product of its row of x with its row of `tile`, from column `first` on.
template <class T, int D, int M, int R>
DEVICE void write_dots(float *to, const float (&x)[M][R], const Row<T, D> *tile, int first) {
#pragma unroll
    for (int row_tile = 0; row_tile < M; row_tile++) {
        float sums[2] = {};
#pragma unroll
        for (int n = 0; n < 2 * R; n += 16) {
            const Fragment other = load_left(tile, 16 * row_tile, first + n);
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[row_of(i)] = fmaf(x[row_tile][n / 2 + i], other.at<T>(i), sums[row_of(i)]);
        }
        write_row_sums(to + 16 * row_tile, sums);
    }
}

// No other block touches this address until this one has signaled. The atomic only avoids waiting for a load.
template <bool IS_FIRST> DEVICE void add_four(float *to, float4 four) {
    if (IS_FIRST)
        return __stcg(reinterpret_cast<float4 *>(to), four);
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    atomicAdd(reinterpret_cast<float4 *>(to), four);
#else
    atomicAdd(to, four.x), atomicAdd(to + 1, four.y), atomicAdd(to + 2, four.z), atomicAdd(to + 3, four.w);
#endif
}

// `to` begins at the chunk's first token and at x's first column.
template <bool IS_FIRST, int R>
DEVICE void accumulate_bc(Matrix<float> to, int rows, int columns, const float (&x)[ROW_TILES][R]) {
    float *sums = to[lane_row()] + BcAccumulator::column_offset(lane_column());
#pragma unroll
    for (int row = 0; row < Q; row += 8, sums += 8 * to.pitch) {
#pragma unroll
        for (int n = 0; n < 2 * R; n += 16) {
            const float *values = x[row / 16] + n / 2 + row / 8 % 2 * 2;
            if (row < rows - lane_row() && n < columns)
                add_four<IS_FIRST>(sums + n, float4{values[0], values[1], values[4], values[5]});
        }
    }
}

} // namespace mamba
