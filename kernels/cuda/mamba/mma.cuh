// What the two walks on tensor cores share. A block's last warps are its carriers: each keeps 16 rows of the head's
// state in fp32 accumulators from the first chunk to the last. The warps before them, the helpers, start the copies and
// do all that needs no state. Two barriers in each chunk pass results between the two kinds.
#pragma once
#include "scan.cuh"

namespace mamba {

// Returns body(T(), P): heads are padded with zeros to P channels, and states to STATE.
template <class Body> int with_tiled_head(const Args &a, Body body) {
    auto typed = [&](auto width) { return a.dtype == MG_BF16 ? body(bf16(), width) : body(fp16(), width); };
    return a.head_size <= 64 ? typed(std::integral_constant<int, 64>()) : typed(std::integral_constant<int, 80>());
}

// What a block may have on compute capability 8.6, 8.9 and 12.0. Every other card that megac runs on allows more.
constexpr int LEAST_SHARED_BYTES = 99 << 10;

template <int P> constexpr int CARRIERS = P / 16;
constexpr int BANDS = Q / 16; // of 16 tokens, in a chunk

// The two kinds of warp reach it in different code.
template <int BLOCK> DEVICE void meet() { ptx::barrier_sync(1, BLOCK); }

// 16 x 16 values of a 16-bit type, spread over a warp.
struct Square {
    uint32_t words[4];
    // A left operand becomes the right operand that is its transpose, and the reverse.
    DEVICE Square flipped() const { return {{words[0], words[2], words[1], words[3]}}; }
    // A left operand's values lie as an accumulator's do.
    template <class T> DEVICE float at(int i) const {
        const float2 pair = ptx::unpack<T>(words[i / 2]);
        return i % 2 ? pair.y : pair.x;
    }
};

template <bool RIGHT, class T, int D> DEVICE Square operand(const Row<T, D> *tile, int row, int column) {
    Square square;
    ptx::ldmatrix<RIGHT>(square.words, tile[row + lane() % 16].channels + column + lane() / 16 * 8);
    return square;
}

// The squares of a chunk's Q x Q matrix that are not above the diagonal. Each lies as ldmatrix reads it: four matrices
// of 8 x 8, one after the other. So it needs no padding against bank conflicts.
struct alignas(16) Triangle {
    uint32_t words[BANDS * (BANDS + 1) / 2][4 * WARP];

    static DEVICE int index(int row, int column) { return row / 16 * (row / 16 + 1) / 2 + column / 16; }
    DEVICE void put(int row, int column, const Square &square) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[index(row, column)][i * WARP + lane()] = square.words[i];
    }
};
template <bool RIGHT> DEVICE Square operand(const Triangle *triangle, int row, int column) {
    Square square;
    ptx::ldmatrix<RIGHT>(square.words, triangle->words[Triangle::index(row, column)] + 4 * lane());
    return square;
}

template <class Tile> DEVICE Square left(const Tile *tile, int row, int column) {
    return operand<false>(tile, row, column);
}
template <class Tile> DEVICE Square right(const Tile *tile, int row, int column) {
    return operand<true>(tile, row, column);
}
template <class Tile> DEVICE Square left_transposed(const Tile *tile, int row, int column) {
    return right(tile, row, column).flipped();
}

// Rounds 16 columns of x, from `first` on, to a left operand.
template <class T, int R> DEVICE Square rounded_square(const float (&x)[R], int first) {
    Square square;
#pragma unroll
    for (int i = 0; i < 4; i++)
        square.words[i] = ptx::pack<T>(x[first / 2 + 2 * i], x[first / 2 + 2 * i + 1]);
    return square;
}

template <class T, int D> DEVICE void put(Row<T, D> *tile, int row, int first, const Square &square) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        *reinterpret_cast<uint32_t *>(tile[row + lane_row() + 8 * row_of(2 * i)].channels + first + lane_column() +
                                      column(2 * i)) = square.words[i];
}

template <class T, int R> DEVICE void add_product(float (&x)[R], int first, const Square &a, const Square &b) {
    mma_16<T>(x, first, a.words, b.words);
}

// Multiplies the row of each token by its factor.
template <int M, int R> DEVICE void scale_tokens(float (&x)[M][R], const float *factors) {
#pragma unroll
    for (int band = 0; band < M; band++)
        scale_rows(x[band], {factors[16 * band + lane_row()], factors[16 * band + lane_row() + 8]});
}

// A Triangle is computed in strips of 16 rows and 32 columns.
struct Strip {
    static constexpr int COUNT = 6;
    int row, first;

    DEVICE explicit Strip(int number) : row(16 * (number < 4 ? number : number - 2)), first(number < 4 ? 0 : 32) {}
    DEVICE int i(int value) const { return row + lane_row() + 8 * row_of(value); }
    DEVICE int j(int value) const { return first + lane_column() + column(value); }

    template <class T> DEVICE void write(Triangle &triangle, const float (&x)[16]) const {
        triangle.put(row, first, rounded_square<T>(x, 0));
        if (first + 16 <= row)
            triangle.put(row, first + 16, rounded_square<T>(x, 16));
    }
};

// x += rows * state^T, where part(n) gives 16 rows of the state from column n on.
template <class T, int M, class Part> DEVICE void read_out(float (&x)[M][8], const Row<T, STATE> *rows, Part part) {
#pragma unroll
    for (int n = 0; n < STATE; n += 16) {
        const Square transposed = part(n).flipped();
#pragma unroll
        for (int band = 0; band < M; band++)
            add_product<T>(x[band], 0, left(rows, 16 * band, n), transposed);
    }
}

// Of the loop over a chunk's bands in State::carry. Unrolled for Blackwell, the kernels of 128 registers spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int CARRY_UNROLL = 1;
#else
constexpr int CARRY_UNROLL = BANDS;
#endif

// A carrier's rows of the state, or of its gradient: those of the head's channels from `channel` on.
template <class T> struct State {
    int channel;
    float values[STATE / 2] = {};

    DEVICE Square rounded(int n) const { return rounded_square<T>(values, n); }

    // state = lambda * state + (weights heads)^T rows.
    template <int UNROLL = CARRY_UNROLL, int P>
    DEVICE void carry(float lambda, const float (&weights)[Q], const Row<T, P> *heads, const Row<T, STATE> *rows) {
        scale_rows(values, {lambda, lambda});
#pragma unroll UNROLL
        for (int k = 0; k < Q; k += 16) {
            const Square given = left_transposed(heads, k, channel);
            float weighted[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                weighted[i] = given.at<T>(i) * weights[k + lane_column() + column(i)];
            const Square a = rounded_square<T>(weighted, 0);
#pragma unroll
            for (int n = 0; n < STATE; n += 16)
                add_product<T>(values, n, a, right(rows, k, n));
        }
    }
};

} // namespace mamba
