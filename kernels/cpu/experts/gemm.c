/* The grouped GEMMs. A task takes some rows of one expert: it gathers them, runs the tiled GEMM on its own thread, and
 * applies the epilogue while the result is still in the cache. FP8 operands are first decoded to bf16, exactly. */
#include "experts.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/gemm/gemm.h"

enum { MAX_TASK_ROWS = 576, MIN_TASK_ROWS = 96, GATHERED_ELEMENTS = 1 << 18 };

static int64_t floats_for(mg_dtype dtype, int64_t elements) {
    return mg_round_up(mg_ceil_div(elements * mg_dtype_size(dtype), sizeof(float)), LINE_FLOATS);
}

/* Copies `cols` columns of the tokens' rows of a matrix whose rows are `stride` apart. */
static void *gather(mg_dtype dtype, void *to, const void *from, int64_t stride, const int32_t *tokens, int64_t rows,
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

/* The GEMM of `count` rows of one expert. `gathered` has room for them. */
static mg_gemm_args prepare_gemm(const mg_grouped_gemm_args *a, int64_t first, int64_t count, void *gathered) {
    const int64_t expert = a->rows.expert[first], n = mg_product_cols(a), k = a->k;
    const bool is_transposed_stack = a->fp8_b.data && !a->trans_b;
    return (mg_gemm_args){.dtype = a->dtype,
                          .out_dtype = a->dtype,
                          .m = count,
                          .n = n,
                          .k = k,
                          .batch = 1,
                          .a = a->gathers ? gather(a->dtype, gathered, a->a, k, a->rows.token + first, count, k)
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
    int32_t first, count;
} row_range;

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
            ranges[count] = (row_range){(int32_t)first, (int32_t)mg_min(size, mg_min(left, limit))};
            first += ranges[count].count;
        }
    }
    return count;
}

static void rows_task(const void *context, int64_t task, float *workspace) {
    const grouped_job *job = context;
    const mg_grouped_gemm_args *a = job->args;
    if (task >= job->count)
        return;
    const row_range range = job->ranges[task];
    float *buffer = workspace + thread_gemm_floats(a->dtype);
    const mg_gemm_args gemm = prepare_gemm(a, range.first, range.count, buffer + epilogue_floats(a));
    thread_gemm(&gemm, workspace);
    grouped_epilogue(a, range.first, range.count, buffer);
}

/* Decoding: one skinny GEMM after another, each on all the threads. */
static int run_skinny(const grouped_job *job, int64_t floats) {
    const mg_grouped_gemm_args *a = job->args;
    float *buffer = core->workspace(core, (size_t)floats * sizeof(float));
    for (const row_range *range = job->ranges; buffer && range < job->ranges + job->count; range++) {
        const mg_gemm_args gemm = prepare_gemm(a, range->first, range->count, buffer + epilogue_floats(a));
        if (cpu_gemm(&gemm) < 0)
            return -1;
        grouped_epilogue(a, range->first, range->count, buffer);
    }
    return buffer ? 0 : -1;
}

static int run_grouped_gemm(const mg_grouped_gemm_args *a) {
    const bool is_skinny = a->trans_b && a->rows.tokens <= MG_SKINNY_GEMM_ROWS;
    const int64_t slots = mg_slots(&a->rows);
    const int64_t wanted = mg_min(GATHERED_ELEMENTS / a->k, slots / thread_count() / 4);
    const int64_t limit = is_skinny ? MG_SKINNY_GEMM_ROWS : mg_max(MIN_TASK_ROWS, mg_min(wanted, MAX_TASK_ROWS));
    const int64_t most = slots / limit + a->rows.experts; /* tasks for any routing, so that memory is the same */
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
    decoded.a = decode_fp8(a->fp8_a, a->gathers ? a->rows.tokens : mg_slots(&a->rows), a->k);
    decoded.b = a->trans_b ? decode_fp8(a->fp8_b, stacked, a->k) : decode_fp8(a->fp8_b, a->n, stacked);
    return decoded.a && decoded.b ? run_grouped_gemm(&decoded) : -1;
}

/* A wgrad task computes one tile of one expert's gradient, and sums its rows WGRAD_DEPTH at a time. */
enum { WGRAD_ROWS = 768, WGRAD_COLS = 256, WGRAD_DEPTH = 256 };

/* These two give the GEMM of the tile at (top, left) its operands, from `row` on. */
static void read_rows(mg_gemm_args *gemm, const mg_grouped_wgrad_args *a, int64_t top, int64_t left, int64_t row,
                      void *gathered) {
    const int32_t *tokens = a->rows.token + row;
    gemm->trans_a = true;
    gemm->lda = a->gathers_a ? gemm->m : a->m;
    gemm->ldb = a->gathers_a ? a->n : gemm->n;
    gemm->a = a->gathers_a ? gather(a->dtype, gathered, at(a->dtype, a->a, top), a->m, tokens, gemm->k, gemm->m)
                           : at(a->dtype, a->a, row * a->m + top);
    gemm->b = a->gathers_a ? at(a->dtype, a->b, row * a->n + left)
                           : gather(a->dtype, gathered, at(a->dtype, a->b, left), a->n, tokens, gemm->k, gemm->n);
}

static void read_padded_rows(mg_gemm_args *gemm, const mg_grouped_wgrad_args *a, int64_t top, int64_t left,
                             int64_t row) {
    gemm->trans_b = true;
    gemm->lda = gemm->ldb = mg_padded_slots(&a->rows);
    gemm->a = at(a->dtype, a->a, top * gemm->lda + row);
    gemm->b = at(a->dtype, a->b, left * gemm->ldb + row);
}

static void wgrad_task(const void *context, int64_t task, float *workspace) {
    const mg_grouped_wgrad_args *a = context;
    const int64_t down = mg_ceil_div(a->m, WGRAD_ROWS), across = mg_ceil_div(a->n, WGRAD_COLS);
    const int64_t expert = task / (down * across), top = task / across % down * WGRAD_ROWS,
                  left = task % across * WGRAD_COLS;
    const int64_t begin = a->rows.offsets[expert], end = a->rows.offsets[expert + 1];
    float *gathered = workspace + thread_gemm_floats(MG_F32), *c = a->c + (expert * a->m + top) * a->n + left;
    mg_gemm_args gemm = {a->dtype, MG_F32, mg_min(WGRAD_ROWS, a->m - top), mg_min(WGRAD_COLS, a->n - left)};
    for (int64_t i = 0; begin == end && !a->accumulate && i < gemm.m; i++)
        memset(c + i * a->n, 0, (size_t)gemm.n * sizeof(float));
    gemm.batch = 1;
    gemm.c = c;
    gemm.ldc = a->n;
    gemm.alpha = decoded_alpha(&a->fp8_a, &a->fp8_b);
    for (int64_t row = begin; row < end; row += WGRAD_DEPTH) {
        gemm.k = mg_min(WGRAD_DEPTH, end - row);
        gemm.accumulate = a->accumulate || row > begin;
        if (a->fp8_a.data)
            read_padded_rows(&gemm, a, top, left, mg_padded_row(expert, begin) + row - begin);
        else
            read_rows(&gemm, a, top, left, row, gathered);
        thread_gemm(&gemm, workspace);
    }
}

int cpu_grouped_wgrad(const mg_grouped_wgrad_args *a) {
    mg_grouped_wgrad_args decoded = *a;
    if (a->fp8_a.data && (!(decoded.a = decode_fp8(a->fp8_a, a->m, mg_padded_slots(&a->rows))) ||
                          !(decoded.b = decode_fp8(a->fp8_b, a->n, mg_padded_slots(&a->rows)))))
        return -1;
    const int64_t tiles = mg_ceil_div(a->m, WGRAD_ROWS) * mg_ceil_div(a->n, WGRAD_COLS);
    const int64_t gathered = WGRAD_DEPTH * (a->gathers_a ? mg_min(a->m, WGRAD_ROWS) : mg_min(a->n, WGRAD_COLS));
    return parallel_for(a->rows.experts * tiles, thread_gemm_floats(MG_F32) + floats_for(a->dtype, gathered),
                        wgrad_task, &decoded);
}
