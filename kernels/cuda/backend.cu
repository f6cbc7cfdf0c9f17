// The CUDA back end's table.
#include <stdlib.h>

#include "backend.cuh"
#include "kernels/cuda/mamba/mamba.cuh"
#include "kernels/decoding.h"
#include "kernels/mamba.h"

const mg_core_api *core;
extern const mg_decoding_kernels cuda_decoding;
extern const mg_mamba_kernels cuda_mamba;

const mg_kernels *mg_open_backend(const mg_core_api *api, int index) {
    static char description[512];
    static mg_kernels table;
    core = api;
    if (init_runtime(index, description, sizeof description) < 0 || init_cublas() < 0)
        return nullptr;
    const char *uncached = getenv("MEGAC_CUDA_UNCACHED");
    table.description = description;
    table.uncached = uncached && !strcmp(uncached, "1");
    table.has_fusions = true;
    table.allocate = cuda_allocate;
    table.release = cuda_release;
    table.upload = cuda_upload;
    table.download = cuda_download;
    table.synchronize = cuda_synchronize;
    table.record_event = cuda_record_event;
    table.event_time = cuda_event_time;
    table.synchronize_all = [] { return check(cudaDeviceSynchronize(), "a kernel"); };
    size_t free_bytes;
    if (check(cudaGetDevice(&table.ordinal), "opening the GPU") < 0 ||
        check(cudaMemGetInfo(&free_bytes, &table.memory_bytes), "opening the GPU") < 0)
        return nullptr;

    table.map = cuda_map;
    table.reduce = cuda_reduce;
    table.gather_rows = cuda_gather_rows;
    table.scatter_add_rows = cuda_scatter_add_rows;
    table.random_fill = cuda_random_fill;
    table.gemm = cuda_gemm;
    table.add_norm_forward = cuda_add_norm_forward;
    table.add_norm_backward = cuda_add_norm_backward;
    table.head_norm_forward = cuda_head_norm_forward;
    table.head_norm_backward = cuda_head_norm_backward;
    table.rotary = cuda_rotary;
    table.activation_forward = cuda_activation_forward;
    table.activation_backward = cuda_activation_backward;
    table.loss_forward = cuda_loss_forward;
    table.loss_backward = cuda_loss_backward;
    table.scale_rows = cuda_scale_rows;
    table.sum_squares = cuda_sum_squares;
    table.optimizer_step = cuda_optimizer_step;
    table.decoding = &cuda_decoding;
    table.attention_forward = cuda_attention_forward;
    table.attention_backward = cuda_attention_backward;
    table.why_slow_attention = cuda_why_slow_attention;
    table.why_slow_scan = mamba::why_slow_scan;
    table.comm_backend = &nccl_backend;
    table.mamba = &cuda_mamba;
    return &table;
}
