// Casting a tile of 128 by 128 to FP8. A tile is all that a block scale depends on, and a block of threads holds it in
// registers, as SIDE by SIDE squares of 8 by 8 values. Half a warp covers a row of the tile, so every access to global
// memory is to 128 contiguous bytes or more. A kernel that casts twice needs a barrier between the two.
#pragma once
#include "elementwise.cuh"
#include "fp8.cuh"

constexpr int TILE = MG_FP8_BLOCK, SIDE = TILE / PACK;
static_assert(SIDE * SIDE == THREADS);

inline unsigned tile_count(int64_t rows, int64_t cols) { return mg_ceil_div(rows, TILE) * mg_ceil_div(cols, TILE); }

// The 8 FP8 values from element `at` on.
DEVICE uint2 &bytes_at(const void *q, int64_t at) {
    return *reinterpret_cast<uint2 *>(static_cast<char *>(const_cast<void *>(q)) + at);
}

// A thread's square of a matrix [rows, cols]. The tile ends at `end_col`, if that comes first.
struct Square {
    int64_t rows, cols, end_col, tile_row, tile_col;
    int down = threadIdx.x / SIDE, across = threadIdx.x % SIDE;
    int64_t row = tile_row + down * PACK, col = tile_col + across * PACK;

    DEVICE static Square of_block(int64_t rows, int64_t cols) {
        const unsigned tiles_across = mg_ceil_div(cols, TILE);
        return {rows, cols, cols, int64_t(blockIdx.x / tiles_across) * TILE, int64_t(blockIdx.x % tiles_across) * TILE};
    }

    // The same square of the left (0) or right (1) half of a matrix that is twice as wide.
    DEVICE Square in_half(int half) const {
        return {rows, 2 * cols, (half + 1) * cols, tile_row, half * cols + tile_col};
    }

    DEVICE bool has_row(int i, int64_t end_row) const { return col < end_col && row + i < end_row; }
    DEVICE int64_t offset(int i) const { return (row + i) * cols + col; }
};

template <class T> DEVICE void load_square(const Square &s, const void *from, Pack<T> (&x)[PACK]) {
#pragma unroll
    for (int i = 0; i < PACK; i++)
        x[i] = s.has_row(i, s.rows) ? load<T>(from, s.offset(i)) : Pack<T>{};
}

template <class T> DEVICE Amax<T> amax_of(const Pack<T> (&x)[PACK]) {
    Amax<T> amax;
#pragma unroll
    for (const Pack<T> &row : x)
        amax.add(row);
    return amax;
}

// ---- Transposes ----

// Byte i of the result is the one that nibble i of the selector numbers among the 8 bytes of a and b.
DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
#ifdef __CUDACC__
    return __byte_perm(a, b, selector);
#else
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= ((uint64_t(b) << 32 | a) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
#endif
}

DEVICE void transpose_4_by_4(uint32_t &a, uint32_t &b, uint32_t &c, uint32_t &d) {
    const uint32_t low_ab = permute_bytes(a, b, 0x5140), high_ab = permute_bytes(a, b, 0x7362);
    const uint32_t low_cd = permute_bytes(c, d, 0x5140), high_cd = permute_bytes(c, d, 0x7362);
    a = permute_bytes(low_ab, low_cd, 0x5410), b = permute_bytes(low_ab, low_cd, 0x7632);
    c = permute_bytes(high_ab, high_cd, 0x5410), d = permute_bytes(high_ab, high_cd, 0x7632);
}

// Each thread transposes its square, and swaps it for the one across the tile's diagonal.
DEVICE void store_transposed(const Square &s, void *transposed, uint2 (&b)[PACK]) {
    __shared__ uint2 squares[SIDE][PACK][SIDE]; // the XOR keeps both sides free of bank conflicts
#pragma unroll
    for (int i = 0; i < PACK; i += 4) {
        transpose_4_by_4(b[i].x, b[i + 1].x, b[i + 2].x, b[i + 3].x);
        transpose_4_by_4(b[i].y, b[i + 1].y, b[i + 2].y, b[i + 3].y);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        squares[s.across][i][s.down ^ s.across] = {b[i].x, b[i + 4].x};
        squares[s.across][i + 4][s.down ^ s.across] = {b[i].y, b[i + 4].y};
    }
    __syncthreads();
    const int64_t stride = mg_fp8_padded(s.rows), col = s.tile_col + s.down * PACK, row = s.tile_row + s.across * PACK;
    if (col >= s.end_col || row >= stride)
        return;
#pragma unroll
    for (int i = 0; i < PACK; i++)
        bytes_at(transposed, (col + i) * stride + row) = squares[s.down][i][s.down ^ s.across];
}

// ---- Casts. They take the shape from the square, and the rest from `a`. ----

// A row of 2-D scales is padded to a multiple of 4. The row's last tile zeroes the padding.
DEVICE void store_scale(float *scale_inv, mg_fp8_scaling scaling, int64_t rows, int64_t cols, int64_t row, int64_t col,
                        float scale) {
    if (!scale_inv)
        return;
    int64_t index = mg_fp8_scale_index(scaling, rows, cols, row, col);
    scale_inv[index] = 1 / scale;
    while (scaling == MG_BLOCKS_2D && col + TILE >= cols && ++index % 4)
        scale_inv[index] = 0;
}

// With the tensor's scale, or the tile's.
template <class T>
DEVICE void cast_with_one_scale(const mg_fp8_cast_args &a, const Square &s, const Pack<T> (&x)[PACK]) {
    const Amax<T> amax = amax_of(x);
    const int64_t index = mg_fp8_scale_index(a.scaling, s.rows, s.cols, s.tile_row, s.tile_col);
    const float scale = a.scaling == MG_PER_TENSOR ? mg_fp8_tensor_scale(&a)
                        : a.scale_from_amax
                            ? mg_fp8_block_scale(a.format, a.scale_from_amax[index])
                            : mg_fp8_block_scale(a.format, mg_bits_float(block_reduce(amax.bits(), MaxBits())));
    uint2 bytes[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        bytes[i] = cast_pack(a.format, x[i], scale);
        if (a.q && s.has_row(i, mg_fp8_stored_rows(a.scaling, s.rows)))
            bytes_at(a.q, s.offset(i)) = bytes[i];
    }
    if (a.transposed)
        store_transposed(s, a.transposed, bytes);
    amax.record(a.amax ? a.amax + index : nullptr);
    if (threadIdx.x == 0 && (blockIdx.x == 0 || a.scaling == MG_BLOCKS_2D)) {
        store_scale(a.scale_inv, a.scaling, s.rows, s.cols, s.row, s.col, scale);
        store_scale(a.transposed_scale_inv, a.scaling, s.cols, s.rows, s.col, s.row, scale);
    }
}

// The scale of the tile's row of which x is this thread's part.
template <class T> DEVICE float row_block_scale(mg_dtype format, const Pack<T> &x) {
    Amax<T> amax;
    amax.add(x);
    return mg_fp8_block_scale(format, mg_bits_float(warp_reduce(amax.bits(), MaxBits(), SIDE)));
}

template <class T> DEVICE void cast_row_blocks(const mg_fp8_cast_args &a, const Square &s, const Pack<T> (&x)[PACK]) {
    float own_scale = 1; // that of the square's row number `across`
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float scale = row_block_scale(a.format, x[i]);
        own_scale = i == s.across ? scale : own_scale;
        if (s.has_row(i, mg_fp8_padded(s.rows)))
            bytes_at(a.q, s.offset(i)) = cast_pack(a.format, x[i], scale);
    }
    if (s.across < PACK && s.row < mg_fp8_padded(s.rows))
        store_scale(a.scale_inv, MG_BLOCKS_1D, s.rows, s.cols, s.row + s.across, s.tile_col, own_scale);
}

// The scales of the tile's columns that this square has.
template <class T>
DEVICE Pack<float> column_block_scales(const mg_fp8_cast_args &a, const Square &s, const Pack<T> (&x)[PACK]) {
    __shared__ Pack<T> amax_of_squares[SIDE][SIDE];
    __shared__ Pack<float> scales[SIDE];
    Pack<T> top = {};
#pragma unroll
    for (const Pack<T> &row : x) {
#pragma unroll
        for (int i = 0; i < int(sizeof top / 4); i++) {
            if constexpr (sizeof(T) == 2)
                top.words[i] = max_halves(top.words[i], row.words[i] & 0x7fff7fff);
            else
                top.words[i] = mg_bits_float(MaxBits()(mg_float_bits(top.words[i]), mg_abs_bits(row.words[i])));
        }
    }
    store(amax_of_squares, threadIdx.x * PACK, top);
    __syncthreads();
    if (const int col = threadIdx.x; col < TILE) {
        Amax<T> amax;
#pragma unroll
        for (int down = 0; down < SIDE; down++)
            amax.add(load<T, 1>(amax_of_squares[down], col));
        const float scale = mg_fp8_block_scale(a.format, mg_bits_float(amax.bits()));
        scales[col / PACK].words[col % PACK] = scale;
        if (s.tile_col + col < s.end_col)
            store_scale(a.transposed_scale_inv, MG_BLOCKS_1D, s.cols, s.rows, s.tile_col + col, s.tile_row, scale);
    }
    __syncthreads();
    return load<float>(scales, s.across * PACK);
}

// In 1-D blocks, where the two outputs have different scales and so different bytes.
template <class T> DEVICE void cast_in_blocks(const mg_fp8_cast_args &a, const Square &s, const Pack<T> (&x)[PACK]) {
    if (a.q)
        cast_row_blocks(a, s, x);
    if (!a.transposed)
        return;
    const Pack<float> scales = column_block_scales(a, s, x);
    uint2 bytes[PACK];
#pragma unroll
    for (int row = 0; row < PACK; row++) {
        float scaled[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            scaled[i] = x[row][i] * scales[i];
        bytes[row] = to_fp8(a.format, scaled);
    }
    store_transposed(s, a.transposed, bytes);
}
