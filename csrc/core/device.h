/* A device is a back end's table of kernels and an allocator. A process has the CPU and at most one GPU. */
#pragma once
#include "allocator.h"

typedef struct {
    mg_core_api core; /* first, so that a back end's pointer to it finds the device */
    const char *name;
    const mg_kernels *kernels; /* NULL until opened */
    mg_allocator allocator;
} mg_device;

extern mg_device mg_cpu, mg_cuda;
/* Where new floating-point tensors go. */
extern mg_device *mg_default_device;

/* Loads the back end in `library`, unless the device is open already. */
int mg_open_device(mg_device *device, const char *library, int index);
/* The widest vector instructions of this processor that a CPU back end is built for. */
const char *mg_vector_level(void);
