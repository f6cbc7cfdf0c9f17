// An MLP's activation function fused with the casts around it, on the tiles of fp8_tile.cuh. With a gate, and without
// 16-bit outputs, an output costs 7 bytes forward and 9 backward, where the separate kernels move 15 and 29.
#include "kernels/fp8_activation.h"

#include "activation.cuh"
#include "fp8_tile.cuh"

namespace {

using Args = mg_fp8_activation_args;
using T = bf16; // the only type beside which layers run in FP8

// The row of `saved` that holds half number `half` of row i of the square.
DEVICE int64_t saved_row(const mg_activation_args &a, const Square &s, int i, int half) {
    return a.gate ? 2 * (s.row + i) + half : s.row + i;
}

// The square's rows have up to SIDE scales in a tile, so each thread of a row of squares looks after one of them.
DEVICE int scale_owner(const mg_activation_args &a, int i, int half) { return a.gate ? 2 * i + half : i; }
DEVICE float *own_scale_inv(const Args &args, const Square &s) {
    const mg_activation_args &a = args.activation;
    const int64_t row = saved_row(a, s, 0, 0) + s.across, rows = mg_fp8_saved_rows(&a);
    return row < rows && (a.gate || s.across < PACK)
               ? args.saved_scale_inv + mg_fp8_scale_index(MG_BLOCKS_1D, rows, a.cols, row, s.tile_col)
               : nullptr;
}

// Writes one output's square in every form that the caller wants. `values` is its 16-bit form, or null.
DEVICE void write_output(const Square &s, const Pack<T> (&x)[PACK], void *values, float *amax,
                         const mg_fp8_cast_args &cast) {
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const uint32_t *words = x[i].words;
        if (values && s.has_row(i, s.rows)) // nvcc splits a plain store here into four
            __stcg(reinterpret_cast<uint4 *>(static_cast<T *>(values) + s.offset(i)),
                   {words[0], words[1], words[2], words[3]});
    }
    if (amax) {
        amax_of(x).record(amax);
        __syncthreads();
    }
    if (!mg_fp8_outputs(&cast))
        return;
    if (cast.scaling == MG_PER_TENSOR)
        cast_with_one_scale(cast, s, x);
    else
        cast_in_blocks(cast, s, x);
}

__global__ void __launch_bounds__(THREADS, 2) fp8_activation_forward(const __grid_constant__ Args args) {
    const mg_activation_args &a = args.activation;
    const Square s = Square::of_block(a.rows, a.cols);
    const int activated = a.gate == MG_GATE_SECOND;
    Pack<T> x[PACK] = {}, other[PACK] = {};
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (s.has_row(i, a.rows))
            x[i] = load<T>(a.x, saved_row(a, s, i, activated) * a.cols + s.col);
        if (s.has_row(i, a.rows) && a.gate)
            other[i] = load<T>(a.x, saved_row(a, s, i, !activated) * a.cols + s.col);
    }
    float own_scale = 1;
    const auto save = [&](const Pack<T> &values, int i, int half) {
        const float scale = row_block_scale(MG_E4M3, values);
        own_scale = s.across == scale_owner(a, i, half) ? scale : own_scale;
        if (s.has_row(i, a.rows))
            bytes_at(args.saved, saved_row(a, s, i, half) * a.cols + s.col) = cast_pack(MG_E4M3, values, scale);
    };
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (args.saved)
            save(x[i], i, activated);
        if (args.saved && a.gate)
            save(other[i], i, !activated);
        x[i] = activation_of<T, PACK>(a, x[i], other[i], {}).y;
    }
    if (float *scale_inv = args.saved ? own_scale_inv(args, s) : nullptr)
        *scale_inv = 1 / own_scale;
    write_output(s, x, a.y, a.amax, args.y_cast);
}

// Writes the sums of the tile's columns to its row of `partials`.
DEVICE void sum_columns(const Square &s, const Pack<T> (&x)[PACK], float *partials) {
    __shared__ Pack<float> of_squares[SIDE][SIDE];
    float sums[PACK] = {};
#pragma unroll
    for (const Pack<T> &row : x) {
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sums[i] += row[i];
    }
    store<float>(of_squares, threadIdx.x * PACK, sums);
    __syncthreads();
    if (const int64_t col = s.tile_col + threadIdx.x; threadIdx.x < TILE && col < s.end_col) {
        float sum = 0;
#pragma unroll
        for (int down = 0; down < SIDE; down++)
            sum += load<float, 1>(of_squares[down], threadIdx.x)[0];
        partials[s.tile_row / TILE * s.cols + col] = sum;
    }
}

// The backward pass has three outputs, and registers for one at a time. Each thread parks the other two in shared
// memory.
constexpr int PARKED_BYTES = 2 * TILE * TILE * 2;
DEVICE int parked_at(int output, int i) { return (((output - 1) * PACK + i) * THREADS + threadIdx.x) * PACK; }

__global__ void __launch_bounds__(THREADS, 2)
    fp8_activation_backward(const __grid_constant__ Args args, float *partials) {
    enum { D_ACTIVATED, D_OTHER, VALUE };
    const mg_activation_args &a = args.activation;
    const Square s = Square::of_block(a.rows, a.cols);
    const int activated = a.gate == MG_GATE_SECOND;
    const bool has_value = a.y || mg_fp8_outputs(&args.y_cast);
    uint2 saved[PACK] = {}, saved_other[PACK] = {};
    Pack<T> x[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (s.has_row(i, a.rows))
            saved[i] = bytes_at(args.saved, saved_row(a, s, i, activated) * a.cols + s.col);
        if (s.has_row(i, a.rows) && a.gate)
            saved_other[i] = bytes_at(args.saved, saved_row(a, s, i, !activated) * a.cols + s.col);
    }
    load_square(s, args.dy, x);
    const float *scale_inv = own_scale_inv(args, s), own = scale_inv ? *scale_inv : 0;
    const auto restore = [&](uint2 bytes, int i, int half) {
        return dequantized<T, MG_E4M3>(bytes, __shfl_sync(ALL_LANES, own, scale_owner(a, i, half), SIDE));
    };
    T *parked = ptx::dynamic_smem<T>();
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const Pack<T> input = restore(saved[i], i, activated), other = restore(saved_other[i], i, !activated);
        const auto result = activation_of(a, input, other, x[i]);
        x[i] = result.dx;
        store(parked, parked_at(D_OTHER, i), result.d_other);
        store(parked, parked_at(VALUE, i), result.y);
    }
#pragma unroll 1
    for (int output = D_ACTIVATED; output <= VALUE; output++) {
        if ((output == D_OTHER && !a.gate) || (output == VALUE && !has_value))
            continue;
        if (output != D_ACTIVATED) {
            __syncthreads(); // the last output has finished with the shared memory
#pragma unroll
            for (int i = 0; i < PACK; i++)
                x[i] = load<T>(parked, parked_at(output, i));
        }
        const bool is_value = output == VALUE;
        const Square part = a.gate && !is_value ? s.in_half(output ^ activated) : s;
        if (partials && !is_value)
            sum_columns(part, x, partials);
        write_output(part, x, is_value ? a.y : a.x, is_value ? nullptr : a.amax, is_value ? args.y_cast : args.dx_cast);
    }
}

bool can_fuse(const Args &args, const mg_fp8_cast_args &cast, bool is_gated_gradient) {
    const bool blocks_fit_tiles =
        cast.scaling == MG_BLOCKS_1D && (!is_gated_gradient || args.activation.cols % TILE == 0);
    return !mg_fp8_outputs(&cast) ||
           ((cast.scaling == MG_PER_TENSOR || blocks_fit_tiles) && aligned(cast.q, cast.transposed));
}

bool can_fuse(const Args &args) {
    const mg_activation_args &a = args.activation;
    return a.dtype == MG_BF16 && a.cols % MG_FP8_ALIGNMENT == 0 && aligned(a.x, a.y, args.dy, args.saved) &&
           can_fuse(args, args.y_cast, false);
}

mg_kernels separate_kernels() {
    mg_kernels kernels = {};
    kernels.map = cuda_map, kernels.fp8_cast = cuda_fp8_cast, kernels.fp8_dequantize = cuda_fp8_dequantize;
    kernels.activation_forward = cuda_activation_forward, kernels.activation_backward = cuda_activation_backward;
    return kernels;
}

const mg_kernels SEPARATE = separate_kernels();

} // namespace

int cuda_fp8_activation_forward(const Args *args) {
    const mg_activation_args &a = args->activation;
    if (!can_fuse(*args))
        return mg_unfused_fp8_activation_forward(core, &SEPARATE, args);
    return launch("FP8 activation", fp8_activation_forward, tile_count(a.rows, a.cols), THREADS, 0, *args);
}

int cuda_fp8_activation_backward(const Args *args) {
    const mg_activation_args &a = args->activation;
    if (!can_fuse(*args) || !can_fuse(*args, args->dx_cast, a.gate))
        return mg_unfused_fp8_activation_backward(core, &SEPARATE, args);
    const int64_t parts = mg_ceil_div(a.rows, TILE), width = a.gate ? 2 * a.cols : a.cols;
    float *values = a.dx_sums ? workspace<float>(parts * width) : nullptr;
    if ((a.dx_sums && !values) || launch("FP8 activation backward", fp8_activation_backward, tile_count(a.rows, a.cols),
                                         THREADS, PARKED_BYTES, *args, values) < 0)
        return -1;
    Partials partials = {values, int(parts), 1, width, {a.dx_sums}};
    partials.accumulated_lists = 0;
    return a.dx_sums ? reduce_partials(partials) : 0;
}
