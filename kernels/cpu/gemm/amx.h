/* The bf16 GEMM on Intel's AMX. Only the AVX-512 build has these functions. */
#pragma once
#include "gemm.h"

/* The most workspace that a thread needs: for the packed operands, and for the sums of a bf16 result. */
enum { AMX_PACKED_B = 1 << 17, AMX_PACKED_A = 1 << 14, AMX_SUMS = 1 << 18 };
MG_INLINE int64_t amx_workspace_floats(mg_dtype out_dtype) {
    return AMX_PACKED_B + AMX_PACKED_A + (out_dtype == MG_F32 ? 0 : AMX_SUMS);
}

int amx_gemm(const mg_gemm_args *a, const operand *left, const operand *right);
void amx_thread_gemm(const mg_gemm_args *a, const operand *left, const operand *right, float *workspace);
