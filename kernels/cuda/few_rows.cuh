#pragma once
#include "common.cuh"

// A product of which mg_is_skinny_gemm holds.
int multiply_few_rows(const mg_gemm_args &g);
