/* The embedding lookup, which gathers rows, and its gradient, which adds rows back into a table. */
#include "cpu.h"

static void gather_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const mg_gather_args *a = context;
    const int64_t rows = 4 * rows_per_task(a->row_bytes);
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        char *out = (char *)a->out + row * a->row_bytes;
        if (a->index[row] < 0)
            memset(out, 0, (size_t)a->row_bytes);
        else
            memcpy(out, (const char *)a->table + a->index[row] * a->row_bytes, (size_t)a->row_bytes);
    }
}

int cpu_gather_rows(const mg_gather_args *a) {
    return parallel_for(mg_ceil_div(a->rows, 4 * rows_per_task(a->row_bytes)), 0, gather_task, a);
}

static void scatter_task(const void *context, int64_t task, float *workspace) {
    const mg_scatter_args *a = context;
    const int64_t segments = rows_per_task(a->cols), cols = a->cols;
    for (int64_t s = task * segments; s < mg_min((task + 1) * segments, a->segments); s++) {
        float *sum = memset(workspace, 0, (size_t)cols * sizeof(float)), *row = a->table + a->target[s] * cols;
        for (int32_t j = a->begin[s]; j < a->begin[s + 1]; j++)
            add_rows(sum, to_fp32(a->dtype, at(a->dtype, a->in, a->order[j] * cols), cols, workspace + cols), 1, 0,
                     cols);
#pragma omp simd
        for (int64_t i = 0; i < cols; i++)
            row[i] += a->scale * sum[i];
    }
}

int cpu_scatter_add_rows(const mg_scatter_args *a) {
    return parallel_for(mg_ceil_div(a->segments, rows_per_task(a->cols)), 2 * a->cols, scatter_task, a);
}
