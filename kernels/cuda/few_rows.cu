// A linear layer on a few rows, as in decoding. It is bound by reading the weights, which go once from memory straight
// into registers. cuBLASLt chooses its algorithm by the number of rows; here a row's bits do not depend on the others.
// A block takes 16 outputs. Its threads share out k, and then add up their parts in order.
#include "few_rows.cuh"

namespace {

constexpr int OUTPUTS = 16, THREADS = OUTPUTS * MG_SKINNY_GEMM_ROWS;

template <int PARTS> struct Parts {
    float sums[PARTS][MG_SKINNY_GEMM_ROWS * OUTPUTS + 2]; // padded, so that the parts of one sum lie in different banks

    DEVICE void put(int part, int row, int output, float sum) { sums[part][row * OUTPUTS + output] = sum; }

    template <class T> DEVICE void finish(const mg_gemm_args &g) const {
        __syncthreads();
        const int64_t row = threadIdx.x / OUTPUTS, output = int64_t(blockIdx.x) * OUTPUTS + threadIdx.x % OUTPUTS;
        if (row >= g.m || output >= g.n)
            return;
        float sum = 0;
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            sum += sums[part][threadIdx.x];
        const float bias = g.bias ? float(static_cast<const T *>(g.bias)[output]) : 0;
        static_cast<T *>(g.c)[row * g.ldc + output] = T(g.alpha * sum + bias);
    }
};

// Where the weights of one of the block's outputs begin. Outputs past the last repeat it.
DEVICE int64_t line_of(const mg_gemm_args &g, int output) {
    return mg_min(int64_t(blockIdx.x) * OUTPUTS + output, g.n - 1) * g.ldb;
}

// The weights are the left operand, and each half of the rows a right one. The order of k within a product is free as
// long as both operands agree on it, so a lane's 128 bits serve as its fragments of two products, with no shuffle.
template <class T> __global__ void __launch_bounds__(THREADS, 2) few_rows_on_tensor_cores(const mg_gemm_args g) {
    constexpr int WARPS = THREADS / WARP, STEP = 4 * PACK, AHEAD = 4;
    __shared__ Parts<WARPS> parts;
    const int warp = threadIdx.x / WARP, line = threadIdx.x % WARP / 4, quad = threadIdx.x % 4;
    const int64_t lines[2] = {line_of(g, line), line_of(g, line + 8)};
    const int64_t rows[2] = {mg_min(line, g.m - 1) * g.lda, mg_min(line + 8, g.m - 1) * g.lda};
    float sums[2][4] = {};
    for (int64_t first = warp * STEP; first < g.k; first += AHEAD * WARPS * STEP) {
        Pack<T> w[AHEAD][2], x[AHEAD][2];
#pragma unroll
        for (int i = 0; i < AHEAD * 2; i++) {
            const int64_t k = first + i / 2 * WARPS * STEP + quad * PACK;
            w[i / 2][i % 2] = k < g.k ? load<T>(g.b, lines[i % 2] + k) : Pack<T>{};
            x[i / 2][i % 2] = k < g.k ? load<T>(g.a, rows[i % 2] + k) : Pack<T>{};
        }
#pragma unroll
        for (int i = 0; i < AHEAD * 2; i++) {
            const int step = i / 2, at = i % 2 * 2;
            const uint32_t *top = w[step][0].words + at, *bottom = w[step][1].words + at;
            const uint32_t left[4] = {top[0], bottom[0], top[1], bottom[1]};
#pragma unroll
            for (int half = 0; half < 2; half++)
                ptx::mma_m16n8k16<T>(sums[half], left, x[step][half].words[at], x[step][half].words[at + 1]);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        parts.put(warp, i / 4 * 8 + 2 * quad + i % 2, line + i / 2 % 2 * 8, sums[i / 4][i % 4]);
    parts.template finish<T>(g);
}

// For fp32, and for operands that do not lie in whole packs.
template <class T, int N> __global__ void __launch_bounds__(THREADS) few_rows_plainly(const mg_gemm_args g) {
    constexpr int PARTS = THREADS / OUTPUTS;
    __shared__ Parts<PARTS> parts;
    const int output = threadIdx.x / PARTS, part = threadIdx.x % PARTS;
    const int64_t line = line_of(g, output);
    float sums[MG_SKINNY_GEMM_ROWS] = {};
#pragma unroll 2
    for (int64_t k = part * N; k < g.k; k += PARTS * N) {
        const auto w = load<T, N>(g.b, line + k);
#pragma unroll
        for (int row = 0; row < MG_SKINNY_GEMM_ROWS; row++) {
            if (row >= g.m)
                break;
            const auto x = load<T, N>(g.a, row * g.lda + k);
#pragma unroll
            for (int i = 0; i < N; i++)
                sums[row] = fmaf(w[i], x[i], sums[row]);
        }
    }
#pragma unroll
    for (int row = 0; row < MG_SKINNY_GEMM_ROWS; row++)
        parts.put(part, row, output, sums[row]);
    parts.template finish<T>(g);
}

} // namespace

int multiply_few_rows(const mg_gemm_args &g) {
    const bool packs = (g.k | g.lda | g.ldb) % PACK == 0 && aligned(g.a, g.b);
    return with_type_and_width(g.dtype, packs, [&](auto type, auto width) {
        using T = decltype(type);
        const dim3 grid(mg_ceil_div(g.n, OUTPUTS));
        if constexpr (width == PACK && ptx::is_16_bit_float<T>)
            return launch("a product of few rows", few_rows_on_tensor_cores<T>, grid, THREADS, 0, g);
        else
            return launch("a product of few rows", few_rows_plainly<T, width>, grid, THREADS, 0, g);
    });
}
