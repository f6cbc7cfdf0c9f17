/* Sorts each row on one thread. */
#include <stdlib.h>

#include "cpu.h"
#include "kernels/scalar.h"

typedef struct {
    int64_t key, column;
} entry;
enum { ENTRY_FLOATS = sizeof(entry) / sizeof(float) };

static int compare_entries(const void *left, const void *right) {
    const entry *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : (a->column > b->column) - (a->column < b->column);
}

static void argsort_task(const void *context, int64_t task, float *workspace) {
    const mg_argsort_args *a = context;
    const int64_t rows = rows_per_task(a->cols), cols = a->cols;
    entry *entries = (entry *)workspace;
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        const void *in = at(a->dtype, a->in, row * cols);
        const float *floats =
            mg_is_float(a->dtype) ? to_fp32(a->dtype, in, cols, workspace + ENTRY_FLOATS * cols) : NULL;
        for (int64_t i = 0; i < cols; i++) {
            const int64_t key = floats ? mg_argsort_key(floats[i]) : mg_load_integer(a->dtype, in, i);
            entries[i] = (entry){a->descending ? ~key : key, i};
        }
        qsort(entries, (size_t)cols, sizeof *entries, compare_entries);
        for (int64_t i = 0; i < cols; i++)
            a->order[row * cols + i] = entries[i].column;
    }
}

int cpu_argsort(const mg_argsort_args *a) {
    return parallel_for(mg_ceil_div(a->rows, rows_per_task(a->cols)), (ENTRY_FLOATS + 1) * a->cols, argsort_task, a);
}
