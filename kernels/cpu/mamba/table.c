#include "mamba.h"

const mg_mamba_kernels cpu_mamba = {
    .conv_forward = cpu_conv_forward,
    .conv_backward = cpu_conv_backward,
    .conv_update = cpu_conv_update,
    .scan_forward = cpu_scan_forward,
    .scan_backward = cpu_scan_backward,
    .scan_step = cpu_scan_step,
    .gated_norm_forward = cpu_gated_norm_forward,
    .gated_norm_backward = cpu_gated_norm_backward,
};
