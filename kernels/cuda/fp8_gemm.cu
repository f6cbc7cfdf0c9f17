// The FP8 GEMM, through cuBLASLt, and what a GPU needs to run it.
#include <cublasLt.h>
#include <stdio.h>

#include "gemm.cuh"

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
    CublasGemm g = {{a->a.format, a->out_dtype, a->m, a->n, a->k, 1, a->a.data, a->b.data, a->bias, a->c},
                    a->b.format,
                    {a->a.scale_inv, a->b.scale_inv},
                    {a->a.scaling, a->b.scaling},
                    a->fast_accumulation};
    g.lda = g.ldb = a->k, g.ldc = a->n, g.trans_b = true;
    g.alpha = a->alpha, g.accumulate = a->accumulate, g.addend = a->addend, g.beta = a->beta;
    return mg_fp8_stored_rows(a->a.scaling, a->m) == a->m ? cublas_gemm(g) : gemm_with_padded_rows(g);
}
