// A stand-in for cuBLASLt: a plain column-major GEMM that refuses what NVIDIA's header and manual forbid. It takes
// every liberty that the caller leaves it: all the alignment and workspace promised, and 16-bit partial sums if
// allowed.
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numeric>
#include <vector>

#include "memory.h"
#include "streams.h"

struct cublasLtContext {};
struct cublasLtLayout {
    cudaDataType type;
    int64_t rows, cols, ld, stride = 0;
    int32_t batch = 1;
};
struct cublasLtMatmulDesc {
    int32_t transposed[2] = {CUBLAS_OP_N, CUBLAS_OP_N};
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void *bias = nullptr;
};
struct cublasLtPreference {
    uint64_t workspace = 0;
    uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_MASK, alignment[4] = {256, 256, 256, 256};
};

namespace {
using Layout = cublasLtMatrixLayout_t;
constexpr cublasStatus_t OK = CUBLAS_STATUS_SUCCESS, INVALID = CUBLAS_STATUS_INVALID_VALUE;

struct Algorithm {
    cublasLtPreference promised;
    uint64_t problem;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <class Field> cublasStatus_t assign(Field &field, const void *value, size_t bytes) {
    return value && bytes == sizeof field ? (memcpy(&field, value, bytes), OK) : INVALID;
}

size_t size_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : 2; }

float read(cudaDataType type, const void *array, int64_t at) {
    return type == CUDA_R_32F   ? static_cast<const float *>(array)[at]
           : type == CUDA_R_16F ? float(static_cast<const __half *>(array)[at])
                                : float(static_cast<const __nv_bfloat16 *>(array)[at]);
}

void write(cudaDataType type, void *array, int64_t at, float value) {
    if (type == CUDA_R_32F)
        static_cast<float *>(array)[at] = value;
    else if (type == CUDA_R_16F)
        static_cast<__half *>(array)[at] = __half(value);
    else
        static_cast<__nv_bfloat16 *>(array)[at] = __nv_bfloat16(value);
}

// op(x) for one matrix of a batch, dense and column-major.
std::vector<float> widen(const void *x, Layout layout, bool transposed, int64_t batch) {
    std::vector<float> dense(layout->rows * layout->cols);
    for (int64_t col = 0; col < layout->cols; col++)
        for (int64_t row = 0; row < layout->rows; row++)
            dense[transposed ? row * layout->cols + col : col * layout->rows + row] =
                read(layout->type, x, batch * layout->stride + col * layout->ld + row);
    return dense;
}

int64_t rows(Layout x, bool transposed) { return transposed ? x->cols : x->rows; }

cublasStatus_t validate(const cublasLtMatmulDesc &p, Layout a, Layout b, Layout c, Layout d) {
    for (Layout x : {a, b, c, d})
        if (x->rows < 1 || x->cols < 1 || x->ld < x->rows || x->batch < 1 || x->batch != d->batch)
            return INVALID;
    if (rows(a, p.transposed[0]) != d->rows || rows(b, !p.transposed[1]) != d->cols ||
        rows(a, !p.transposed[0]) != rows(b, p.transposed[1]) || c->rows != d->rows || c->cols != d->cols)
        return INVALID;
    const bool typed = a->type == b->type && c->type == d->type && (d->type == a->type || d->type == CUDA_R_32F);
    if (p.epilogue == CUBLASLT_EPILOGUE_BGRADB && (!p.transposed[1] || d->batch > 1))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    // Which shapes have an epilogue is the library's choice. Here odd ones lack it, so that both ways are tested.
    return typed && (p.epilogue == CUBLASLT_EPILOGUE_DEFAULT || d->rows % 2 == 0) ? OK : CUBLAS_STATUS_NOT_SUPPORTED;
}

uint64_t fingerprint(const cublasLtMatmulDesc &p, Layout a, Layout b, Layout d) {
    uint64_t hash = p.epilogue * 4 + p.transposed[0] * 2 + p.transposed[1];
    for (Layout x : {a, b, d})
        for (int64_t field : {int64_t(x->type), x->rows, x->cols, x->ld, x->stride, int64_t(x->batch)})
            hash = hash * 1000003 + field;
    return hash;
}

void check_matrix(const void *x, Layout layout, size_t alignment) {
    const int64_t span = (layout->batch - 1) * layout->stride + (layout->cols - 1) * layout->ld + layout->rows;
    cudasim::check_global("cublasLtMatmul", x, span * size_of(layout->type), alignment);
}
} // namespace

const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status == OK ? "success" : status == INVALID ? "an invalid value" : "not supported";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { return *handle = new cublasLtContext, OK; }

cublasStatus_t cublasLtMatrixLayoutCreate(Layout *layout, cudaDataType type, uint64_t rows, uint64_t cols, int64_t ld) {
    return *layout = new cublasLtLayout{type, int64_t(rows), int64_t(cols), ld}, OK;
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(Layout layout, cublasLtMatrixLayoutAttribute_t name, const void *value,
                                                size_t bytes) {
    return name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? assign(layout->batch, value, bytes)
                                                      : assign(layout->stride, value, bytes);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(Layout layout) { return delete layout, OK; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *desc, cublasComputeType_t, cudaDataType scale_type) {
    return scale_type == CUDA_R_32F ? (*desc = new cublasLtMatmulDesc, OK) : INVALID;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t desc, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
    return name == CUBLASLT_MATMUL_DESC_EPILOGUE ? assign(desc->epilogue, value, bytes)
           : name == CUBLASLT_MATMUL_DESC_BIAS_POINTER
               ? assign(desc->bias, value, bytes)
               : assign(desc->transposed[name - CUBLASLT_MATMUL_DESC_TRANSA], value, bytes);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t desc) { return delete desc, OK; }

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    return *preference = new cublasLtPreference, OK;
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void *value,
                                                    size_t bytes) {
    return name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? assign(preference->workspace, value, bytes)
           : name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK
               ? assign(preference->schemes, value, bytes)
               : assign(preference->alignment[name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value, bytes);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return delete preference, OK; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t desc, Layout a, Layout b,
                                              Layout c, Layout d, cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t *results, int *found) {
    if (const cublasStatus_t status = !handle || requested < 1 ? INVALID : validate(*desc, a, b, c, d))
        return status;
    const Algorithm algorithm = {*preference, fingerprint(*desc, a, b, d)};
    *results = {{}, preference->workspace, OK};
    memcpy(&results->algo, &algorithm, sizeof algorithm);
    cudasim::count("cublasLtMatmulAlgoGetHeuristic");
    return *found = 1, OK;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *, cublasLtMatmulAlgoConfigAttributes_t,
                                                    void *value, size_t bytes, size_t *written) {
    return value && bytes == 4 ? (memset(value, 0, bytes), *written = bytes, OK) : INVALID;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t desc, const void *alpha, const void *a,
                              Layout a_layout, const void *b, Layout b_layout, const void *beta, const void *c,
                              Layout c_layout, void *d, Layout d_layout, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    if (const cublasStatus_t status = !handle ? INVALID : validate(*desc, a_layout, b_layout, c_layout, d_layout))
        return status;
    Algorithm algorithm;
    memcpy(static_cast<void *>(&algorithm), algo, sizeof algorithm);
    const cublasLtPreference &promised = algorithm.promised;
    const bool biased = desc->epilogue == CUBLASLT_EPILOGUE_BIAS;
    if (algorithm.problem != fingerprint(*desc, a_layout, b_layout, d_layout) || workspace_bytes < promised.workspace ||
        (c == d && c_layout != d_layout) || a == d || b == d)
        return INVALID;
    if (cudasim::is_capturing(stream)) { // the node keeps copies of all that is on the host
        cudasim::captured(stream, [=, desc = *desc, algo = *algo, alpha = *static_cast<const float *>(alpha),
                                   beta = *static_cast<const float *>(beta), shares_layout = c_layout == d_layout,
                                   x = std::vector{*a_layout, *b_layout, *c_layout, *d_layout}]() mutable {
            cublasLtMatmul(handle, &desc, &alpha, a, &x[0], b, &x[1], &beta, c, &x[2], d, &x[shares_layout ? 2 : 3],
                           &algo, workspace, workspace_bytes, nullptr);
        });
        return OK;
    }
    cudasim::load_kernel(algorithm.problem); // at worst, each new shape has a kernel of its own
    cudasim::count("cublasLtMatmul");
    cudasim::launches++;
    cudasim::DeviceAccess access;
    const cudaDataType out = d_layout->type;
    const int64_t m = d_layout->rows, n = d_layout->cols, k = rows(b_layout, desc->transposed[1]);
    check_matrix(a, a_layout, promised.alignment[0]);
    check_matrix(b, b_layout, promised.alignment[1]);
    check_matrix(c, c_layout, promised.alignment[2]);
    check_matrix(d, d_layout, promised.alignment[3]);
    cudasim::check_global("cublasLtMatmul's workspace", workspace, workspace_bytes, 256);
    if (biased)
        cudasim::check_global("cublasLtMatmul's bias", desc->bias, m * size_of(out), 16);
    const bool summing = desc->epilogue == CUBLASLT_EPILOGUE_BGRADB;
    if (summing)
        cudasim::check_global("cublasLtMatmul's bias gradient", desc->bias, n * size_of(out), 16);
    if (cudasim::is_idle())
        return OK;

    const float scale = *static_cast<const float *>(alpha), kept = *static_cast<const float *>(beta);
    const bool narrow_sums = promised.schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    for (int64_t batch = 0; batch < d_layout->batch; batch++) {
        const auto left = widen(a, a_layout, desc->transposed[0], batch);
        const auto right = widen(b, b_layout, desc->transposed[1], batch);
        for (int64_t col = 0; col < n; col++) {
            if (summing) // overwrites, whatever beta is
                write(out, const_cast<void *>(desc->bias), col, std::reduce(&right[col * k], &right[col * k] + k));
            std::vector<float> sums(m);
            for (int64_t i = 0; i < k; i++) {
                const float factor = right[col * k + i], *column = &left[i * m];
                for (int64_t row = 0; row < m; row++)
                    sums[row] += column[row] * factor;
                for (int64_t row = 0; narrow_sums && row < m; row++) {
                    write(out, workspace, 0, sums[row]);
                    sums[row] = read(out, workspace, 0);
                }
            }
            for (int64_t row = 0; row < m; row++) {
                const float before =
                    kept ? kept * read(out, c, batch * c_layout->stride + col * c_layout->ld + row) : 0;
                write(out, d, batch * d_layout->stride + col * d_layout->ld + row,
                      scale * sums[row] + before + (biased ? read(out, desc->bias, row) : 0));
            }
        }
    }
    return OK;
}
