/* A task is a tile of queries of one head. Tiles are counted from the start of each sequence, so that its result does
 * not depend on the rest of the batch, and no key outside its runs is read. */
#include "attention.h"

enum { QUERIES = 264 };

typedef struct {
    const mg_attention_args *args;
    const int32_t *bounds;
    int64_t tiles;
} forward_job;

static void attend_strip(const mg_attention_args *a, const block *keys, const block *values, const uint32_t *columns,
                         int head, int64_t query, int64_t rows, const float *q, softmax *softmaxes, float *out) {
    _Alignas(64) float scores[STRIP * SCORE_STEP], factors[KEYS];
    const span all = span_of(keys, a->ranges.lo + query, a->ranges.hi + query, rows), wide = padded(all);
    if (all.lo == all.hi)
        return;
    find_scores(keys, all, q, rows, a->scale, scores);
    for (int64_t i = 0; i < rows; i++) {
        float *row = scores + i * SCORE_STEP;
        const span seen = span_of(keys, a->ranges.lo + query + i, a->ranges.hi + query + i, 1);
        fill(row, wide.lo, seen.lo, -INFINITY);
        fill(row, seen.hi, wide.hi, -INFINITY);
        take_scores(softmaxes + i, row + wide.lo, wide.hi - wide.lo, out + i * a->head_size, a->head_size);
        if (a->dropout.threshold) {
            draw_factors(a, columns, seen, query + i, head, factors);
            multiply_rows(row, factors, seen);
        }
    }
    mix(values, all, (words){scores, SCORE_STEP, 1}, rows, 1, out);
}

static void attend_tile(const mg_attention_args *a, int head, int64_t query, int64_t rows, float *scratch) {
    const int64_t d = a->head_size, end = a->ranges.hi[query + rows - 1];
    float *panels = scratch + block_floats(KEYS, d), *q = panels + block_floats(KEYS, d), *out = q + rows * d;
    softmax softmaxes[QUERIES];
    uint32_t columns[KEYS];
    for (int64_t i = 0; i < rows; i++)
        softmaxes[i] = EMPTY_SOFTMAX;
    load_head(a, q, a->q, query, head, rows);
    fill(out, 0, rows * d, 0);
    for (int64_t first = a->ranges.lo[query]; first < end; first += KEYS) {
        const int64_t count = mg_min(KEYS, end - first);
        const block keys = pack_for_scores(a, a->k, leader(a, head), first, count, scratch);
        const block values = pack_for_mixing(a, a->v, leader(a, head), first, count, panels);
        hash_columns(a, &keys, columns);
        for (int64_t i = 0; i < rows; i += STRIP)
            attend_strip(a, &keys, &values, columns, head, query + i, mg_min(STRIP, rows - i), q + i * d, softmaxes + i,
                         out + i * d);
    }
    for (int64_t i = 0; i < rows; i++)
        finish_query(a, softmaxes[i], out + i * d, query + i, head);
}

/* The last tiles, which see the most keys, go first. */
static void forward_task(const void *context, int64_t task, float *scratch) {
    const forward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task % head_count(a));
    const int32_t *bounds = job->bounds + job->tiles - 1 - task / head_count(a);
    if (bounds[1] - bounds[0] > 1 || a->dropout.threshold)
        attend_tile(a, head, bounds[0], bounds[1] - bounds[0], scratch);
    else if (head == leader(a, head))
        decode(a, bounds[0], head, scratch);
}

int cpu_attention_forward(const mg_attention_args *a) {
    int32_t *bounds = core->workspace(core, ((size_t)a->queries + 1) * sizeof(int32_t));
    if (!bounds)
        return -1;
    forward_job job = {a, bounds};
    for (int32_t t = 0; t < a->queries; t++)
        if (starts_sequence(a, t) || t - bounds[job.tiles - 1] == QUERIES)
            bounds[job.tiles++] = t;
    bounds[job.tiles] = a->queries;
    const int64_t tile_floats = 2 * (block_floats(KEYS, a->head_size) + (int64_t)QUERIES * a->head_size);
    return parallel_for(job.tiles * head_count(a), mg_max(tile_floats, decode_floats(a)), forward_task, &job);
}
