// The entries of the CUDA back end's table, and what one of its files offers to the others.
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
int cuda_record_event(int64_t number);
int cuda_event_time(int64_t number, double *seconds);

int cuda_map(const mg_map_args *a);
int cuda_reduce(const mg_reduce_args *a);
int cuda_gather_rows(const mg_gather_args *a);
int cuda_scatter_add_rows(const mg_scatter_args *a);
int cuda_random_fill(const mg_random_args *a);
int cuda_gemm(const mg_gemm_args *a);
int cuda_add_norm_forward(const mg_add_norm_args *a);
int cuda_add_norm_backward(const mg_add_norm_args *a);
int cuda_head_norm_forward(const mg_head_norm_args *a);
int cuda_head_norm_backward(const mg_head_norm_args *a);
int cuda_rotary(const mg_rotary_args *a);
int cuda_activation_forward(const mg_activation_args *a);
int cuda_activation_backward(const mg_activation_args *a);
int cuda_loss_forward(const mg_loss_args *a);
int cuda_loss_backward(const mg_loss_args *a);
int cuda_scale_rows(const mg_scale_rows_args *a);
int cuda_sum_squares(const float *x, int64_t n, float *total);
int cuda_optimizer_step(const mg_optimizer_args *a);
int cuda_attention_forward(const mg_attention_args *a);
int cuda_attention_backward(const mg_attention_args *a);
const char *cuda_why_slow_attention(mg_dtype dtype, int head_size);
