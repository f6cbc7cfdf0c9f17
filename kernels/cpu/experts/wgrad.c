/* The gradient of the experts' matrices. A task computes one tile of one expert's, and sums its rows WGRAD_DEPTH at a
 * time. So an element's bits do not depend on the tiles, which are smaller if there are many threads. */
#include "experts.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/gemm/gemm.h"

enum { WGRAD_ROWS = 768, WGRAD_COLS = 256, WGRAD_DEPTH = 256 };

typedef struct {
    mg_grouped_wgrad_args args; /* in FP8, a and b are decoded */
    const row_range *experts;
    int64_t tile_rows, down, across;
} wgrad_job;

/* These two give the GEMM of the tile at (top, left) its operands, from `row` on. */
static void read_rows(mg_gemm_args *gemm, const mg_grouped_wgrad_args *a, int64_t top, int64_t left, int64_t row,
                      void *gathered) {
    const int32_t *tokens = a->rows.token + row;
    gemm->trans_a = true;
    gemm->lda = a->gathers_a ? gemm->m : a->m;
    gemm->ldb = a->gathers_a ? a->n : gemm->n;
    gemm->a = a->gathers_a ? gather_tokens(a->dtype, gathered, at(a->dtype, a->a, top), a->m, tokens, gemm->k, gemm->m)
                           : at(a->dtype, a->a, row * a->m + top);
    gemm->b = a->gathers_a
                  ? at(a->dtype, a->b, row * a->n + left)
                  : gather_tokens(a->dtype, gathered, at(a->dtype, a->b, left), a->n, tokens, gemm->k, gemm->n);
}

static void read_padded_rows(mg_gemm_args *gemm, const mg_grouped_wgrad_args *a, int64_t top, int64_t left,
                             int64_t row) {
    gemm->trans_b = true;
    gemm->lda = gemm->ldb = mg_padded_slots(&a->rows);
    gemm->a = at(a->dtype, a->a, top * gemm->lda + row);
    gemm->b = at(a->dtype, a->b, left * gemm->ldb + row);
}

static void wgrad_task(const void *context, int64_t task, float *workspace) {
    const wgrad_job *job = context;
    const mg_grouped_wgrad_args *a = &job->args;
    const row_range range = job->experts[task / (job->down * job->across)];
    const int64_t top = task / job->across % job->down * job->tile_rows, left = task % job->across * WGRAD_COLS;
    const int64_t expert = range.expert, begin = range.first, end = begin + range.count;
    float *gathered = workspace + thread_gemm_floats(MG_F32), *c = a->c + (expert * a->m + top) * a->n + left;
    mg_gemm_args gemm = {a->dtype, MG_F32, mg_min(job->tile_rows, a->m - top), mg_min(WGRAD_COLS, a->n - left)};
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
    const int32_t count = a->rows.experts, *offsets = a->rows.offsets;
    row_range *experts = core->workspace(core, (size_t)count * sizeof *experts);
    wgrad_job job = {*a, experts, .across = mg_ceil_div(a->n, WGRAD_COLS)};
    if (!experts || (a->fp8_a.data && (!(job.args.a = decode_fp8(a->fp8_a, a->m, mg_padded_slots(&a->rows))) ||
                                       !(job.args.b = decode_fp8(a->fp8_b, a->n, mg_padded_slots(&a->rows))))))
        return -1;
    for (int32_t e = 0; e < count; e++)
        experts[e] = (row_range){e, offsets[e], offsets[e + 1] - offsets[e]};
    sort_longest_first(experts, count);
    const int64_t wanted = mg_ceil_div(8 * (int64_t)thread_count(), count * job.across);
    const int64_t down = mg_max(mg_ceil_div(a->m, WGRAD_ROWS), mg_min(wanted, a->m / MIN_TASK_ROWS));
    job.tile_rows = mg_round_up(mg_ceil_div(a->m, down), STRIP);
    job.down = mg_ceil_div(a->m, job.tile_rows);
    const int64_t gathered = floats_for(a->dtype, WGRAD_DEPTH * (a->gathers_a ? job.tile_rows : WGRAD_COLS));
    return parallel_for(count * job.down * job.across, thread_gemm_floats(MG_F32) + gathered, wgrad_task, &job);
}
