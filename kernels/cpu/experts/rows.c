/* Sorting the slots by expert, gathering their rows, and summing each token's rows. */
#include <stdlib.h>

#include "experts.h"

static int64_t local_expert(const mg_expert_sort_args *a, int64_t slot) {
    const int64_t expert = (int64_t)a->ids[slot] - a->first_expert;
    return expert >= 0 && expert < a->rows.experts ? expert : -1;
}

/* A counting sort. offsets[e + 1] is first expert e's count, then its next free row, and so finally its end. */
int cpu_sort_by_expert(const mg_expert_sort_args *a) {
    const mg_expert_rows *rows = &a->rows;
    int32_t *next = rows->offsets + 1;
    memset(rows->offsets, 0, ((size_t)rows->experts + 1) * sizeof(int32_t));
    for (int64_t slot = 0; slot < mg_slots(rows); slot++)
        next[local_expert(a, slot)]++;
    const int64_t needed = mg_slots(rows) - rows->offsets[0]; /* that has counted the slots without a row */
    if (needed > rows->capacity)
        return core->fail(MG_EVALUE, "experts: %lld ids name these experts, more than max_rows", (long long)needed);
    rows->offsets[0] = 0;
    for (int32_t expert = 0, first = 0; expert < rows->experts; expert++) {
        const int32_t count = next[expert];
        next[expert] = first;
        first += count;
    }
    for (int64_t slot = 0; slot < mg_slots(rows); slot++) {
        const int64_t expert = local_expert(a, slot), row = rows->row[slot] = expert < 0 ? -1 : next[expert]++;
        if (row < 0)
            continue;
        rows->token[row] = (int32_t)(slot / rows->top_k);
        rows->expert[row] = (int32_t)expert;
        rows->weight[row] = a->weights[slot];
    }
    return 0;
}

static int compare_lengths(const void *a, const void *b) {
    return ((const row_range *)b)->count - ((const row_range *)a)->count;
}

void sort_longest_first(row_range *ranges, int64_t count) {
    qsort(ranges, (size_t)count, sizeof *ranges, compare_lengths);
}

void *gather_tokens(mg_dtype dtype, void *to, const void *from, int64_t stride, const int32_t *tokens, int64_t rows,
                    int64_t cols) {
    enum { AHEAD = 2 };
    const int64_t bytes = cols * mg_dtype_size(dtype);
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t byte = 0; i + AHEAD < rows && byte < bytes; byte += 64)
            __builtin_prefetch((char *)at(dtype, from, tokens[i + AHEAD] * stride) + byte);
        memcpy(at(dtype, to, i * cols), at(dtype, from, tokens[i] * stride), (size_t)bytes);
    }
    return to;
}

static const float *row_of(mg_dtype dtype, const void *matrix, int64_t row, int64_t cols, float *buffer) {
    return to_fp32(dtype, at(dtype, matrix, row * cols), cols, buffer);
}

static void add_scaled(float *total, float factor, const float *x, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        total[i] += factor * x[i];
}

static int64_t tokens_per_task(const mg_combine_args *a) { return rows_per_task(a->rows.top_k * a->cols); }

static void combine_task(const void *context, int64_t task, float *buffer) {
    const mg_combine_args *a = context;
    const int64_t cols = a->cols, tokens = tokens_per_task(a);
    for (int64_t token = task * tokens; token < mg_min((task + 1) * tokens, a->rows.tokens); token++) {
        void *y = at(a->dtype, a->y, token * cols);
        float *sum = memset(staging(a->dtype, y, buffer + cols), 0, (size_t)cols * sizeof(float));
        for (int j = 0; j < a->rows.top_k; j++) {
            const int64_t row = a->rows.row[token * a->rows.top_k + j];
            if (row >= 0)
                add_scaled(sum, 1, row_of(a->dtype, a->in, row, cols, buffer), cols);
            if (row >= 0 && a->bias)
                add_scaled(sum, a->rows.weight[row], row_of(a->dtype, a->bias, a->rows.expert[row], cols, buffer),
                           cols);
        }
        from_fp32(a->dtype, y, sum, cols);
    }
}

int cpu_combine_forward(const mg_combine_args *a) {
    return parallel_for(mg_ceil_div(a->rows.tokens, tokens_per_task(a)), 2 * a->cols, combine_task, a);
}

static void weights_gradient_task(const void *context, int64_t task, float *buffer) {
    const mg_combine_args *a = context;
    const int64_t cols = a->cols, slots = rows_per_task(cols);
    for (int64_t slot = task * slots; slot < mg_min((task + 1) * slots, mg_slots(&a->rows)); slot++) {
        const int64_t row = a->rows.row[slot];
        float sum = 0;
        for (int64_t part = 0; row >= 0 && part < a->dots_per_row; part++)
            sum += a->dots[row * a->dots_per_row + part];
        if (row >= 0 && a->bias) {
            const float *dy = row_of(a->dtype, a->dy, slot / a->rows.top_k, cols, buffer);
            const float *bias = row_of(a->dtype, a->bias, a->rows.expert[row], cols, buffer + cols);
#pragma omp simd reduction(+ : sum)
            for (int64_t i = 0; i < cols; i++)
                sum += dy[i] * bias[i];
        }
        a->d_weights[slot] = sum;
    }
}

int cpu_combine_backward(const mg_combine_args *a) {
    return parallel_for(mg_ceil_div(mg_slots(&a->rows), rows_per_task(a->cols)), 2 * a->cols, weights_gradient_task, a);
}

static void bias_gradient_task(const void *context, int64_t expert, float *buffer) {
    const mg_grouped_wgrad_args *a = context;
    float *sum = memset(buffer + a->m, 0, (size_t)a->m * sizeof(float));
    for (int64_t row = a->rows.offsets[expert]; row < a->rows.offsets[expert + 1]; row++)
        add_scaled(sum, a->gathers_a ? a->rows.weight[row] : 1,
                   row_of(a->dtype, a->a, a->gathers_a ? a->rows.token[row] : row, a->m, buffer), a->m);
    add_scaled(a->c + expert * a->m, 1, sum, a->m);
}

int cpu_expert_bias_gradient(const mg_grouped_wgrad_args *a) {
    return parallel_for(a->rows.experts, 2 * a->m, bias_gradient_task, a);
}

int cpu_clear_spare_rows(const mg_spare_rows_args *a) {
    const int64_t used = a->rows.offsets[a->rows.experts];
    memset((char *)a->x + used * a->row_bytes, 0, (size_t)((a->rows.capacity - used) * a->row_bytes));
    return 0;
}

int cpu_pad_expert_rows(const mg_pad_rows_args *a) {
    for (int64_t padded = 0; padded < mg_padded_slots(&a->rows); padded++)
        mg_locate_padded_row(a, padded);
    return 0;
}
