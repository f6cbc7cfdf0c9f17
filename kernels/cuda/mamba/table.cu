#include "mamba.cuh"

using namespace mamba;

extern const mg_mamba_kernels cuda_mamba = {conv_forward,  conv_backward, conv_update,        scan_forward,
                                            scan_backward, scan_step,     gated_norm_forward, gated_norm_backward};
