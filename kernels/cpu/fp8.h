/* What the CPU's other kernels use of FP8. */
#pragma once
#include "cpu.h"

/* *amax = max(*amax, the amax of n floats), unless `amax` is NULL. Tasks may call it at the same time. */
void record_amax(float *amax, mg_dtype dtype, const void *x, int64_t n);

/* A GEMM's operand [rows, k] in bf16, in a workspace. Returns NULL with the error set if there is no memory. A scale
 * for the whole tensor is left out, and the GEMM's result must be multiplied by `decoded_alpha`. */
const void *decode_fp8(mg_fp8_matrix q, int64_t rows, int64_t k);
MG_INLINE float decoded_alpha(const mg_fp8_matrix *a, const mg_fp8_matrix *b) {
    return a->data && a->scaling == MG_PER_TENSOR ? *a->scale_inv * *b->scale_inv : 1;
}
