/* What the CPU's grouped GEMM and its epilogue share. */
#pragma once
#include "kernels/cpu/cpu.h"

/* Applies the epilogue to `count` rows. The product is in `hidden` in the forward pass, and in c in the backward. */
void grouped_epilogue(const mg_grouped_gemm_args *a, int64_t first, int64_t count, float *buffer);
MG_INLINE int64_t epilogue_floats(const mg_grouped_gemm_args *a) { return mg_round_up(3 * a->n, 16); }
