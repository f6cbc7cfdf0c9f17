#pragma once
#include "common.cuh"
#include "kernels/decoding.h"

// A product of which mg_is_skinny_gemm holds.
int multiply_few_rows(const mg_gemm_args &g);
