/* The kernel behind `sort`, `argsort` and `topk`. */
#pragma once
#include <string.h>

#include "common.h"

/* order[row] = the columns of in[row], by rising or falling value. The sort is stable, and NaN is the largest value. */
typedef struct {
    mg_dtype dtype;
    int64_t rows, cols;
    bool descending;
    const void *in;
    int64_t *order;
} mg_argsort_args;

MG_COST mg_argsort_cost(const mg_argsort_args *a) {
    mg_kernel_cost cost = mg_memory_bound("argsort", 1, a->dtype, a->rows, a->cols);
    cost.bytes += mg_bytes_of(MG_I64, a->rows * a->cols);
    return cost;
}

/* An integer that orders as x does. Both zeros get one key, and so do all NaNs. */
MG_INLINE int64_t mg_argsort_key(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? INT32_MAX : bits < 0 ? -(int64_t)(bits & INT32_MAX) : bits;
}
