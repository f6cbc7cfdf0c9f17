// A GEMM as cuBLASLt gets it.
#pragma once
#include "backend.cuh"

// With FP8 operands `dtype` is a's format, and the bias is bf16.
struct CublasGemm : mg_gemm_args {
    mg_dtype b_dtype = dtype;
    const float *scale_inv[2] = {}; // of a and b
    mg_fp8_scaling scaling[2] = {};
    bool fast_accumulation = false;
};

int cublas_gemm(const CublasGemm &g);
