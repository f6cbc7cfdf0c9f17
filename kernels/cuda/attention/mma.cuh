// Tiles in shared memory, filled by asynchronous copies and multiplied with mma.sync.
#pragma once
#include "fragments.cuh"

namespace attention {

// Returns body(T(), D): the kernels work on heads padded with zeros to D channels.
template <class Body> int with_mma_head(const Args &a, Body body) { return with_head<32, 64, 80, 96, 128>(a, body); }

// An odd number of 16-byte pieces, so that the eight rows of an ldmatrix lie in different banks.
template <class T, int D> struct alignas(16) Row { T channels[D + PACK]; };

// Starts copying the rows from `first` on. Rows from `end` on, and channels past the head, become zeros.
template <int THREADS, class T, int D, int ROWS>
DEVICE void copy_tile(Row<T, D> (&tile)[ROWS], Matrix<T> from, int first, int end, int head_size) {
    constexpr int LANES = D <= 32 ? 4 : D <= 64 ? 8 : 16, STEP = THREADS / LANES;
    static_assert(ROWS % STEP == 0);
    const int row = threadIdx.x / LANES, channel = threadIdx.x % LANES * PACK;
    if (channel >= D)
        return;
    const int rows = channel < head_size ? end - first - row : 0;
    const T *source = from[first + row] + channel;
#pragma unroll
    for (int i = 0; i < ROWS; i += STEP, source += STEP * from.pitch)
        ptx::cp_async(tile[row + i].channels + channel, source, i < rows ? 16 : 0);
}

// Calls use(step, stage) for each step, while the copies that copy(step, stage) starts for the next are in flight.
// Copies started earlier have arrived by the first use.
template <class Copy, class Use> DEVICE void in_two_stages(int steps, Copy copy, Use use) {
    copy(0, 0);
    for (int step = 0; step < steps; step++) {
        ptx::cp_async_commit();
        ptx::cp_async_wait<0>();
        __syncthreads();
        if (step + 1 < steps)
            copy(step + 1, (step + 1) % 2);
        use(step, step % 2);
    }
}

// Adds a * b to the 16 columns of x from `first` on.
template <class T, int R> DEVICE void mma_16(float (&x)[R], int first, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma_m16n8k16<T>(reinterpret_cast<float(&)[4]>(x[first / 2]), a, b[0], b[1]);
    ptx::mma_m16n8k16<T>(reinterpret_cast<float(&)[4]>(x[first / 2 + 4]), a, b[2], b[3]);
}

// x += left * right^T, for 16 * M rows of `left` and 2 * R of `right`.
template <class T, int D, int M, int R>
DEVICE void multiply_transposed(float (&x)[M][R], const Row<T, D> *left, const Row<T, D> *right) {
#pragma unroll
    for (int k = 0; k < D; k += 16) {
        uint32_t a[M][4], b[4];
#pragma unroll
        for (int m = 0; m < M; m++)
            ptx::ldmatrix(a[m], left[16 * m + lane() % 16].channels + k + lane() / 16 * 8);
#pragma unroll
        for (int n = 0; n < 2 * R; n += 16) {
            ptx::ldmatrix(b, right[n + lane() % 8 + lane() / 16 * 8].channels + k + lane() / 8 % 2 * 8);
#pragma unroll
            for (int m = 0; m < M; m++)
                mma_16<T>(x[m], n, a[m], b);
        }
    }
}

// x[m] += left[m] * right.
template <class T, int D, int M, int STEPS>
DEVICE void multiply(float (&x)[M][D / 2], const uint32_t (*left)[STEPS][4], const Row<T, D> *right) {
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
DEVICE void multiply(float (&x)[M][D / 2], const float (&weights)[M][R], const Row<T, D> *right) {
    uint32_t left[M][R / 8][4];
#pragma unroll
    for (int m = 0; m < M; m++)
        to_operand<T>(left[m], weights[m]);
    multiply<T, D, M, R / 8>(x, left, right);
}

template <class T, int D, int KEYS> struct KeyStages {
    Row<T, D> k[2][KEYS], v[2][KEYS];

    // Calls use(first key, k, v) for each tile of a group's keys [first, end).
    template <int THREADS, class Use> DEVICE void for_each(const Args &a, int group, int first, int end, Use use) {
        auto copy = [&](int step, int stage) {
            copy_tile<THREADS>(k[stage], key_head<T>(a.k, group), first + step * KEYS, end, a.head_size);
            copy_tile<THREADS>(v[stage], key_head<T>(a.v, group), first + step * KEYS, end, a.head_size);
        };
        in_two_stages((end - first + KEYS - 1) / KEYS, copy,
                      [&](int step, int stage) { use(first + step * KEYS, k[stage], v[stage]); });
    }
};

} // namespace attention
