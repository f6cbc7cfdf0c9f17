// The entries of the Mamba table. kernels/mamba.h says what each computes, and docs/kernels.md how.
#pragma once
#include "kernels/cuda/elementwise.cuh"
#include "kernels/mamba.h"

namespace mamba {

int conv_forward(const mg_conv_args *a);
int conv_backward(const mg_conv_args *a);
int conv_update(const mg_conv_args *a);
const char *why_slow_scan(mg_dtype dtype, int head_size, int state_size);
int scan_forward(const mg_scan_args *a);
int scan_backward(const mg_scan_args *a);
int scan_step(const mg_scan_args *a);
int gated_norm_forward(const mg_gated_norm_args *a);
int gated_norm_backward(const mg_gated_norm_args *a);

} // namespace mamba
