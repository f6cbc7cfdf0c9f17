// Matrix products through cuBLASLt, which is column-major: c = op(a) op(b) is asked for as c^T = op(b)^T op(a)^T.
// A shape always gets the heuristic's first algorithm, never one chosen by timing, so results repeat bit for bit.
// The bias is the only epilogue used: the library has no Hopper bf16 kernel with the bias-gradient one.
#include <cublasLt.h>

#include <array>
#include <map>

#include "backend.cuh"
#include "few_rows.cuh"

namespace {

constexpr size_t WORKSPACE_BYTES = 32 << 20; // what NVIDIA recommends for Hopper
constexpr size_t MAX_PLANS = 4096;           // unpadded batches keep bringing new token counts

cublasLtHandle_t handle;
void *workspace;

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

// A row-major [rows, cols], or [cols, rows] if transposed.
cublasStatus_t describe(cublasLtMatrixLayout_t *layout, mg_dtype dtype, int64_t rows, int64_t cols, bool transposed,
                        int64_t ld, int32_t batch, int64_t stride) {
    const cudaDataType type = dtype == MG_BF16 ? CUDA_R_16BF : dtype == MG_F16 ? CUDA_R_16F : CUDA_R_32F;
    TRY(cublasLtMatrixLayoutCreate(layout, type, transposed ? rows : cols, transposed ? cols : rows, ld));
    if (batch == 1)
        return CUBLAS_STATUS_SUCCESS;
    TRY(cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch));
    return cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
                                            sizeof stride);
}

const void *addend_of(const mg_gemm_args &g) { return g.addend ? g.addend : g.c; }

struct Plan {
    cublasLtMatmulDesc_t product = nullptr;
    cublasLtMatrixLayout_t a = nullptr, b = nullptr, c = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatmulHeuristicResult_t choice = {};
    int found = 0;

    Plan() = default;
    Plan(const Plan &) = delete;
    ~Plan() {
        for (cublasLtMatrixLayout_t layout : {a, b, c})
            if (layout)
                cublasLtMatrixLayoutDestroy(layout);
        if (preference)
            cublasLtMatmulPreferenceDestroy(preference);
        if (product)
            cublasLtMatmulDescDestroy(product);
    }

    template <class Value> cublasStatus_t set(cublasLtMatmulDescAttributes_t attribute, Value value) {
        return cublasLtMatmulDescSetAttribute(product, attribute, &value, sizeof value);
    }
    template <class Value> cublasStatus_t set(cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
        return cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value);
    }

    cublasStatus_t choose(const mg_gemm_args &g) {
        TRY(cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        TRY(set(CUBLASLT_MATMUL_DESC_TRANSA, g.trans_b ? CUBLAS_OP_T : CUBLAS_OP_N));
        TRY(set(CUBLASLT_MATMUL_DESC_TRANSB, g.trans_a ? CUBLAS_OP_T : CUBLAS_OP_N));
        if (g.bias) {
            TRY(set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
            TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias));
        }
        TRY(describe(&a, g.dtype, g.m, g.k, g.trans_a, g.lda, g.batch, g.batch_a));
        TRY(describe(&b, g.dtype, g.k, g.n, g.trans_b, g.ldb, g.batch, g.batch_b));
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
            cublasLtMatmulAlgoGetHeuristic(handle, product, b, a, c, c, preference, 1, &choice, &found);
        if (status != CUBLAS_STATUS_SUCCESS || choice.state != CUBLAS_STATUS_SUCCESS)
            found = 0;
        return status == CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_SUCCESS : status;
    }

    cublasStatus_t run(const mg_gemm_args &g) {
        const float beta = g.addend ? g.beta : g.accumulate;
        if (g.bias)
            TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias));
        return cublasLtMatmul(handle, product, &g.alpha, g.b, b, g.a, a, &beta, addend_of(g), c, g.c, c, &choice.algo,
                              workspace, WORKSPACE_BYTES, stream);
    }
};

Plan *plan_for(const mg_gemm_args &g) {
    static auto &plans = *new std::map<std::array<int64_t, 19>, Plan>; // never destroyed: CUDA may be gone at exit
    if (plans.size() == MAX_PLANS)
        plans.clear();
    const auto [entry, is_new] =
        plans.try_emplace({g.m, g.n, g.k, g.batch, g.dtype, g.out_dtype, g.lda, g.ldb, g.ldc, g.batch_a, g.batch_b,
                           g.batch_c, g.trans_a, g.trans_b, alignment(g.a), alignment(g.b), alignment(g.c),
                           alignment(addend_of(g)), g.bias ? alignment(g.bias) : 0});
    if (is_new && check(entry->second.choose(g), "planning a product") < 0) {
        plans.erase(entry);
        return nullptr;
    }
    return &entry->second;
}

// For a GEMM that has no bias epilogue: c starts as the bias, or gets it last if the GEMM has an addend.
int with_separate_bias(mg_gemm_args g) {
    const mg_operand c = {g.c, 0, g.out_dtype, {g.batch_c, g.ldc, 1}};
    const mg_operand bias = {const_cast<void *>(g.bias), 0, g.dtype, {0, 0, 1}};
    const mg_map_args add = {g.accumulate || g.addend ? MG_ADD : MG_COPY, false, 3, {g.batch, g.m, g.n}, c, {bias, c}};
    g.bias = nullptr;
    if (g.addend)
        return cuda_gemm(&g) < 0 ? -1 : cuda_map(&add);
    g.accumulate = true;
    return cuda_map(&add) < 0 ? -1 : cuda_gemm(&g);
}

} // namespace

int init_cublas() {
    if (check(cublasLtCreate(&handle), "starting") < 0)
        return -1;
    return ::check(cudaMalloc(&workspace, WORKSPACE_BYTES), "allocating cuBLASLt's workspace");
}

int cuda_gemm(const mg_gemm_args *g) {
    if (mg_is_skinny_gemm(g))
        return multiply_few_rows(*g);
    if (g->bias && !aligned(g->bias))
        return with_separate_bias(*g);
    Plan *plan = plan_for(*g);
    if (!plan)
        return -1;
    if (plan->found)
        return check(plan->run(*g), "a product");
    if (g->bias)
        return with_separate_bias(*g);
    return core->fail(MG_EDEVICE, "cuBLASLt has no algorithm for %lld products of [%lld, %lld] by [%lld, %lld]",
                      (long long)g->batch, (long long)g->m, (long long)g->k, (long long)g->k, (long long)g->n);
}
