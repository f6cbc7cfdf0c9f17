/* The FP8 GEMM. bf16 holds every FP8 value, also times a block's scale, which is a power of two. So the operands are
 * decoded exactly, and the ordinary GEMM multiplies them. Per-tensor scales go into its alpha. */
#include "cpu.h"

static void *workspace_of(mg_dtype dtype, int64_t count) {
    return core->workspace(core, (size_t)(count * mg_dtype_size(dtype)));
}

static const void *decode(mg_fp8_matrix q, int64_t rows, int64_t k, mg_dtype dtype) {
    static const float one = 1;
    q.scale_inv = q.scaling == MG_PER_TENSOR ? &one : q.scale_inv;
    const mg_fp8_dequantize_args args = {q, rows, k, dtype, workspace_of(dtype, rows * k)};
    return args.x && cpu_fp8_dequantize(&args) == 0 ? args.x : NULL;
}

/* bf16 operands cannot give an fp16 result, so that is computed in fp32 and then rounded. */
static int gemm_to_fp16(mg_gemm_args *g) {
    void *out = g->c;
    float *sums = workspace_of(MG_F32, (g->m + 1) * g->n);
    if (!sums)
        return -1;
    g->bias = g->bias ? to_fp32(MG_F16, g->bias, g->n, sums + g->m * g->n) : NULL;
    g->out_dtype = MG_F32;
    g->c = sums;
    if (cpu_gemm(g) < 0)
        return -1;
    from_fp32(MG_F16, out, sums, g->m * g->n);
    return 0;
}

int cpu_fp8_gemm(const mg_fp8_gemm_args *a) {
    const mg_dtype dtype = a->bias && a->out_dtype != MG_BF16 ? MG_F32 : MG_BF16; /* the bias's, if there is one */
    const float scale_inv = a->a.scaling == MG_PER_TENSOR ? *a->a.scale_inv * *a->b.scale_inv : 1;
    mg_gemm_args g = {dtype,
                      a->out_dtype,
                      a->m,
                      a->n,
                      a->k,
                      .batch = 1,
                      .bias = a->bias,
                      .c = a->c,
                      .lda = a->k,
                      .ldb = a->k,
                      .ldc = a->n,
                      .trans_b = true,
                      .accumulate = a->accumulate,
                      .alpha = a->alpha * scale_inv};
    if (!(g.a = decode(a->a, a->m, a->k, dtype)) || !(g.b = decode(a->b, a->n, a->k, dtype)))
        return -1;
    return a->out_dtype == MG_F16 ? gemm_to_fp16(&g) : cpu_gemm(&g);
}
