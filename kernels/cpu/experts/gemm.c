/* The grouped GEMM. A task takes some rows of one expert: it gathers them, runs the tiled GEMM on its own thread, and
 * applies the epilogue while the result is still in the cache. FP8 operands are first decoded to bf16, exactly. */
#include "experts.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/gemm/gemm.h"

enum { MAX_TASK_ROWS = 576, GATHERED_ELEMENTS = 1 << 18 };

/* The GEMM of a range of rows. `gathered` has room for them. */
static mg_gemm_args prepare_gemm(const mg_grouped_gemm_args *a, row_range range, void *gathered) {
    const int64_t expert = range.expert, first = range.first, count = range.count, n = mg_product_cols(a), k = a->k;
    const bool is_transposed_stack = a->fp8_b.data && !a->trans_b;
    return (mg_gemm_args){.dtype = a->dtype,
                          .out_dtype = a->dtype,
                          .m = count,
                          .n = n,
                          .k = k,
                          .batch = 1,
                          .a = a->gathers ? gather_tokens(a->dtype, gathered, a->a, k, a->rows.token + first, count, k)
                                          : at(a->dtype, a->a, first * k),
                          .b = at(a->dtype, a->b, expert * (is_transposed_stack ? k : n * k)),
                          .bias = at(a->dtype, a->bias, expert * n),
                          .c = at(a->dtype, a->epilogue == MG_ACTIVATE ? a->hidden : a->c, first * n),
                          .lda = k,
                          .ldb = is_transposed_stack ? a->rows.experts * k
                                 : a->trans_b        ? k
                                                     : n,
                          .ldc = n,
                          .trans_b = a->trans_b || is_transposed_stack,
                          .alpha = decoded_alpha(&a->fp8_a, &a->fp8_b)};
}

typedef struct {
    const mg_grouped_gemm_args *args;
    const row_range *ranges;
    int64_t count;
} grouped_job;

/* Cuts each expert's rows into nearly equal ranges of at most `limit`, and returns their number. */
static int64_t cut_rows(const mg_expert_rows *rows, int64_t limit, row_range *ranges) {
    int64_t count = 0;
    for (int expert = 0; expert < rows->experts; expert++) {
        for (int64_t first = rows->offsets[expert], left; (left = rows->offsets[expert + 1] - first) > 0; count++) {
            const int64_t size = mg_round_up(mg_ceil_div(left, mg_ceil_div(left, limit)), STRIP);
            ranges[count] = (row_range){expert, (int32_t)first, (int32_t)mg_min(size, mg_min(left, limit))};
            first += ranges[count].count;
        }
    }
    sort_longest_first(ranges, count);
    return count;
}

static void rows_task(const void *context, int64_t task, float *workspace) {
    const grouped_job *job = context;
    const mg_grouped_gemm_args *a = job->args;
    if (task >= job->count)
        return;
    const row_range range = job->ranges[task];
    float *buffer = workspace + thread_gemm_floats(a->dtype);
    const mg_gemm_args gemm = prepare_gemm(a, range, buffer + epilogue_floats(a));
    thread_gemm(&gemm, workspace);
    grouped_epilogue(a, range.first, range.count, buffer);
}

/* Decoding: one skinny GEMM after another, each on all the threads. */
static int run_skinny(const grouped_job *job, int64_t floats) {
    const mg_grouped_gemm_args *a = job->args;
    float *buffer = core->workspace(core, (size_t)floats * sizeof(float));
    for (const row_range *range = job->ranges; buffer && range < job->ranges + job->count; range++) {
        const mg_gemm_args gemm = prepare_gemm(a, *range, buffer + epilogue_floats(a));
        if (cpu_gemm(&gemm) < 0)
            return -1;
        grouped_epilogue(a, range->first, range->count, buffer);
    }
    return buffer ? 0 : -1;
}

static int run_grouped_gemm(const mg_grouped_gemm_args *a) {
    const bool is_skinny = a->trans_b && a->rows.tokens <= MG_SKINNY_GEMM_ROWS;
    const int64_t capacity = a->rows.capacity;
    const int64_t wanted = mg_min(GATHERED_ELEMENTS / a->k, capacity / thread_count() / 4);
    const int64_t limit = is_skinny ? MG_SKINNY_GEMM_ROWS : mg_max(MIN_TASK_ROWS, mg_min(wanted, MAX_TASK_ROWS));
    const int64_t most = capacity / limit + a->rows.experts; /* tasks for any routing, so that memory is the same */
    row_range *ranges = core->workspace(core, (size_t)most * sizeof *ranges);
    if (!ranges)
        return -1;
    const grouped_job job = {a, ranges, cut_rows(&a->rows, limit, ranges)};
    const int64_t floats = epilogue_floats(a) + (a->gathers ? floats_for(a->dtype, limit * a->k) : 0);
    return is_skinny ? run_skinny(&job, floats)
                     : parallel_for(most, thread_gemm_floats(a->dtype) + floats, rows_task, &job);
}

int cpu_grouped_gemm(const mg_grouped_gemm_args *a) {
    if (!a->fp8_a.data)
        return run_grouped_gemm(a);
    const int64_t stacked = a->rows.experts * (a->trans_b ? mg_product_cols(a) : a->k);
    mg_grouped_gemm_args decoded = *a;
    decoded.a = decode_fp8(a->fp8_a, a->gathers ? a->rows.tokens : a->rows.capacity, a->k);
    decoded.b = a->trans_b ? decode_fp8(a->fp8_b, stacked, a->k) : decode_fp8(a->fp8_b, a->n, stacked);
    return decoded.a && decoded.b ? run_grouped_gemm(&decoded) : -1;
}
