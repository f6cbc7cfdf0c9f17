// The CUDA backend's table.
#include <stdlib.h>

#include "backend.cuh"

const mg_core_api *core;

#define SET_ENTRY(name, args) table.name = cuda_##name;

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
    table.synchronize_all = cuda_synchronize_all;
    table.begin_capture = cuda_begin_capture;
    table.end_capture = cuda_end_capture;
    table.launch_graph = cuda_launch_graph;
    table.destroy_graph = cuda_destroy_graph;
    size_t free_bytes;
    if (check(cudaGetDevice(&table.ordinal), "opening the GPU") < 0 ||
        check(cudaMemGetInfo(&free_bytes, &table.memory_bytes), "opening the GPU") < 0)
        return nullptr;

    MG_KERNELS(SET_ENTRY)
    table.why_slow_attention = cuda_why_slow_attention;
    table.why_slow_scan = mamba::why_slow_scan;
    table.why_no_fp8 = cuda_why_no_fp8;
    table.comm_backend = &nccl_backend;
    return &table;
}
