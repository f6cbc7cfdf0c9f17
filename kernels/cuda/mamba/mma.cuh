// What the scan's two tensor-core kernels share. They are warp-specialized. A block's last warps are the state warps:
// each keeps 16 rows of the head's state in fp32 accumulators, through all the chunks. The warps before them, the
// helpers, start the copies and do all the work that needs no state. Two barriers in each chunk pass results between
// the two kinds.
#pragma once
#include "scan.cuh"

namespace mamba {

// Returns body(T(), P): heads are padded with zeros to P channels, and states to STATE.
template <class Body> int with_tiled_head(const Args &a, Body body) {
    auto typed = [&](auto width) { return a.dtype == MG_BF16 ? body(bf16(), width) : body(fp16(), width); };
    return a.head_size <= 64 ? typed(std::integral_constant<int, 64>()) : typed(std::integral_constant<int, 80>());
}

// A block's limit on compute capability 8.6, 8.9 and 12.0. Every other GPU that megac supports allows more.
constexpr int MIN_SHARED_BYTES = 99 << 10;

template <int P> constexpr int STATE_WARPS = P / 16;
constexpr int ROW_TILES = Q / 16; // tiles of 16 tokens in a chunk

// A named barrier, because helpers and state warps reach it from different code.
template <int BLOCK> DEVICE void chunk_barrier() { ptx::barrier_sync(1, BLOCK); }

// An MMA operand: 16 x 16 values of a 16-bit type, spread over a warp.
struct Fragment {
    uint32_t words[4];
    // A left operand becomes the right operand that is its transpose, and the reverse.
    DEVICE Fragment transposed_operand() const { return {{words[0], words[2], words[1], words[3]}}; }
    // A left operand's values have the same layout as an accumulator's.
    template <class T> DEVICE float at(int i) const {
        const float2 pair = ptx::unpack<T>(words[i / 2]);
        return i % 2 ? pair.y : pair.x;
    }
};

template <bool RIGHT, class T, int D> DEVICE Fragment load_operand(const Row<T, D> *tile, int row, int column) {
    Fragment fragment;
    ptx::ldmatrix<RIGHT>(fragment.words, tile[row + lane() % 16].channels + column + lane() / 16 * 8);
    return fragment;
}

// The 16 x 16 blocks of a chunk's Q x Q matrix that are not above the diagonal. Each is stored as ldmatrix reads it, as
// four consecutive 8 x 8 matrices, so it needs no padding against bank conflicts.
struct alignas(16) LowerTriangle {
    uint32_t words[ROW_TILES * (ROW_TILES + 1) / 2][4 * WARP];

    static DEVICE int index(int row, int column) { return row / 16 * (row / 16 + 1) / 2 + column / 16; }
    DEVICE void store_fragment(int row, int column, const Fragment &fragment) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[index(row, column)][i * WARP + lane()] = fragment.words[i];
    }
};
template <bool RIGHT> DEVICE Fragment load_operand(const LowerTriangle *triangle, int row, int column) {
    Fragment fragment;
    ptx::ldmatrix<RIGHT>(fragment.words, triangle->words[LowerTriangle::index(row, column)] + 4 * lane());
    return fragment;
}

template <class Tile> DEVICE Fragment load_left(const Tile *tile, int row, int column) {
    return load_operand<false>(tile, row, column);
}
template <class Tile> DEVICE Fragment load_right(const Tile *tile, int row, int column) {
    return load_operand<true>(tile, row, column);
}
template <class Tile> DEVICE Fragment load_left_transposed(const Tile *tile, int row, int column) {
    return load_right(tile, row, column).transposed_operand();
}

// Rounds 16 columns of x, from `first` on, to a left operand.
template <class T, int R> DEVICE Fragment to_fragment(const float (&x)[R], int first) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; i++)
        fragment.words[i] = ptx::pack<T>(x[first / 2 + 2 * i], x[first / 2 + 2 * i + 1]);
    return fragment;
}

template <class T, int D> DEVICE void store_fragment(Row<T, D> *tile, int row, int first, const Fragment &fragment) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        *reinterpret_cast<uint32_t *>(tile[row + lane_row() + 8 * row_of(2 * i)].channels + first + lane_column() +
                                      column(2 * i)) = fragment.words[i];
}

template <class T, int R> DEVICE void mma_add(float (&x)[R], int first, const Fragment &a, const Fragment &b) {
    mma_16<T>(x, first, a.words, b.words);
}

// Multiplies the row of each token by its factor.
template <int M, int R> DEVICE void scale_tokens(float (&x)[M][R], const float *factors) {
#pragma unroll
    for (int row_tile = 0; row_tile < M; row_tile++)
        scale_rows(x[row_tile], {factors[16 * row_tile + lane_row()], factors[16 * row_tile + lane_row() + 8]});
}

// A LowerTriangle is computed in strips of 16 rows and 32 columns.
struct Strip {
    static constexpr int COUNT = 6;
    int row, first;

    DEVICE explicit Strip(int number) : row(16 * (number < 4 ? number : number - 2)), first(number < 4 ? 0 : 32) {}
    DEVICE int i(int value) const { return row + lane_row() + 8 * row_of(value); }
    DEVICE int j(int value) const { return first + lane_column() + column(value); }

    template <class T> DEVICE void write(LowerTriangle &triangle, const float (&x)[16]) const {
        triangle.store_fragment(row, first, to_fragment<T>(x, 0));
        if (first + 16 <= row)
            triangle.store_fragment(row, first + 16, to_fragment<T>(x, 16));
    }
};

// x += rows * state^T, where part(n) gives 16 rows of the state from column n on.
template <class T, int M, class Part>
DEVICE void multiply_by_state(float (&x)[M][8], const Row<T, STATE> *rows, Part part) {
#pragma unroll
    for (int n = 0; n < STATE; n += 16) {
        const Fragment transposed = part(n).transposed_operand();
#pragma unroll
        for (int row_tile = 0; row_tile < M; row_tile++)
            mma_add<T>(x[row_tile], 0, load_left(rows, 16 * row_tile, n), transposed);
    }
}

// How far the token loop of State::update is unrolled. Unrolled for Blackwell, the kernels of 128 registers spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int UPDATE_UNROLL = 1;
#else
constexpr int UPDATE_UNROLL = ROW_TILES;
#endif

// A state warp's 16 rows of the state, or of its gradient: the head's channels from `channel` on.
template <class T> struct State {
    int channel;
    float values[STATE / 2] = {};

    DEVICE Fragment rounded(int n) const { return to_fragment<T>(values, n); }

    // state = lambda * state + (weights heads)^T rows.
    template <int UNROLL = UPDATE_UNROLL, int P>
    DEVICE void update(float lambda, const float (&weights)[Q], const Row<T, P> *heads, const Row<T, STATE> *rows) {
        scale_rows(values, {lambda, lambda});
#pragma unroll UNROLL
        for (int k = 0; k < Q; k += 16) {
            const Fragment given = load_left_transposed(heads, k, channel);
            float weighted[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                weighted[i] = given.at<T>(i) * weights[k + lane_column() + column(i)];
            const Fragment a = to_fragment<T>(weighted, 0);
#pragma unroll
            for (int n = 0; n < STATE; n += 16)
                mma_add<T>(values, n, a, load_right(rows, k, n));
        }
    }
};

} // namespace mamba
