/* The microkernel for Intel's AMX. Its registers hold 16 x 16 words, so strips have 16 rows, and both operands are
 * zero-padded to a multiple of 16 words along k. Only the AVX-512 build has these functions. */
#pragma once
#include "gemm.h"

enum { AMX_ROWS = 16 };

/* pack_panels with that padding. */
void amx_pack_panels(const operand *x, float *to);
/* Returns a full strip with that padding, contiguous along k: in place if possible, else in `buffer`. */
words amx_read_strip(const operand *x, float *buffer);
/* strip_gemm for operands from those two. */
void amx_strip_gemm(const strip_gemm_args *p);
