/* The FP8 GEMM. bf16 holds every FP8 value, also times a block's scale, which is a power of two. So the operands are
 * decoded exactly, and the ordinary GEMM multiplies them. Per-tensor scales go into its alpha. */
#include "fp8.h"

const void *decode_fp8(mg_fp8_matrix q, int64_t rows, int64_t k) {
    static const float one = 1;
    q.scale_inv = q.scaling == MG_PER_TENSOR ? &one : q.scale_inv;
    const mg_fp8_dequantize_args args = {q, rows, k, MG_BF16,
                                         core->workspace(core, (size_t)(rows * k) * sizeof(uint16_t))};
    return args.x && cpu_fp8_dequantize(&args) == 0 ? args.x : NULL;
}

int cpu_fp8_gemm(const mg_fp8_gemm_args *a) {
    mg_gemm_args g = {MG_BF16, a->out_dtype, a->m, a->n, a->k, .batch = 1, .bias = a->bias, .c = a->c};
    g.lda = g.ldb = a->k, g.ldc = a->n, g.trans_b = true, g.accumulate = a->accumulate;
    g.alpha = a->alpha * decoded_alpha(&a->a, &a->b);
    return (g.a = decode_fp8(a->a, a->m, a->k)) && (g.b = decode_fp8(a->b, a->n, a->k)) ? cpu_gemm(&g) : -1;
}
