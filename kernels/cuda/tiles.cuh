// Tiles for the tensor cores: in global memory, in shared memory, and in accumulators.
#pragma once
#include "common.cuh"

// One head's vectors, a row for each token.
template <class T> struct Matrix {
    T *data;
    int64_t pitch;
    DEVICE T *operator[](int row) const { return data + row * pitch; }
};

// The warp's index in its block, as a value that the compiler knows to be the same in every lane.
DEVICE int warp_number() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

// ---- Accumulators. Their layout is the same for mma.sync and wgmma. A warp holds 16 rows of 2 * R columns, and a
// lane's value i is in row lane_row() + 8 * row_of(i) and column lane_column() + column(i) ----

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int lane_row() { return lane() / 4; }
DEVICE int lane_column() { return lane() % 4 * 2; }
DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column(int i) { return i / 4 * 8 + i % 2; }

template <int R> DEVICE void scale_rows(float (&x)[R], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < R; i++)
        x[i] *= factors[row_of(i)];
}

// Transposes a 4 x 4 matrix of words within each quad of lanes: lane q receives words[q] of all four.
DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
        const bool upper = lane() & distance;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i & distance)
                continue;
            const uint32_t got = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + distance], distance);
            words[i] = upper ? got : words[i];
            words[i + distance] = upper ? words[i + distance] : got;
        }
    }
}

// Stores factor * x in the rows from `first_row` on, clipped to `rows` and `columns`, 16 bytes at a time.
template <class T, int R>
DEVICE void store_rows(Matrix<T> to, int first_row, int rows, int columns, const float (&x)[R], float factor = 1) {
    constexpr int PACKS = R / 4; // in a row
#pragma unroll
    for (int first = 0; first < 2 * PACKS; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const int i = (first + j) % PACKS * 4 + (first + j) / PACKS * 2;
            words[j] = ptx::pack<T>(x[i] * factor, x[i + 1] * factor);
        }
        transpose_quad(words);
        const int mine = first + lane() % 4, lower = first + 3 >= PACKS && (first >= PACKS || mine >= PACKS);
        const int row = first_row + lane_row() + 8 * lower, at = (mine - lower * PACKS) * PACK;
        if (row < rows && at < columns) // nvcc splits a plain store of these words into four
            __stcg(reinterpret_cast<uint4 *>(to[row] + at), uint4{words[0], words[1], words[2], words[3]});
    }
}

// ---- Shared memory, filled by asynchronous copies and multiplied with mma.sync ----

// A row is padded to an odd multiple of 16 bytes, so that the eight rows of an ldmatrix lie in different banks.
template <class T, int D> struct alignas(16) Row { T channels[D + PACK]; };

// Starts copying the rows from `first` on. Rows from `end` on, and channels from `width` on, become zeros.
template <int THREADS, class T, int D, int ROWS>
DEVICE void copy_tile(Row<T, D> (&tile)[ROWS], Matrix<T> from, int first, int end, int width) {
    constexpr int LANES = D <= 32 ? 4 : D <= 64 ? 8 : D <= 128 ? 16 : 32, STEP = THREADS / LANES;
    static_assert(ROWS % STEP == 0);
    const int row = threadIdx.x / LANES, channel = threadIdx.x % LANES * PACK;
    if (channel >= D)
        return;
    const int rows = channel < width ? end - first - row : 0;
    const T *source = from[first + row] + channel;
#pragma unroll
    for (int i = 0; i < ROWS; i += STEP, source += STEP * from.pitch)
        ptx::cp_async(tile[row + i].channels + channel, source, i < rows ? 16 : 0);
}

// Adds a * b to the 16 columns of x from `first` on.
template <class T, int R> DEVICE void mma_16(float (&x)[R], int first, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma_m16n8k16<T>(reinterpret_cast<float(&)[4]>(x[first / 2]), a, b[0], b[1]);
    ptx::mma_m16n8k16<T>(reinterpret_cast<float(&)[4]>(x[first / 2 + 4]), a, b[2], b[3]);
}

// x += left * right^T, for 16 * M rows of `left` and 2 * R of `right`.
template <class T, int D, int M, int R>
DEVICE void warp_gemm_nt(float (&x)[M][R], const Row<T, D> *left, const Row<T, D> *right) {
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
