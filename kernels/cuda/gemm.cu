// Matrix products through cuBLASLt, which is column-major: c = op(a) op(b) is asked for as c^T = op(b)^T op(a)^T.
// A shape always gets the heuristic's first algorithm, never one chosen by timing, so results repeat bit for bit.
#include <cublasLt.h>

#include <array>
#include <map>

#include "backend.cuh"
#include "few_rows.cuh"

namespace {

constexpr size_t WORKSPACE_BYTES = 32 << 20; // what NVIDIA recommends for Hopper
constexpr size_t MAX_PLANS = 4096;           // unpadded batches keep bringing new token counts
constexpr int64_t LEAST_SUMMED_ROWS = 16;    // below a tensor core's depth, an epilogue saves nothing

cublasLtHandle_t handle;
void *workspace;

int check(cublasStatus_t status, const char *what) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return 0;
    return host->fail(MG_EDEVICE, "cuBLASLt failed in %s: %s", what, cublasLtGetStatusString(status));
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

cublasLtEpilogue_t epilogue_of(const mg_gemm_args &g) {
    return g.bias ? CUBLASLT_EPILOGUE_BIAS : g.a_sums ? CUBLASLT_EPILOGUE_BGRADB : CUBLASLT_EPILOGUE_DEFAULT;
}

const void *vector_of(const mg_gemm_args &g) { return g.bias ? g.bias : g.a_sums; }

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
        if (vector_of(g)) {
            TRY(set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(g)));
            TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, vector_of(g)));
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
        TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(g.c)));
        TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(g.c)));
        const cublasStatus_t status =
            cublasLtMatmulAlgoGetHeuristic(handle, product, b, a, c, c, preference, 1, &choice, &found);
        if (status != CUBLAS_STATUS_SUCCESS)
            found = 0;
        return status == CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_SUCCESS : status;
    }

    cublasStatus_t run(const mg_gemm_args &g) {
        const float beta = g.accumulate;
        if (vector_of(g))
            TRY(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, vector_of(g)));
        return cublasLtMatmul(handle, product, &g.alpha, g.b, b, g.a, a, &beta, g.c, c, g.c, c, &choice.algo, workspace,
                              WORKSPACE_BYTES, stream);
    }
};

Plan *plan_for(const mg_gemm_args &g) {
    static auto &plans = *new std::map<std::array<int64_t, 18>, Plan>; // never destroyed: CUDA may be gone at exit
    if (plans.size() == MAX_PLANS)
        plans.clear();
    const auto [entry, is_new] = plans.try_emplace({g.m, g.n, g.k, g.batch, g.dtype, g.out_dtype, g.lda, g.ldb, g.ldc,
                                                    g.batch_a, g.batch_b, g.batch_c, g.trans_a, g.trans_b,
                                                    alignment(g.a), alignment(g.b), alignment(g.c), epilogue_of(g)});
    if (is_new && check(entry->second.choose(g), "planning a product") < 0) {
        plans.erase(entry);
        return nullptr;
    }
    return &entry->second;
}

// For a product that has no bias epilogue: c starts as the bias, and the product is added to it.
int start_from_bias(mg_gemm_args g) {
    const mg_operand c = {g.c, 0, g.out_dtype, {g.batch_c, g.ldc, 1}};
    const mg_operand bias = {const_cast<void *>(g.bias), 0, g.dtype, {0, 0, 1}};
    const mg_map_args fill = {g.accumulate ? MG_ADD : MG_COPY, false, 3, {g.batch, g.m, g.n}, c, {bias, c}};
    g.bias = nullptr;
    g.accumulate = true;
    return cuda_map(&fill) < 0 ? -1 : cuda_gemm(&g);
}

// The epilogue overwrites its vector, so it is given scratch memory. Without one, a is read a second time.
int multiply_and_sum(mg_gemm_args g) {
    float *const totals = g.a_sums;
    const bool worthwhile = g.k >= LEAST_SUMMED_ROWS;
    Plan *plan = nullptr;
    if (worthwhile && (!(g.a_sums = scratch<float>(g.m)) || !(plan = plan_for(g))))
        return -1;
    if (plan && plan->found)
        return check(plan->run(g), "a product") < 0 ? -1 : add_shares({g.a_sums, 1, 1, g.m, {totals}});
    const mg_reduce_args sums = {MG_SUM, g.dtype, MG_F32, 1, g.k, g.m, g.a, totals, true};
    g.a_sums = nullptr;
    return cuda_gemm(&g) < 0 ? -1 : cuda_reduce(&sums);
}

} // namespace

int open_products() {
    if (check(cublasLtCreate(&handle), "starting") < 0)
        return -1;
    return ::check(cudaMalloc(&workspace, WORKSPACE_BYTES), "allocating cuBLASLt's workspace");
}

int cuda_gemm(const mg_gemm_args *g) {
    if (g->a_sums)
        return multiply_and_sum(*g);
    if (mg_has_few_rows(g))
        return multiply_few_rows(*g);
    if (g->bias && !aligned(g->bias))
        return start_from_bias(*g);
    Plan *plan = plan_for(*g);
    if (!plan)
        return -1;
    if (plan->found)
        return check(plan->run(*g), "a product");
    if (g->bias)
        return start_from_bias(*g);
    return host->fail(MG_EDEVICE, "cuBLASLt has no algorithm for %lld products of [%lld, %lld] by [%lld, %lld]",
                      (long long)g->batch, (long long)g->m, (long long)g->k, (long long)g->k, (long long)g->n);
}
