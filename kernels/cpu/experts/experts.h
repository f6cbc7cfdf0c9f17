/* What the CPU's grouped GEMMs share. */
#pragma once
#include "kernels/cpu/cpu.h"

enum { MIN_TASK_ROWS = 96 }; /* with fewer, packing the other operand costs too much */

/* The workspace for so many elements, in whole cache lines. */
MG_INLINE int64_t floats_for(mg_dtype dtype, int64_t elements) {
    return mg_ceil_div(elements * mg_dtype_size(dtype), 64) * 16;
}

/* ---- rows.c ---- */

typedef struct {
    int32_t expert, first, count;
} row_range;

/* Experts' loads differ. If the short tasks come last, the threads finish together. */
void sort_longest_first(row_range *ranges, int64_t count);
/* Copies `cols` columns of the tokens' rows of a matrix whose rows are `stride` apart. Returns `to`. */
void *gather_tokens(mg_dtype dtype, void *to, const void *from, int64_t stride, const int32_t *tokens, int64_t rows,
                    int64_t cols);

/* ---- epilogue.c ---- */

/* Applies the epilogue to `count` rows. The product is in `hidden` in the forward pass, and in c in the backward. */
void grouped_epilogue(const mg_grouped_gemm_args *a, int64_t first, int64_t count, float *buffer);
MG_INLINE int64_t epilogue_floats(const mg_grouped_gemm_args *a) { return floats_for(MG_F32, 3 * a->n); }
