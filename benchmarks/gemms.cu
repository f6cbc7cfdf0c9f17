// Times the algorithms that cuBLASLt's heuristic offers for bf16 GEMMs, asked as kernels/cuda/gemm.cu asks.
// Reads lines of "M N K TRANS_A TRANS_B FP32 ACCUMULATE BIAS SUMS", and answers each with a line of JSON.
// With SUMS it also times both ways to a bias gradient: the BGRADB epilogue, and a column sum of a.
#include <cublasLt.h>

#include <string>

#include "program.cuh"

namespace {

constexpr size_t WORKSPACE_BYTES = 32 << 20;
constexpr int MOST_CANDIDATES = 8;

cublasLtHandle_t handle;
void *workspace;

struct Gemm {
    long m, n, k;
    int trans_a, trans_b, fp32, accumulate, bias, sums;
    void *a, *b, *c, *vector;
};

void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
        fail(MG_EDEVICE, "cuBLASLt failed: %s", cublasLtGetStatusString(status));
}

// A row-major [rows, cols], or [cols, rows] if transposed.
cublasLtMatrixLayout_t layout_of(cudaDataType type, long rows, long cols, bool transposed) {
    if (transposed)
        std::swap(rows, cols);
    cublasLtMatrixLayout_t layout;
    check(cublasLtMatrixLayoutCreate(&layout, type, cols, rows, cols));
    return layout;
}

std::string name_of(const cublasLtMatmulAlgo_t &algorithm) {
    const auto field = [&](cublasLtMatmulAlgoConfigAttributes_t attribute) {
        int32_t value;
        size_t written;
        check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof value, &written));
        return std::to_string(value);
    };
    return field(CUBLASLT_ALGO_CONFIG_ID) + "/" + field(CUBLASLT_ALGO_CONFIG_TILE_ID) + "/" +
           field(CUBLASLT_ALGO_CONFIG_STAGES_ID) + "/" + field(CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
}

struct Contest {
    std::vector<std::string> kinds, names;
    std::vector<Work> works;

    void add(const char *kind, const std::string &name, const Work &work) {
        kinds.push_back(kind), names.push_back(name), works.push_back(work);
    }

    // The descriptors are small, and live until the program ends.
    void add_candidates(const char *kind, const Gemm &g, cublasLtEpilogue_t epilogue, int most) {
        cublasLtMatmulDesc_t desc;
        check(cublasLtMatmulDescCreate(&desc, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
            check(cublasLtMatmulDescSetAttribute(desc, attribute, &value, sizeof value));
        };
        set(CUBLASLT_MATMUL_DESC_TRANSA, g.trans_b ? CUBLAS_OP_T : CUBLAS_OP_N);
        set(CUBLASLT_MATMUL_DESC_TRANSB, g.trans_a ? CUBLAS_OP_T : CUBLAS_OP_N);
        set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
        if (epilogue != CUBLASLT_EPILOGUE_DEFAULT)
            set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.vector);

        cublasLtMatmulPreference_t preference;
        check(cublasLtMatmulPreferenceCreate(&preference));
        const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
            check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
        };
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES);
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));

        const auto a = layout_of(CUDA_R_16BF, g.m, g.k, g.trans_a), b = layout_of(CUDA_R_16BF, g.k, g.n, g.trans_b);
        const auto c = layout_of(g.fp32 ? CUDA_R_32F : CUDA_R_16BF, g.m, g.n, false);
        cublasLtMatmulHeuristicResult_t results[MOST_CANDIDATES];
        int found = 0;
        const cublasStatus_t status =
            cublasLtMatmulAlgoGetHeuristic(handle, desc, b, a, c, c, preference, most, results, &found);
        if (status == CUBLAS_STATUS_NOT_SUPPORTED)
            return;
        check(status);
        for (int i = 0; i < found; i++) {
            const cublasLtMatmulAlgo_t algorithm = results[i].algo;
            const Work work = [=] {
                const float alpha = 1, beta = g.accumulate;
                return int(cublasLtMatmul(handle, desc, &alpha, g.b, b, g.a, a, &beta, g.c, c, g.c, c, &algorithm,
                                          workspace, WORKSPACE_BYTES, nullptr));
            };
            if (results[i].state == CUBLAS_STATUS_SUCCESS && work() == 0)
                add(kind, name_of(algorithm), work);
        }
    }
};

void measure(Gemm g) {
    const long c_bytes = g.m * g.n * (g.fp32 ? 4 : 2);
    g.a = bfloats(g.m * g.k), g.b = bfloats(g.k * g.n), g.vector = floats(g.m + g.n);
    g.c = g.fp32 ? floats(g.m * g.n) : bfloats(g.m * g.n);
    kernels->synchronize();
    Contest contest;
    contest.add_candidates("gemm", g, g.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT, MOST_CANDIDATES);
    const mg_reduce_args sum = {MG_SUM, MG_BF16, MG_F32, 1, g.k, g.m, g.a, g.vector, true};
    if (g.sums) {
        contest.add_candidates("epilogue", g, CUBLASLT_EPILOGUE_BGRADB, 1);
        contest.add("column sum", "", [&] { return kernels->reduce(&sum); });
    }
    const std::vector<double> seconds = seconds_of("a GEMM", contest.works, g.m * g.n * g.k < 1 << 26 ? 1 : 4);
    printf("[");
    for (size_t i = 0; i < seconds.size(); i++)
        printf("%s[\"%s\", \"%s\", %g]", i ? ", " : "", contest.kinds[i].c_str(), contest.names[i].c_str(), seconds[i]);
    printf("]\n");
    fflush(stdout);
    kernels->release(g.a, 2 * g.m * g.k), kernels->release(g.b, 2 * g.k * g.n);
    kernels->release(g.c, c_bytes), kernels->release(g.vector, 4 * (g.m + g.n));
}

} // namespace

int main() {
    open_backend();
    check(cublasLtCreate(&handle));
    workspace = allocate(WORKSPACE_BYTES);
    for (Gemm g = {}; scanf("%ld %ld %ld %d %d %d %d %d %d", &g.m, &g.n, &g.k, &g.trans_a, &g.trans_b, &g.fp32,
                            &g.accumulate, &g.bias, &g.sums) == 9;)
        measure(g);
}
