// A stand-in for cuBLASLt: a plain column-major GEMM that refuses what NVIDIA's header and manual forbid. It takes
// every liberty that the caller leaves it: all the alignment and workspace promised, and 16-bit partial sums if
// allowed.
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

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
    int32_t bias_type = -1; // that of the output, or bf16 where an FP8 GEMM's output is fp32
    cublasComputeType_t compute_type;
    const float *scales[2] = {}, *d_scale = nullptr;
    int32_t scale_modes[2] = {};
    int8_t fast_accumulation = 0;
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

bool is_fp8(cudaDataType type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
size_t size_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : is_fp8(type) ? 1 : 2; }

float read(cudaDataType type, const void *array, int64_t at) {
    if (type == CUDA_R_8F_E4M3)
        return float(static_cast<const __nv_fp8_e4m3 *>(array)[at]);
    if (type == CUDA_R_8F_E5M2) // the high byte of an fp16
        return __ushort_as_half(static_cast<const uint8_t *>(array)[at] << 8);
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

// ---- FP8 ----

constexpr int32_t SCALAR = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, VEC128 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F,
                  BLK128 = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;

cudaDataType bias_type(const cublasLtMatmulDesc &p, Layout a, Layout d) {
    return p.bias_type >= 0                           ? cudaDataType(p.bias_type)
           : is_fp8(a->type) && d->type == CUDA_R_32F ? CUDA_R_16BF
                                                      : d->type;
}

// FP8 outputs, and the scale modes other than these three, are not simulated, so they are refused too.
bool supports_fp8(const cublasLtMatmulDesc &p, Layout a, Layout b, Layout c, Layout d) {
    cudaDeviceProp gpu;
    cudaGetDeviceProperties(&gpu, 0);
    if (gpu.major * 10 + gpu.minor < 89 || p.compute_type != CUBLAS_COMPUTE_32F)
        return false;
    if (gpu.major != 10 && (!p.transposed[0] || p.transposed[1]))
        return false;
    if (!is_fp8(a->type) || !is_fp8(b->type) || (a->type == CUDA_R_8F_E5M2 && b->type == CUDA_R_8F_E5M2) ||
        c->type != d->type || is_fp8(d->type))
        return false;
    for (Layout x : {a, b, c, d})
        if ((x->rows | x->ld | x->stride) * size_of(x->type) % 16)
            return false;
    if (p.epilogue != CUBLASLT_EPILOGUE_DEFAULT &&
        bias_type(p, a, d) != (d->type == CUDA_R_16F ? CUDA_R_16F : CUDA_R_16BF))
        return false;
    const auto [of_a, of_b] = p.scale_modes;
    if (of_a == SCALAR && of_b == SCALAR)
        return true;
    const bool pairs = of_a == VEC128 ? of_b == VEC128 || of_b == BLK128 : of_a == BLK128 && of_b == VEC128;
    return pairs && gpu.major == 9 && (d->rows | d->cols) % 4 == 0 && p.scales[0] && p.scales[1] &&
           !p.fast_accumulation;
}

// Where the scale of an operand's element is. `line` is its row of op(A) or column of op(B), out of `lines`.
int64_t scale_index(int32_t mode, int64_t lines, int64_t k, int64_t line, int64_t i) {
    static const bool is_transposed = getenv("CUDASIM_FAULT") && !strcmp(getenv("CUDASIM_FAULT"), "block-scales");
    if (is_transposed && mode == VEC128)
        return line * ((k + 127) / 128) + i / 128;
    return mode == VEC128 ? i / 128 * lines + line : mode == BLK128 ? line / 128 * ((k + 511) / 512 * 4) + i / 128 : 0;
}

// Applies block scales to the dense op(A) or op(B).
void scale_blocks(std::vector<float> &x, const cublasLtMatmulDesc &p, int operand, int64_t lines, int64_t k) {
    for (int64_t line = 0; p.scale_modes[operand] != SCALAR && line < lines; line++)
        for (int64_t i = 0; i < k; i++)
            x[operand ? line * k + i : i * lines + line] *=
                p.scales[operand][scale_index(p.scale_modes[operand], lines, k, line, i)];
}

// ---- Checks ----

cublasStatus_t validate(const cublasLtMatmulDesc &p, Layout a, Layout b, Layout c, Layout d) {
    for (Layout x : {a, b, c, d})
        if (x->rows < 1 || x->cols < 1 || x->ld < x->rows || x->batch < 1 || x->batch != d->batch)
            return INVALID;
    if (rows(a, p.transposed[0]) != d->rows || rows(b, !p.transposed[1]) != d->cols ||
        rows(a, !p.transposed[0]) != rows(b, p.transposed[1]) || c->rows != d->rows || c->cols != d->cols)
        return INVALID;
    for (int i = 0; i < 2; i++)
        if ((!is_fp8((i ? b : a)->type) && (p.scales[i] || p.scale_modes[i] != SCALAR)) ||
            (p.scale_modes[i] != SCALAR && uintptr_t(p.scales[i]) % 16))
            return INVALID;
    if ((p.d_scale && !is_fp8(d->type)) || (p.fast_accumulation && !is_fp8(a->type)))
        return INVALID;
    const bool typed = is_fp8(a->type) || is_fp8(b->type)
                           ? supports_fp8(p, a, b, c, d)
                           : a->type == b->type && c->type == d->type && (d->type == a->type || d->type == CUDA_R_32F);
    if (p.epilogue == CUBLASLT_EPILOGUE_BGRADB && (!p.transposed[1] || d->batch > 1))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    // Which shapes have an epilogue is the library's choice. Here odd ones lack it, so that both ways are tested.
    return typed && (p.epilogue == CUBLASLT_EPILOGUE_DEFAULT || d->rows % 2 == 0) ? OK : CUBLAS_STATUS_NOT_SUPPORTED;
}

uint64_t fingerprint(const cublasLtMatmulDesc &p, Layout a, Layout b, Layout d) {
    uint64_t hash = p.epilogue * 4 + p.transposed[0] * 2 + p.transposed[1];
    hash = ((hash * 8 + p.scale_modes[0]) * 8 + p.scale_modes[1]) * 2 + p.fast_accumulation;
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

size_t cublasLtGetVersion() { return getenv("CUDASIM_CUBLAS") ? atoi(getenv("CUDASIM_CUBLAS")) : CUBLAS_VERSION; }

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

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *desc, cublasComputeType_t compute_type,
                                        cudaDataType scale_type) {
    return scale_type == CUDA_R_32F ? (*desc = new cublasLtMatmulDesc, (*desc)->compute_type = compute_type, OK)
                                    : INVALID;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t desc, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
    switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
    case CUBLASLT_MATMUL_DESC_TRANSB:
        return assign(desc->transposed[name - CUBLASLT_MATMUL_DESC_TRANSA], value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
        return assign(desc->epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
        return assign(desc->bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE:
        return assign(desc->bias_type, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER:
        return assign(desc->scales[name - CUBLASLT_MATMUL_DESC_A_SCALE_POINTER], value, bytes);
    case CUBLASLT_MATMUL_DESC_D_SCALE_POINTER:
        return assign(desc->d_scale, value, bytes);
    case CUBLASLT_MATMUL_DESC_FAST_ACCUM:
        return assign(desc->fast_accumulation, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE:
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE:
        return cublasLtGetVersion() < 120900
                   ? INVALID
                   : assign(desc->scale_modes[name - CUBLASLT_MATMUL_DESC_A_SCALE_MODE], value, bytes);
    }
    return INVALID;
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
    for (const void *matrix : {a, b, c, static_cast<const void *>(d)})
        if (is_fp8(a_layout->type) && uintptr_t(matrix) % 16)
            return CUBLAS_STATUS_NOT_SUPPORTED;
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
    const cudaDataType of_bias = bias_type(*desc, a_layout, d_layout);
    if (biased)
        cudasim::check_global("cublasLtMatmul's bias", desc->bias, m * size_of(of_bias), 16);
    for (int i = 0; i < 2; i++) {
        const int64_t lines = i ? n : m, count = scale_index(desc->scale_modes[i], lines, k, lines - 1, k - 1) + 1;
        if (desc->scales[i])
            cudasim::check_global("cublasLtMatmul's scales", desc->scales[i], count * sizeof(float), sizeof(float));
    }
    const bool summing = desc->epilogue == CUBLASLT_EPILOGUE_BGRADB;
    if (summing)
        cudasim::check_global("cublasLtMatmul's bias gradient", desc->bias, n * size_of(out), 16);
    if (cudasim::is_idle())
        return OK;

    const auto scalar = [&](int i) { return desc->scales[i] && desc->scale_modes[i] == SCALAR ? *desc->scales[i] : 1; };
    const float scale = *static_cast<const float *>(alpha) * (scalar(0) * scalar(1)),
                kept = *static_cast<const float *>(beta);
    const bool narrow_sums = promised.schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    for (int64_t batch = 0; batch < d_layout->batch; batch++) {
        auto left = widen(a, a_layout, desc->transposed[0], batch);
        auto right = widen(b, b_layout, desc->transposed[1], batch);
        scale_blocks(left, *desc, 0, m, k);
        scale_blocks(right, *desc, 1, n, k);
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
                      scale * sums[row] + before + (biased ? read(of_bias, desc->bias, row) : 0));
            }
        }
    }
    return OK;
}
