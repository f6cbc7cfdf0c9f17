// The functions in the CUDA backend's table, and those that its files share.
#pragma once
#include "common.cuh"
#include "kernels/collectives.h"

// The partial sums that a kernel's blocks left, values [outer, parts, lists, cols], and for each list where its
// total [outer, cols] goes (NULL: nowhere). reduce_partials joins the parts in a fixed order.
struct Partials {
    const float *values;
    int parts, lists;
    int64_t cols;
    void *totals[4];
    int64_t outer = 1;
    mg_dtype dtype = MG_F32;
    int accumulated_lists = 4; // the totals of the later lists are overwritten
};
int reduce_partials(const Partials &partials);

int init_runtime(int index, char *description, size_t size);
int init_cublas();
extern const mg_comm_backend nccl_backend;
void *cuda_allocate(size_t bytes);
void cuda_release(void *data, size_t bytes);
int cuda_upload(void *to, const void *from, size_t bytes);
int cuda_download(void *to, const void *from, size_t bytes);
int cuda_synchronize();
int cuda_synchronize_all();
int cuda_begin_capture();
int cuda_end_capture(void **graph);
int cuda_launch_graph(void *graph);
void cuda_destroy_graph(void *graph);
int cuda_record_event(int64_t number);
int cuda_event_time(int64_t number, double *seconds);

const char *cuda_why_slow_attention(mg_dtype dtype, int qk_size, int v_size);
const char *cuda_why_no_fp8(mg_fp8_scaling scaling);
namespace mamba {
const char *why_slow_scan(mg_dtype dtype, int head_size, int state_size);
}

// The kernels have C linkage, so a file may define one inside its namespace by repeating extern "C".
#define DECLARE_CUDA_KERNEL(name, args) MG_DECLARE_KERNEL(cuda_##name, args)
MG_KERNELS(DECLARE_CUDA_KERNEL)
