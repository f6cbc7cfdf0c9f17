/* The skinny GEMM: a linear layer on a few rows, as in decoding. It is bound by reading the weights, so they are read
 * once and unpacked, into dot products. It is batch-invariant. */
#include "gemm.h"

enum { OUTPUTS = 4, ROWS = REGISTERS == 32 ? 4 : 3, MAX_COLS = 256, TASK_WORDS = 1 << 16 };

typedef struct {
    const mg_gemm_args *args;
    operand weights;
    words x;
    int64_t depth, cols; /* the words in a line, padded to full vectors; and the outputs in a task */
} rows_job;

/* sums[i * MAX_COLS + j] = x[i] . weights[j]. Meanwhile prefetches from `ahead` on. */
MG_INLINE void dot_tile(const rows_job *job, const word *x, const word *const weights[OUTPUTS], const char *ahead,
                        int64_t bytes_per_step, float *sums, bool paired, int rows) {
    vec sum[ROWS][OUTPUTS] = {0};
    const int64_t line = job->x.line;
    for (int64_t k = 0; k < job->depth; k += LANES, ahead += bytes_per_step) {
        for (int64_t byte = 0; byte < bytes_per_step; byte += 64)
            __builtin_prefetch(ahead + byte, 0, 2);
        UNROLLED for (int j = 0; j < OUTPUTS; j++) {
            const vec weight = load(weights[j] + k);
            UNROLLED for (int i = 0; i < rows; i++) sum[i][j] =
                multiply_add(paired, load(x + i * line + k), weight, sum[i][j]);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) sum_lanes(sum[i], sums + (int64_t)i * MAX_COLS);
}

MG_INLINE void dot_rows(const rows_job *job, const operand *part, words lines, float *sums, bool paired) {
    const word *weights[OUTPUTS];
    for (int j = 0; j < OUTPUTS; j++)
        weights[j] = lines.data + mg_min(j, part->lines - 1) * lines.line;
    const int64_t m = job->args->m, bytes = OUTPUTS * part->stride * mg_dtype_size(part->dtype);
    const int64_t bytes_per_tile = bytes / mg_ceil_div(m, ROWS),
                  bytes_per_step = mg_ceil_div(bytes_per_tile, job->depth / LANES);
    const char *ahead = (const char *)part->data + bytes;
    for (int64_t row = 0; row < m; row += ROWS, ahead += bytes_per_tile) {
        const word *x = job->x.data + row * job->x.line;
        UNROLLED for (int rows = 1; rows <= ROWS; rows++) {
            if (rows == mg_min(ROWS, m - row))
                dot_tile(job, x, weights, ahead, bytes_per_step, sums + row * MAX_COLS, paired, rows);
        }
    }
}

/* Takes the weights' rows in order, converting them if need be. */
static void dot_in_order(const rows_job *job, int64_t first, int64_t cols, float *sums, float *buffer) {
    for (int64_t col = 0; col < cols; col += OUTPUTS) {
        const operand part = part_of(&job->weights, first + col, OUTPUTS, 0, job->depth);
        const words lines = read_lines(&part, job->depth, buffer);
        if (LANES == 16 && part.paired)
            dot_rows(job, &part, lines, sums + col, true);
        else
            dot_rows(job, &part, lines, sums + col, false);
    }
}

/* The same sums for up to ROWS rows and fp32 weights. Each of the OUTPUTS reads its own quarter of the weights, in one
 * long stream that the hardware prefetches. That is 1.1 times as fast on Emerald Rapids, and 1.25 to 1.5 on Zen 3. */
static void dot_in_streams(const rows_job *job, int64_t first, int64_t cols, float *sums) {
    const int64_t m = job->args->m, quarter = mg_ceil_div(cols, OUTPUTS);
    float found[ROWS * MAX_COLS];
    for (int64_t col = 0; col < quarter; col++) {
        const word *weights[OUTPUTS];
        int64_t outputs[OUTPUTS];
        for (int j = 0; j < OUTPUTS; j++) {
            outputs[j] = mg_min(col + j * quarter, cols - 1);
            weights[j] = (const word *)job->weights.data + (first + outputs[j]) * job->weights.stride;
        }
        UNROLLED for (int rows = 1; rows <= ROWS; rows++) {
            if (rows != m)
                continue;
            dot_tile(job, job->x.data, weights, job->weights.data, 0, found, false, rows);
            for (int64_t i = 0; i < rows; i++)
                for (int j = 0; j < OUTPUTS; j++)
                    sums[i * MAX_COLS + outputs[j]] = found[i * MAX_COLS + j];
        }
    }
}

static void rows_task(const void *context, int64_t task, float *buffer) {
    const rows_job *job = context;
    const mg_gemm_args *a = job->args;
    const int64_t first = task * job->cols, cols = mg_min(job->cols, a->n - first);
    float sums[MG_SKINNY_GEMM_ROWS * MAX_COLS], bias_buffer[MAX_COLS];
    if (a->m <= ROWS && a->dtype == MG_F32 && a->k == job->depth)
        dot_in_streams(job, first, cols, sums);
    else
        dot_in_order(job, first, cols, sums, buffer);
    const float *bias = a->bias ? to_fp32(a->dtype, at(a->dtype, a->bias, first), cols, bias_buffer) : NULL;
    for (int64_t row = 0; row < a->m; row++) {
        for (int64_t col = 0; col < cols; col++) // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult)
            sums[row * MAX_COLS + col] = a->alpha * sums[row * MAX_COLS + col] + (bias ? bias[col] : 0);
        from_fp32(a->out_dtype, at(a->out_dtype, a->c, row * a->ldc + first), sums + row * MAX_COLS, cols);
    }
}

int skinny_gemm(const mg_gemm_args *a, const operand *left, const operand *right) {
    const int64_t depth = mg_round_up(word_count(left), LANES);
    float *buffer = core->workspace(core, (size_t)(a->m * depth) * sizeof(float));
    if (!buffer)
        return -1;
    const int64_t cols = mg_min(MAX_COLS, mg_round_up(mg_ceil_div(TASK_WORDS, depth), LINE_FLOATS));
    const rows_job job = {a, *right, read_lines(left, depth, buffer), depth, cols};
    return parallel_for(mg_ceil_div(a->n, cols), OUTPUTS * depth, rows_task, &job);
}
