// GEMMs. All but the skinny ones go through cuBLASLt. It is column-major, so c = op(a) op(b) is computed as the
// transpose, c^T = op(b)^T op(a)^T. A shape always gets the heuristic's first algorithm, never one chosen by timing, so
// results repeat bit for bit. The bias is the only epilogue used: cuBLASLt has no Hopper bf16 kernel with the
// bias-gradient one.
#include <cublasLt.h>

#include <array>
#include <map>

#include "gemm.cuh"

namespace {

// ---- Skinny GEMMs ----
//
// A linear layer on a few rows, as in decoding. Reading the weights bounds the speed, so they go straight from global
// memory into registers, once. cuBLASLt picks its algorithm by the number of rows, but here a row's bits do not depend
// on the other rows. A block takes 16 outputs. Its threads split k, and then sum their parts in order.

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

// The offset of the weights of one of the block's outputs. Outputs past the last repeat the last.
DEVICE int64_t weight_row_offset(const mg_gemm_args &g, int output) {
    return mg_min(int64_t(blockIdx.x) * OUTPUTS + output, g.n - 1) * g.ldb;
}

// The weights are the MMA's left operand, and each half of the rows is a right operand. The order of k within an MMA is
// free if both operands agree on it, so a lane's 128 bits serve as its fragments of two MMAs, with no shuffle.
template <class T> __global__ void __launch_bounds__(THREADS, 2) skinny_gemm_mma(const mg_gemm_args g) {
    constexpr int WARPS = THREADS / WARP, STEP = 4 * PACK, AHEAD = 4;
    __shared__ Parts<WARPS> parts;
    const int warp = threadIdx.x / WARP, line = threadIdx.x % WARP / 4, quad = threadIdx.x % 4;
    const int64_t lines[2] = {weight_row_offset(g, line), weight_row_offset(g, line + 8)};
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

// The kernel for fp32, and for operands that are not 16-byte aligned.
template <class T, int N> __global__ void __launch_bounds__(THREADS) skinny_gemm_plain(const mg_gemm_args g) {
    constexpr int PARTS = THREADS / OUTPUTS;
    __shared__ Parts<PARTS> parts;
    const int output = threadIdx.x / PARTS, part = threadIdx.x % PARTS;
    const int64_t line = weight_row_offset(g, output);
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

int skinny_gemm(const mg_gemm_args &g) {
    const bool vectorized = (g.k | g.lda | g.ldb) % PACK == 0 && aligned(g.a, g.b);
    return with_type_and_width(g.dtype, vectorized, [&](auto type, auto width) {
        using T = decltype(type);
        const dim3 grid(mg_ceil_div(g.n, OUTPUTS));
        if constexpr (width == PACK && ptx::is_16_bit_float<T>)
            return launch("skinny GEMM", skinny_gemm_mma<T>, grid, THREADS, 0, g);
        else
            return launch("skinny GEMM", skinny_gemm_plain<T, width>, grid, THREADS, 0, g);
    });
}

// ---- cuBLASLt ----

constexpr size_t WORKSPACE_BYTES = 32 << 20; // what NVIDIA recommends for Hopper
constexpr size_t MAX_PLANS = 4096;           // unpadded batches keep bringing new token counts

// The attributes and values for block scales, which the headers of cuBLAS before 12.9 lack.
constexpr auto A_SCALE_MODE = cublasLtMatmulDescAttributes_t(31), B_SCALE_MODE = cublasLtMatmulDescAttributes_t(32);
constexpr int32_t VEC128_32F = 4, BLK128x128_32F = 5;
#if CUBLAS_VERSION >= 120900
static_assert(A_SCALE_MODE == CUBLASLT_MATMUL_DESC_A_SCALE_MODE && B_SCALE_MODE == CUBLASLT_MATMUL_DESC_B_SCALE_MODE &&
              VEC128_32F == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F &&
              BLK128x128_32F == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
#endif

cublasLtHandle_t handle;
void *cublas_workspace;

int check(cublasStatus_t status, const char *what) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return 0;
    return core->fail(MG_EDEVICE, "cuBLASLt failed in %s: %s", what, cublasLtGetStatusString(status));
}

#define TRY(call)                                                            \
    if (const cublasStatus_t status = call; status != CUBLAS_STATUS_SUCCESS) \
    return status

uint32_t alignment(const void *pointer) {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(pointer) | MG_ALIGNMENT;
    return uint32_t(bits & -bits);
}

cudaDataType cuda_type(mg_dtype dtype) {
    if (mg_is_fp8(dtype))
        return dtype == MG_E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
    return dtype == MG_BF16 ? CUDA_R_16BF : dtype == MG_F16 ? CUDA_R_16F : CUDA_R_32F;
}

// A row-major [rows, cols], or [cols, rows] if transposed.
cublasStatus_t describe(cublasLtMatrixLayout_t *layout, mg_dtype dtype, int64_t rows, int64_t cols, bool transposed,
                        int64_t ld, int32_t batch, int64_t stride) {
    TRY(cublasLtMatrixLayoutCreate(layout, cuda_type(dtype), transposed ? rows : cols, transposed ? cols : rows, ld));
    if (batch == 1)
        return CUBLAS_STATUS_SUCCESS;
    TRY(cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch));
    return cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
                                            sizeof stride);
}

const void *addend_of(const mg_gemm_args &g) { return g.addend ? g.addend : g.c; }

struct Plan {
    cublasLtMatmulDesc_t matmul = nullptr;
    cublasLtMatrixLayout_t a = nullptr, b = nullptr, c = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatmulHeuristicResult_t heuristic = {};
    int found = 0;

    Plan() = default;
    Plan(const Plan &) = delete;
    ~Plan() {
        for (cublasLtMatrixLayout_t layout : {a, b, c})
            if (layout)
                cublasLtMatrixLayoutDestroy(layout);
        if (preference)
            cublasLtMatmulPreferenceDestroy(preference);
        if (matmul)
            cublasLtMatmulDescDestroy(matmul);
    }

    template <class Value> cublasStatus_t set(cublasLtMatmulDescAttributes_t attribute, Value value) {
        return cublasLtMatmulDescSetAttribute(matmul, attribute, &value, sizeof value);
    }
    template <class Value> cublasStatus_t set(cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
        return cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value);
    }

    // These change from call to call. The heuristic needs them too.
    cublasStatus_t set_pointers(const CublasGemm &g) {
        if (g.bias)
            TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias));
        if (!mg_is_fp8(g.dtype))
            return CUBLAS_STATUS_SUCCESS;
        TRY(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, g.scale_inv[1]));
        return set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, g.scale_inv[0]);
    }

    cublasStatus_t select_algorithm(const CublasGemm &g) {
        TRY(cublasLtMatmulDescCreate(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        TRY(set(CUBLASLT_MATMUL_DESC_TRANSA, g.trans_b ? CUBLAS_OP_T : CUBLAS_OP_N));
        TRY(set(CUBLASLT_MATMUL_DESC_TRANSB, g.trans_a ? CUBLAS_OP_T : CUBLAS_OP_N));
        if (g.bias)
            TRY(set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
        if (g.fast_accumulation)
            TRY(set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t(1)));
        if (g.scaling[0] != MG_PER_TENSOR) {
            TRY(set(A_SCALE_MODE, g.scaling[1] == MG_BLOCKS_1D ? VEC128_32F : BLK128x128_32F));
            TRY(set(B_SCALE_MODE, g.scaling[0] == MG_BLOCKS_1D ? VEC128_32F : BLK128x128_32F));
        }
        TRY(set_pointers(g));
        TRY(describe(&a, g.dtype, g.m, g.k, g.trans_a, g.lda, g.batch, g.batch_a));
        TRY(describe(&b, g.b_dtype, g.k, g.n, g.trans_b, g.ldb, g.batch, g.batch_b));
        TRY(describe(&c, g.out_dtype, g.m, g.n, false, g.ldc, g.batch, g.batch_c));
        TRY(cublasLtMatmulPreferenceCreate(&preference));
        TRY(set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES));
        // Split-K may otherwise keep its partial sums in the output's 16 bits.
        TRY(set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)));
        TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(g.b)));
        TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(g.a)));
        TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(addend_of(g))));
        TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(g.c)));
        const cublasStatus_t status =
            cublasLtMatmulAlgoGetHeuristic(handle, matmul, b, a, c, c, preference, 1, &heuristic, &found);
        if (status != CUBLAS_STATUS_SUCCESS || heuristic.state != CUBLAS_STATUS_SUCCESS)
            found = 0;
        return status == CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_SUCCESS : status;
    }

    cublasStatus_t run(const CublasGemm &g) {
        const float beta = g.addend ? g.beta : g.accumulate;
        TRY(set_pointers(g));
        return cublasLtMatmul(handle, matmul, &g.alpha, g.b, b, g.a, a, &beta, addend_of(g), c, g.c, c, &heuristic.algo,
                              cublas_workspace, WORKSPACE_BYTES, stream);
    }
};

Plan *plan_for(const CublasGemm &g) {
    static auto &plans = *new std::map<std::array<int64_t, 23>, Plan>; // never destroyed: CUDA may be gone at exit
    if (plans.size() == MAX_PLANS)
        plans.clear();
    const auto [entry, is_new] = plans.try_emplace({g.m,
                                                    g.n,
                                                    g.k,
                                                    g.batch,
                                                    g.dtype,
                                                    g.out_dtype,
                                                    g.lda,
                                                    g.ldb,
                                                    g.ldc,
                                                    g.batch_a,
                                                    g.batch_b,
                                                    g.batch_c,
                                                    g.trans_a,
                                                    g.trans_b,
                                                    alignment(g.a),
                                                    alignment(g.b),
                                                    alignment(g.c),
                                                    alignment(addend_of(g)),
                                                    g.bias ? alignment(g.bias) : 0,
                                                    g.b_dtype,
                                                    g.scaling[0],
                                                    g.scaling[1],
                                                    g.fast_accumulation});
    if (is_new && check(entry->second.select_algorithm(g), "planning a GEMM") < 0) {
        plans.erase(entry);
        return nullptr;
    }
    return &entry->second;
}

// For a GEMM that has no bias epilogue: c starts as the bias, or gets it last if the GEMM has an addend.
int with_separate_bias(CublasGemm g) {
    const mg_operand c = {g.c, 0, g.out_dtype, {g.batch_c, g.ldc, 1}};
    const mg_operand bias = {const_cast<void *>(g.bias), 0, g.out_dtype, {0, 0, 1}};
    const mg_map_args add = {g.accumulate || g.addend ? MG_ADD : MG_COPY, false, 3, {g.batch, g.m, g.n}, c, {bias, c}};
    g.bias = nullptr;
    if (g.addend)
        return cublas_gemm(g) < 0 ? -1 : cuda_map(&add);
    g.accumulate = true;
    return cuda_map(&add) < 0 ? -1 : cublas_gemm(g);
}

} // namespace

int init_cublas() {
    if (check(cublasLtCreate(&handle), "starting") < 0)
        return -1;
    return ::check(cudaMalloc(&cublas_workspace, WORKSPACE_BYTES), "allocating cuBLASLt's workspace");
}

int cublas_gemm(const CublasGemm &g) {
    if (g.bias && !aligned(g.bias))
        return with_separate_bias(g);
    Plan *plan = plan_for(g);
    if (!plan)
        return -1;
    if (plan->found)
        return check(plan->run(g), "a GEMM");
    if (g.bias)
        return with_separate_bias(g);
    return core->fail(MG_EDEVICE, "cuBLASLt has no algorithm for %lld %sGEMMs of [%lld, %lld] by [%lld, %lld]",
                      (long long)g.batch, mg_is_fp8(g.dtype) ? "FP8 " : "", (long long)g.m, (long long)g.k,
                      (long long)g.k, (long long)g.n);
}

int cuda_gemm(const mg_gemm_args *g) { return mg_is_skinny_gemm(g) ? skinny_gemm(*g) : cublas_gemm({*g}); }
