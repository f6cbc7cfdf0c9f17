// The entries of the CUDA back end's table.
#pragma once
#include "common.cuh"

int open_runtime(int index, char *description, size_t size);
void *cuda_allocate(size_t bytes);
void cuda_release(void *data, size_t bytes);
int cuda_upload(void *to, const void *from, size_t bytes);
int cuda_download(void *to, const void *from, size_t bytes);
int cuda_synchronize();

int cuda_attention_forward(const mg_attention_args *a);
int cuda_attention_backward(const mg_attention_args *a);
