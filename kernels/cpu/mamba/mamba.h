/* The CPU's Mamba kernels. */
#pragma once
#include "kernels/cpu/cpu.h"
#include "kernels/mamba.h"

int cpu_conv_forward(const mg_conv_args *a);
int cpu_conv_backward(const mg_conv_args *a);
int cpu_conv_update(const mg_conv_args *a);
int cpu_scan_forward(const mg_scan_args *a);
int cpu_scan_backward(const mg_scan_args *a);
int cpu_scan_step(const mg_scan_args *a);
int cpu_gated_norm_forward(const mg_gated_norm_args *a);
int cpu_gated_norm_backward(const mg_gated_norm_args *a);
