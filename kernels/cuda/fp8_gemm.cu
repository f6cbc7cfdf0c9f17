// The FP8 GEMM, through cuBLASLt, and what a GPU needs to run it.
#include <cublasLt.h>
#include <stdio.h>

#include "gemm.cuh"
#include "self_check.cuh"

namespace {

constexpr size_t BLOCK_SCALING_VERSION = 120900; // of cuBLASLt

int copy(void *to, const void *from, size_t bytes) {
    return check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream), "an FP8 GEMM");
}

// With block scales, cuBLASLt takes the number of rows as the stride of a's scales, so it must multiply a's padding
// too. c has no room for those rows, and is computed in a workspace.
int gemm_with_padded_rows(CublasGemm g) {
    const size_t row_bytes = g.n * mg_dtype_size(g.out_dtype), bytes = g.m * row_bytes;
    void *out = g.c;
    const void *addend = g.accumulate ? out : g.addend;
    g.m = mg_fp8_padded(g.m);
    g.c = workspace<char>(g.m * row_bytes);
    g.addend = g.addend ? g.c : nullptr;
    if (!g.c || (addend && copy(g.c, addend, bytes) < 0) || cublas_gemm(g) < 0)
        return -1;
    return copy(out, g.c, bytes);
}

int run(const mg_fp8_gemm_args &a) {
    CublasGemm g = {{a.a.format, a.out_dtype, a.m, a.n, a.k, 1, a.a.data, a.b.data, a.bias, a.c},
                    a.b.format,
                    {a.a.scale_inv, a.b.scale_inv},
                    {a.a.scaling, a.b.scaling},
                    a.fast_accumulation};
    g.lda = g.ldb = a.k, g.ldc = a.n, g.trans_b = true;
    g.alpha = a.alpha, g.accumulate = a.accumulate, g.addend = a.addend, g.beta = a.beta;
    return mg_fp8_stored_rows(a.a.scaling, a.m) == a.m ? cublas_gemm(g) : gemm_with_padded_rows(g);
}

// ---- The self-check of block scales. A cuBLASLt that read them in another layout would report no error. ----

// Gives x random values and scales. Returns the same matrix in bf16, which holds it exactly.
const bf16 *randomize(mg_fp8_matrix &x, int64_t rows, int64_t cols, uint64_t key) {
    std::vector<uint8_t> bytes(rows * cols);
    std::vector<float> scales(mg_fp8_scale_count(x.scaling, rows, cols));
    for (size_t i = 0; i < bytes.size(); i++)
        bytes[i] = mg_to_fp8(x.format, mg_uniform(key, i) - 0.5f);
    for (size_t i = 0; i < scales.size(); i++)
        scales[i] = float(1 << i % 7);
    bf16 *values = workspace<bf16>(rows * cols);
    if (!values || !(x.data = uploaded(bytes)) || !(x.scale_inv = uploaded(scales)))
        return nullptr;
    const mg_fp8_dequantize_args dequantize = {x, rows, cols, MG_BF16, values};
    return cuda_fp8_dequantize(&dequantize) < 0 ? nullptr : values;
}

// Compares a small GEMM, whose sides end in a partial block where those of `like` do, with the same GEMM in bf16.
int agrees_with_bf16(const mg_fp8_gemm_args &like) {
    const auto side = [](int64_t size) -> int64_t { return MG_FP8_BLOCK + (size % MG_FP8_BLOCK ? 16 : MG_FP8_BLOCK); };
    const int64_t m = side(like.m), n = side(like.n), k = side(like.k);
    float *results = workspace<float>(2 * m * n);
    if (!results)
        return -1;
    mg_fp8_gemm_args fp8 = {like.a, like.b, m, n, k, MG_F32, results, nullptr, 1};
    mg_gemm_args plain = {MG_BF16, MG_F32, m, n, k, 1, nullptr, nullptr, nullptr, results + m * n, k, k, n};
    plain.trans_b = true, plain.alpha = 1;
    std::vector<float> got(m * n), want(m * n);
    if (!(plain.a = randomize(fp8.a, m, k, 1)) || !(plain.b = randomize(fp8.b, n, k, 2)) || run(fp8) < 0 ||
        cublas_gemm({plain}) < 0 || cuda_download(got.data(), fp8.c, m * n * sizeof(float)) < 0 ||
        cuda_download(want.data(), plain.c, m * n * sizeof(float)) < 0)
        return -1;
    return agree(got, want, 16);
}

int check_block_scales(const mg_fp8_gemm_args &a) {
    static bool passed[2][2][2][2];
    bool &has_passed =
        passed[a.b.scaling == MG_BLOCKS_2D][!(a.m % MG_FP8_BLOCK)][!(a.n % MG_FP8_BLOCK)][!(a.k % MG_FP8_BLOCK)];
    const int same = has_passed ? 1 : agrees_with_bf16(a);
    has_passed = same > 0;
    if (same)
        return has_passed ? 0 : -1;
    return core->fail(MG_EDEVICE,
                      "cuBLASLt's blockwise FP8 GEMM disagrees with its bf16 GEMM on this GPU, for sizes like "
                      "[%lld, %lld] by [%lld, %lld]. Use --fp8-recipe tensorwise or delayed, and please report this",
                      (long long)a.m, (long long)a.k, (long long)a.k, (long long)a.n);
}

} // namespace

const char *cuda_why_no_fp8(mg_fp8_scaling scaling) {
    static char reason[160];
    const size_t version = cublasLtGetVersion();
    if (gpu.major * 10 + gpu.minor < 89)
        snprintf(reason, sizeof reason, "FP8 needs a GPU of compute capability 8.9 or later, and this one has %d.%d",
                 gpu.major, gpu.minor);
    else if (scaling != MG_PER_TENSOR && gpu.major != 9)
        snprintf(reason, sizeof reason,
                 "blockwise FP8 needs a Hopper GPU, of compute capability 9.0, and this one has %d.%d", gpu.major,
                 gpu.minor);
    else if (scaling != MG_PER_TENSOR && version < BLOCK_SCALING_VERSION)
        snprintf(reason, sizeof reason, "blockwise FP8 needs cuBLAS 12.9 or later, and %zu.%zu is loaded",
                 version / 10000, version / 100 % 100);
    else
        return nullptr;
    return reason;
}

int cuda_fp8_gemm(const mg_fp8_gemm_args *a) {
    if (const char *reason = cuda_why_no_fp8(a->a.scaling))
        return core->fail(MG_EDEVICE, "%s", reason);
    return a->a.scaling != MG_PER_TENSOR && check_block_scales(*a) < 0 ? -1 : run(*a);
}
