// Amax, casts to FP8, transposes and dequantization. From 16 bits, a cast to both layouts reads 2 bytes
// and writes 2 for each element, whatever the scaling: a block holds a tile of 128 by 128 in registers, which is all
// that a block scale depends on.
#include "fp8.cuh"

#include "elementwise.cuh"

namespace {

// ---- Flat arrays ----

constexpr int UNROLL = 4;

DEVICE void store_scale(const mg_fp8_cast_args &a, bool transposed, int64_t row, int64_t col, float scale) {
    if (!transposed && a.scale_inv)
        a.scale_inv[mg_fp8_scale_index(a.scaling, a.rows, a.cols, row, col)] = 1 / scale;
    if (transposed && a.transposed_scale_inv)
        a.transposed_scale_inv[mg_fp8_scale_index(a.scaling, a.cols, a.rows, col, row)] = 1 / scale;
}

template <class T> DEVICE uint2 cast_pack(mg_dtype format, const Pack<T> &x, float scale) {
    float scaled[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++)
        scaled[i] = x[i] * scale;
    return to_fp8(format, scaled);
}

// The amax, the per-tensor cast to q, or both.
template <class T, int N>
__global__ void __launch_bounds__(THREADS) fp8_cast_flat(const __grid_constant__ mg_fp8_cast_args a) {
    const int64_t count = a.rows * a.cols;
    Pack<T, N> x[UNROLL] = {};
#pragma unroll
    for (int k = 0; k < UNROLL; k++)
        if (const int64_t at = item(k, UNROLL) * N; at < count)
            x[k] = load<T, N>(a.x, at);
    const float scale = a.q ? mg_fp8_tensor_scale(&a) : 1;
    Amax<T> amax;
#pragma unroll
    for (int k = 0; k < UNROLL; k++) {
        amax.add(x[k]);
        if (!a.q || item(k, UNROLL) * N >= count)
            continue;
        if constexpr (N == PACK)
            static_cast<uint2 *>(a.q)[item(k, UNROLL)] = cast_pack(a.format, x[k], scale);
        else
            static_cast<uint8_t *>(a.q)[item(k, UNROLL)] = mg_to_fp8(a.format, x[k][0] * scale);
    }
    if (global_thread() == 0)
        store_scale(a, false, 0, 0, scale);
    amax.record(a.amax);
}

int cast_flat(const mg_fp8_cast_args &a) {
    const int64_t count = a.rows * a.cols;
    return with_type_and_width(a.dtype, count % PACK == 0 && aligned(a.x, a.q), [&](auto type, auto width) {
        return launch(a.q ? "FP8 cast" : "FP8 amax", fp8_cast_flat<decltype(type), width>,
                      blocks_for(count / width, UNROLL), THREADS, 0, a);
    });
}

// ---- Tiles ----
//
// A tile is SIDE by SIDE squares of 8 by 8 values, one for each thread. Half a warp covers a row of the tile, so every
// access to global memory is to 128 contiguous bytes or more.

constexpr int TILE = MG_FP8_BLOCK, SIDE = TILE / PACK;
static_assert(SIDE * SIDE == THREADS);

unsigned tile_count(int64_t rows, int64_t cols) { return mg_ceil_div(rows, TILE) * mg_ceil_div(cols, TILE); }

// Byte i of the result is the one that nibble i of the selector numbers among the 8 bytes of a and b.
DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
    PTX_GPU(return __byte_perm(a, b, selector));
    PTX_SIM(uint32_t result = 0; for (int i = 0; i < 4; i++) result |=
                                 ((uint64_t(b) << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
            return result);
}

DEVICE void transpose_4_by_4(uint32_t &a, uint32_t &b, uint32_t &c, uint32_t &d) {
    const uint32_t low_ab = permute_bytes(a, b, 0x5140), high_ab = permute_bytes(a, b, 0x7362);
    const uint32_t low_cd = permute_bytes(c, d, 0x5140), high_cd = permute_bytes(c, d, 0x7362);
    a = permute_bytes(low_ab, low_cd, 0x5410), b = permute_bytes(low_ab, low_cd, 0x7632);
    c = permute_bytes(high_ab, high_cd, 0x5410), d = permute_bytes(high_ab, high_cd, 0x7632);
}

// A thread's square of a matrix [rows, cols].
struct Square {
    const int64_t rows, cols;
    const int down = threadIdx.x / SIDE, across = threadIdx.x % SIDE;
    const unsigned tiles_across = mg_ceil_div(cols, TILE);
    const int64_t tile_row = int64_t(blockIdx.x / tiles_across) * TILE, row = tile_row + down * PACK;
    const int64_t tile_col = int64_t(blockIdx.x % tiles_across) * TILE, col = tile_col + across * PACK;

    DEVICE bool has_row(int i, int64_t end) const { return col < cols && row + i < end; }
    DEVICE int64_t offset(int i) const { return (row + i) * cols + col; }

    DEVICE void store(void *q, int64_t stored_rows, const uint2 (&bytes)[PACK]) const {
#pragma unroll
        for (int i = 0; i < PACK; i++)
            if (has_row(i, stored_rows))
                *reinterpret_cast<uint2 *>(static_cast<char *>(q) + offset(i)) = bytes[i];
    }

    // Each thread transposes its square, and swaps it for the one across the tile's diagonal.
    DEVICE void store_transposed(void *transposed, uint2 (&b)[PACK]) const {
        __shared__ uint2 squares[SIDE][PACK][SIDE]; // the XOR keeps both sides free of bank conflicts
#pragma unroll
        for (int i = 0; i < PACK; i += 4) {
            transpose_4_by_4(b[i].x, b[i + 1].x, b[i + 2].x, b[i + 3].x);
            transpose_4_by_4(b[i].y, b[i + 1].y, b[i + 2].y, b[i + 3].y);
        }
#pragma unroll
        for (int i = 0; i < PACK; i++)
            squares[across][i][down ^ across] = i < 4 ? uint2{b[i].x, b[i + 4].x} : uint2{b[i - 4].y, b[i].y};
        __syncthreads();
        const int64_t stride = mg_fp8_padded(rows), first = tile_col + down * PACK, at = tile_row + across * PACK;
        if (first >= cols || at >= stride)
            return;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            *reinterpret_cast<uint2 *>(static_cast<char *>(transposed) + (first + i) * stride + at) =
                squares[down][i][down ^ across];
    }
};

template <class T> DEVICE void load_square(const Square &s, const void *from, Pack<T> (&x)[PACK]) {
#pragma unroll
    for (int i = 0; i < PACK; i++)
        x[i] = s.has_row(i, s.rows) ? load<T>(from, s.offset(i)) : Pack<T>{};
}

__global__ void __launch_bounds__(THREADS) fp8_transpose(const __grid_constant__ mg_fp8_transpose_args a) {
    const Square s = {a.rows, a.cols};
    uint2 bytes[PACK] = {};
#pragma unroll
    for (int i = 0; i < PACK; i++)
        if (s.has_row(i, a.rows))
            bytes[i] = *reinterpret_cast<const uint2 *>(static_cast<const char *>(a.q) + s.offset(i));
    s.store_transposed(a.transposed, bytes);
}

// A row of 2-D scales is padded to a multiple of 4. The row's last tile zeroes the padding.
DEVICE void clear_padding(float *scale_inv, int64_t rows, int64_t cols, int64_t row, int64_t col) {
    if (!scale_inv || col + TILE < cols)
        return;
    for (int64_t i = mg_fp8_scale_index(MG_BLOCKS_2D, rows, cols, row, col) + 1; i % 4; i++)
        scale_inv[i] = 0;
}

// The cast with one scale for the tensor, or one for each tile.
template <class T>
__global__ void __launch_bounds__(THREADS, sizeof(T) == 2 ? 3 : 2)
    fp8_cast_tiles(const __grid_constant__ mg_fp8_cast_args a) {
    const Square s = {a.rows, a.cols};
    Pack<T> x[PACK];
    load_square(s, a.x, x);
    float scale = a.scaling == MG_PER_TENSOR ? mg_fp8_tensor_scale(&a) : 1;
    Amax<T> amax;
#pragma unroll
    for (const Pack<T> &row : x)
        amax.add(row);
    const int64_t index = mg_fp8_scale_index(a.scaling, a.rows, a.cols, s.tile_row, s.tile_col);
    if (a.scaling == MG_BLOCKS_2D)
        scale = mg_fp8_block_scale(a.format, a.scale_from_amax ? a.scale_from_amax[index]
                                                               : mg_bits_float(block_reduce(amax.bits(), MaxBits())));
    uint2 bytes[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++)
        bytes[i] = cast_pack(a.format, x[i], scale);
    if (a.q)
        s.store(a.q, mg_fp8_stored_rows(a.scaling, a.rows), bytes);
    if (a.transposed)
        s.store_transposed(a.transposed, bytes);
    amax.record(a.amax ? a.amax + index : nullptr);
    if (threadIdx.x || (blockIdx.x && a.scaling == MG_PER_TENSOR))
        return;
    store_scale(a, false, s.row, s.col, scale);
    store_scale(a, true, s.row, s.col, scale);
    if (a.scaling == MG_BLOCKS_2D) {
        clear_padding(a.scale_inv, a.rows, a.cols, s.row, s.col);
        clear_padding(a.transposed_scale_inv, a.cols, a.rows, s.col, s.row);
    }
}

template <class T> DEVICE void cast_row_blocks(const mg_fp8_cast_args &a, const Square &s, const Pack<T> (&x)[PACK]) {
    uint2 bytes[PACK];
    float own_scale = 1; // that of the square's row number `across`
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        Amax<T> amax;
        amax.add(x[i]);
        const float scale = mg_fp8_block_scale(a.format, mg_bits_float(warp_reduce(amax.bits(), MaxBits(), SIDE)));
        bytes[i] = cast_pack(a.format, x[i], scale);
        own_scale = i == s.across ? scale : own_scale;
    }
    s.store(a.q, mg_fp8_padded(a.rows), bytes);
    if (s.across < PACK && s.row < mg_fp8_padded(a.rows))
        store_scale(a, false, s.row + s.across, s.tile_col, own_scale);
}

template <class T>
DEVICE void cast_column_blocks(const mg_fp8_cast_args &a, const Square &s, const Pack<T> (&x)[PACK]) {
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
        if (s.tile_col + col < a.cols)
            store_scale(a, true, s.tile_row, s.tile_col + col, scale);
    }
    __syncthreads();
    const Pack<float> own_scales = load<float>(scales, s.across * PACK);
    uint2 bytes[PACK];
#pragma unroll
    for (int row = 0; row < PACK; row++) {
        float scaled[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            scaled[i] = x[row][i] * own_scales[i];
        bytes[row] = to_fp8(a.format, scaled);
    }
    s.store_transposed(a.transposed, bytes);
}

// The cast in 1-D blocks, whose two outputs have different scales and so different bytes.
template <class T>
__global__ void __launch_bounds__(THREADS, 2) fp8_cast_blocks(const __grid_constant__ mg_fp8_cast_args a) {
    const Square s = {a.rows, a.cols};
    Pack<T> x[PACK];
    load_square(s, a.x, x);
    if (a.q)
        cast_row_blocks(a, s, x);
    if (a.transposed)
        cast_column_blocks(a, s, x);
}

int check_tiled(int64_t cols, bool is_aligned) {
    if (cols % MG_FP8_ALIGNMENT == 0 && is_aligned)
        return 0;
    return core->fail(MG_EVALUE, "an FP8 matrix has %lld columns%s, expected a multiple of 16 at an aligned address",
                      (long long)cols, is_aligned ? "" : " at an unaligned address");
}

// ---- Dequantization ----

template <class T, int N>
__global__ void __launch_bounds__(THREADS) fp8_dequantize(const __grid_constant__ mg_fp8_dequantize_args a) {
    const int64_t count = a.rows * a.cols;
    std::conditional_t<N == PACK, uint2, uint8_t> bytes[UNROLL] = {};
    float scale_inv[UNROLL] = {};
#pragma unroll
    for (int k = 0; k < UNROLL; k++) {
        if (const int64_t at = item(k, UNROLL) * N; at < count) {
            bytes[k] = static_cast<const std::remove_extent_t<decltype(bytes)> *>(a.q.data)[item(k, UNROLL)];
            const int64_t row = a.q.scaling == MG_PER_TENSOR ? 0 : at / a.cols;
            scale_inv[k] = a.q.scale_inv[mg_fp8_scale_index(a.q.scaling, a.rows, a.cols, row, at - row * a.cols)];
        }
    }
#pragma unroll
    for (int k = 0; k < UNROLL; k++) {
        if (item(k, UNROLL) * N >= count)
            return;
        if constexpr (N == PACK)
            store(a.x, item(k, UNROLL) * N, dequantized<T>(a.q.format, bytes[k], scale_inv[k]));
        else
            static_cast<T *>(a.x)[item(k, UNROLL)] = T(mg_from_fp8(a.q.format, bytes[k]) * scale_inv[k]);
    }
}

} // namespace

int cuda_fp8_amax(const mg_fp8_amax_args *a) {
    mg_fp8_cast_args without_outputs = {a->dtype, MG_E4M3, MG_PER_TENSOR, 1, a->n, a->x};
    without_outputs.amax = a->amax;
    return cast_flat(without_outputs);
}

int cuda_fp8_cast(const mg_fp8_cast_args *a) {
    if (a->scaling == MG_PER_TENSOR && !a->transposed)
        return cast_flat(*a);
    if (check_tiled(a->cols, aligned(a->x, a->q, a->transposed)) < 0)
        return -1;
    return with_type(a->dtype, [&](auto type) {
        using T = decltype(type);
        return launch("FP8 cast", a->scaling == MG_BLOCKS_1D ? fp8_cast_blocks<T> : fp8_cast_tiles<T>,
                      tile_count(a->rows, a->cols), THREADS, 0, *a);
    });
}

int cuda_fp8_transpose(const mg_fp8_transpose_args *a) {
    if (check_tiled(a->cols, aligned(a->q, a->transposed)) < 0)
        return -1;
    return launch("FP8 transpose", fp8_transpose, tile_count(a->rows, a->cols), THREADS, 0, *a);
}

int cuda_fp8_dequantize(const mg_fp8_dequantize_args *a) {
    const int64_t count = a->rows * a->cols;
    return with_type_and_width(a->dtype, count % PACK == 0 && aligned(a->q.data, a->x), [&](auto type, auto width) {
        return launch("FP8 dequantize", fp8_dequantize<decltype(type), width>, blocks_for(count / width, UNROLL),
                      THREADS, 0, *a);
    });
}
