/* A device is a backend's kernel table and an allocator. A process has the CPU and at most one GPU. */
#pragma once
#include "allocator.h"

typedef struct {
    mg_core_api core; /* first, so that a backend's pointer to it is a pointer to the device */
    const char *name;
    const mg_kernels *kernels; /* NULL until opened */
    mg_allocator allocator;
    uint64_t graph_generation; /* counts the times that memory which a CUDA graph uses was freed, or a tensor left it */
} mg_device;

extern mg_device mg_cpu, mg_cuda;
/* The device of new floating-point tensors. */
extern mg_device *mg_default_device;

/* Loads the backend in `library`, unless the device is open already. */
int mg_open_device(mg_device *device, const char *library, int index);
/* The widest SIMD instruction set that this processor has and a CPU backend is built for. */
const char *mg_vector_level(void);
