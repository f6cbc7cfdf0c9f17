// Amax, casts to FP8, transposes and dequantization. From 16 bits, a cast to both layouts reads 2 bytes and writes 2
// for each element, whatever the scaling.
#include "fp8_tile.cuh"

namespace {

// ---- Flat arrays ----

constexpr int UNROLL = 4;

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
            bytes_at(a.q, item(k, UNROLL) * N) = cast_pack(a.format, x[k], scale);
        else
            static_cast<uint8_t *>(a.q)[item(k, UNROLL)] = mg_to_fp8(a.format, x[k][0] * scale);
    }
    if (global_thread() == 0 && a.scale_inv)
        *a.scale_inv = 1 / scale;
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

template <class T, bool IN_1D_BLOCKS>
__global__ void __launch_bounds__(THREADS, sizeof(T) == 2 ? 3 : 1)
    fp8_cast_tiles(const __grid_constant__ mg_fp8_cast_args a) {
    const Square s = Square::of_block(a.rows, a.cols);
    Pack<T> x[PACK];
    if (a.row_index) {
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const int64_t row = s.has_row(i, a.rows) ? a.row_index[s.row + i] : -1;
            x[i] = row < 0 ? Pack<T>{} : load<T>(a.x, row * a.cols + s.col);
        }
    } else {
        load_square(s, a.x, x);
    }
    if constexpr (IN_1D_BLOCKS)
        cast_in_blocks(a, s, x);
    else
        cast_with_one_scale(a, s, x);
}

__global__ void __launch_bounds__(THREADS) fp8_transpose(const __grid_constant__ mg_fp8_transpose_args a) {
    const Square s = Square::of_block(a.rows, a.cols);
    uint2 bytes[PACK] = {};
#pragma unroll
    for (int i = 0; i < PACK; i++)
        if (s.has_row(i, a.rows))
            bytes[i] = bytes_at(a.q, s.offset(i));
    store_transposed(s, a.transposed, bytes);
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
        return launch("FP8 cast", a->scaling == MG_BLOCKS_1D ? fp8_cast_tiles<T, true> : fp8_cast_tiles<T, false>,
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
