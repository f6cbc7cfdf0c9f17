/* What the CPU's other kernels use of FP8. */
#pragma once
#include "cpu.h"

/* *amax = max(*amax, the amax of n floats), unless `amax` is NULL. Tasks may call it at the same time. */
void record_amax(float *amax, mg_dtype dtype, const void *x, int64_t n);
