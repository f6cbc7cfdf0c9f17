// The grouped GEMMs without tensor cores, for fp32, for sizes that are not multiples of 8, and for the self-check. A
// block computes 32 x 32 outputs through shared memory, and the epilogue is a kernel of its own.
#include "experts.cuh"

#include "kernels/activation.h"

namespace experts {
namespace {

constexpr int SIZE = WARP, EACH = SIZE / SLICES;

// The sums over k < depth of a(i, k) * b(j, k), for j = threadIdx.x and i = threadIdx.y + SLICES * (the sum's index).
template <class A, class B> DEVICE void multiply(float (&sums)[EACH], int depth, A a, B b) {
    __shared__ float left[SIZE][SIZE + 1], right[SIZE][SIZE + 1];
    for (int first = 0; first < depth; first += SIZE) {
        const int k = first + threadIdx.x;
        for (int i = threadIdx.y; i < SIZE; i += SLICES) {
            left[i][threadIdx.x] = k < depth ? a(i, k) : 0;
            right[i][threadIdx.x] = k < depth ? b(i, k) : 0;
        }
        __syncthreads();
        for (int step = 0; step < min(SIZE, depth - first); step++)
#pragma unroll
            for (int i = 0; i < EACH; i++)
                sums[i] = fmaf(left[threadIdx.y + SLICES * i][step], right[threadIdx.x][step], sums[i]);
        __syncthreads();
    }
}

// An element of a matrix [rows, cols], which is `fp8` if that has data.
DEVICE float element(mg_dtype dtype, const void *data, const mg_fp8_matrix &fp8, int64_t rows, int64_t cols,
                     int64_t row, int64_t col) {
    if (!fp8.data)
        return read_float(dtype, data, row * cols + col);
    return mg_from_fp8(fp8.format, static_cast<const uint8_t *>(fp8.data)[row * cols + col]) *
           fp8.scale_inv[mg_fp8_scale_index(fp8.scaling, rows, cols, row, col)];
}

__global__ void __launch_bounds__(THREADS) plain_gemm(const mg_grouped_gemm_args g, void *product) {
    const int64_t n = mg_product_cols(&g);
    for (RowTiles<SIZE, SIZE> tiles(g.rows, n); tiles.seek(); tiles.index += gridDim.x) {
        const Tile tile = tiles.tile();
        float sums[EACH] = {};
        const auto a = [&](int i, int k) {
            const int row = min(tile.row + i, tile.end - 1);
            return element(g.dtype, g.a, g.fp8_a, g.gathers ? g.rows.tokens : g.rows.capacity, g.k,
                           g.gathers ? g.rows.token[row] : row, k);
        };
        const auto b = [&](int j, int k) {
            const int64_t column = mg_min(tile.column + j, n - 1);
            const int64_t stacked = g.rows.experts * (g.trans_b ? n : g.k);
            if (g.trans_b)
                return element(g.dtype, g.b, g.fp8_b, stacked, g.k, tile.expert * n + column, k);
            return g.fp8_b.data ? element(g.dtype, g.b, g.fp8_b, n, stacked, column, tile.expert * g.k + k)
                                : read_float(g.dtype, g.b, (tile.expert * g.k + k) * n + column);
        };
        multiply(sums, int(g.k), a, b);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int row = tile.row + threadIdx.y + SLICES * i, column = tile.column + threadIdx.x;
            if (row < tile.end && column < n)
                write_float(g.dtype, product, row * n + column,
                            sums[i] + (g.bias ? read_float(g.dtype, g.bias, tile.expert * n + column) : 0));
        }
    }
}

// A warp takes MG_DOT_COLS columns of a row. In the backward pass, c holds the product.
__global__ void __launch_bounds__(THREADS) plain_epilogue(const mg_grouped_gemm_args g) {
    const int64_t parts = mg_ceil_div(g.n, MG_DOT_COLS), part = global_thread() / WARP, row = part / parts;
    if (row >= g.rows.offsets[g.rows.experts])
        return;
    const int64_t first = part % parts * MG_DOT_COLS, end = mg_min(first + MG_DOT_COLS, g.n);
    const float weight = g.rows.weight[row];
    float dot = 0;
    for (int64_t column = first + threadIdx.x % WARP; column < end; column += WARP) {
        const int64_t at = row * mg_hidden_cols(&g) + column, x_at = at + (g.gate == MG_GATE_SECOND ? g.n : 0);
        const int64_t other_at = at + (g.gate == MG_GATE_FIRST ? g.n : 0);
        const mg_activated f = mg_apply_activation(g.function, read_float(g.dtype, g.hidden, x_at));
        const float factor = g.gate ? read_float(g.dtype, g.hidden, other_at) : 1;
        if (g.epilogue == MG_ACTIVATE_BACKWARD) {
            const float product = read_float(g.dtype, g.c, row * g.n + column);
            dot += product * (f.value * factor);
            write_float(g.dtype, g.hidden, x_at, weight * product * factor * f.slope);
            if (g.gate)
                write_float(g.dtype, g.hidden, other_at, weight * product * f.value);
        }
        write_float(g.dtype, g.c, row * g.n + column, weight * (f.value * factor));
    }
    dot = warp_reduce(dot, Sum());
    if (g.epilogue == MG_ACTIVATE_BACKWARD && threadIdx.x % WARP == 0)
        g.dots[part] = dot;
}

__global__ void __launch_bounds__(THREADS) plain_wgrad(const mg_grouped_wgrad_args g) {
    for (WeightTiles<SIZE, SIZE> tiles(g); tiles.seek(); tiles.index += gridDim.x) {
        const Tile tile = tiles.tile();
        const auto read = [&](const void *data, const mg_fp8_matrix &fp8, int64_t width, bool gathers, int line,
                              int k) {
            const int64_t column = mg_min(line, width - 1), row = tile.begin + k;
            return fp8.data ? element(g.dtype, data, fp8, width, mg_padded_slots(&g.rows), column,
                                      mg_padded_row(tile.expert, tile.begin) + k)
                            : read_float(g.dtype, data, (gathers ? g.rows.token[row] : row) * width + column);
        };
        const auto a = [&](int i, int k) { return read(g.a, g.fp8_a, g.m, g.gathers_a, tile.row + i, k); };
        const auto b = [&](int j, int k) { return read(g.b, g.fp8_b, g.n, !g.gathers_a, tile.column + j, k); };
        float sums[EACH] = {};
        multiply(sums, tile.end - tile.begin, a, b);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int row = tile.row + threadIdx.y + SLICES * i, column = tile.column + threadIdx.x;
            if (const int64_t at = (tile.expert * g.m + row) * g.n + column; row < g.m && column < g.n)
                g.c[at] = sums[i] + (g.accumulate ? g.c[at] : 0);
        }
    }
}

constexpr int BLOCKS_PER_SM = 8;

} // namespace

int run_plain(const mg_grouped_gemm_args &g) {
    const int blocks = grid_size(RowTiles<SIZE, SIZE>::most(g.rows, mg_product_cols(&g)), BLOCKS_PER_SM);
    if (launch("plain grouped GEMM", plain_gemm, blocks, dim3(WARP, SLICES), 0, g,
               g.epilogue == MG_ACTIVATE ? g.hidden : g.c) < 0)
        return -1;
    const int64_t warps = g.rows.capacity * mg_ceil_div(g.n, MG_DOT_COLS);
    return g.epilogue == MG_STORE ? 0
                                  : launch("plain epilogue", plain_epilogue, blocks_for(warps * WARP), THREADS, 0, g);
}

int run_plain(const mg_grouped_wgrad_args &g) {
    const int blocks = grid_size(WeightTiles<SIZE, SIZE>::count(g), BLOCKS_PER_SM);
    return launch("plain grouped wgrad", plain_wgrad, blocks, dim3(WARP, SLICES), 0, g);
}

} // namespace experts
