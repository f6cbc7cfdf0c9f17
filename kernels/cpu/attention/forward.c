/* Attention's forward pass. A task is a tile of queries of one head. Tiles are counted from the start of each sequence,
 * so a sequence's result does not depend on the rest of the batch, and no key outside its mask is read. */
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
    compute_scores(keys, all, q, rows, a->scale, scores);
    for (int64_t i = 0; i < rows; i++) {
        float *row = scores + i * SCORE_STEP;
        const span visible = span_of(keys, a->ranges.lo + query + i, a->ranges.hi + query + i, 1);
        fill(row, wide.lo, visible.lo, -INFINITY);
        fill(row, visible.hi, wide.hi, -INFINITY);
        online_softmax_step(softmaxes + i, row + wide.lo, wide.hi - wide.lo, out + i * a->v_size, a->v_size);
        if (a->dropout.threshold) {
            dropout_factors(a, columns, visible, query + i, head, factors);
            multiply_rows(row, factors, visible);
        }
    }
    accumulate_rows(values, all, (words){scores, SCORE_STEP, 1}, rows, 1, out);
}

static void attend_tile(const mg_attention_args *a, int head, int64_t query, int64_t rows, float *workspace) {
    const int64_t d = a->qk_size, d_v = a->v_size, end = a->ranges.hi[query + rows - 1];
    float *panels = workspace + block_floats(KEYS, d), *q = panels + block_floats(KEYS, d_v), *out = q + rows * d;
    softmax softmaxes[QUERIES];
    uint32_t columns[KEYS];
    for (int64_t i = 0; i < rows; i++)
        softmaxes[i] = EMPTY_SOFTMAX;
    load_head(a, q, a->q, query, head, rows, d);
    fill(out, 0, rows * d_v, 0);
    for (int64_t first = a->ranges.lo[query]; first < end; first += KEYS) {
        const int64_t count = mg_min(KEYS, end - first);
        const block keys = pack_transposed(a, a->k, group_first_head(a, head), d, first, count, workspace);
        const block values = pack_rows(a, a->v, group_first_head(a, head), d_v, first, count, panels);
        hash_columns(a, &keys, columns);
        for (int64_t i = 0; i < rows; i += STRIP)
            attend_strip(a, &keys, &values, columns, head, query + i, mg_min(STRIP, rows - i), q + i * d, softmaxes + i,
                         out + i * d_v);
    }
    for (int64_t i = 0; i < rows; i++)
        store_output(a, softmaxes[i], out + i * d_v, query + i, head);
}

/* ---- Decode: one query over the KV cache. Reading the cache bounds its speed, so keys and values are read once for
 * all the heads of a group, without packing, while the next block is prefetched. ---- */

enum { BLOCK = 32, KEYS_PER_DOT = 4 };

static int64_t decode_floats(const mg_attention_args *a) {
    const int64_t width = mg_round_up(mg_max(a->qk_size, a->v_size), LANES);
    return BLOCK * width + a->heads_per_group * (2 * width + BLOCK + (int64_t)(sizeof(softmax) / sizeof(float)));
}

static void prefetch(const operand *x, int64_t first, int64_t count) {
    const int64_t size = mg_dtype_size(x->dtype);
    const char *rows = at(x->dtype, x->data, first * x->stride);
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = 0; byte < x->k * size; byte += 64)
            __builtin_prefetch(rows + i * x->stride * size + byte, 0, 2);
}

/* scores[head * BLOCK + j] for up to KEYS_PER_DOT keys. */
static void dot_keys(const mg_attention_args *a, words q, const operand *keys, float *buffer, float *scores) {
    const int64_t width = mg_round_up(a->qk_size, LANES);
    const words k = read_lines(keys, width, buffer);
    for (int64_t head = 0; head < a->heads_per_group; head++) {
        vec sums[KEYS_PER_DOT] = {0};
        for (int64_t c = 0; c < width; c += LANES) {
            const vec query = a->scale * load(q.data + head * q.line + c);
            UNROLLED for (int j = 0; j < KEYS_PER_DOT; j++) sums[j] +=
                query * load(k.data + mg_min(j, keys->lines - 1) * k.line + c);
        }
        sum_lanes(sums, scores + head * BLOCK);
    }
}

/* Attention of one query, without dropout, for all the heads of a group. */
static void decode(const mg_attention_args *a, int64_t query, int first_head, float *workspace) {
    const int64_t d = a->qk_size, d_v = a->v_size, heads = a->heads_per_group;
    const int64_t width = mg_round_up(mg_max(d, d_v), LANES);
    float *queries = workspace + BLOCK * width, *out = queries + heads * width, *scores = out + heads * width;
    softmax *softmaxes = (softmax *)(scores + heads * BLOCK);
    const words q =
        read_lines(&(operand){a->dtype, false, true, head_at(a, a->q, query, first_head), a->q.head, heads, d},
                   mg_round_up(d, LANES), queries);
    const int64_t lo = a->ranges.lo[query], length = a->ranges.hi[query] - lo;
    const operand keys = {a->dtype, false, true, head_at(a, a->k, lo, first_head), a->k.token, length, d};
    const operand values = {a->dtype, false, true, head_at(a, a->v, lo, first_head), a->v.token, length, d_v};
    fill(out, 0, heads * d_v, 0);
    for (int64_t head = 0; head < heads; head++)
        softmaxes[head] = EMPTY_SOFTMAX;
    for (int64_t first = 0; first < length; first += BLOCK) {
        const operand part = part_of(&values, first, BLOCK, 0, d_v);
        for (int64_t j = 0; j < part.lines; j += KEYS_PER_DOT) {
            const int64_t next = mg_min(first + j + BLOCK, length), ahead = mg_min(KEYS_PER_DOT, length - next);
            prefetch(&keys, next, ahead);
            prefetch(&values, next, ahead);
            const operand some = part_of(&keys, first + j, KEYS_PER_DOT, 0, d);
            dot_keys(a, q, &some, workspace, scores + j);
        }
        for (int64_t head = 0; head < heads; head++)
            online_softmax_step(softmaxes + head, scores + head * BLOCK, part.lines, out + head * d_v, d_v);
        const words v = read_lines(&part, d_v, workspace);
        serial_gemm(false, false, heads, d_v, part.lines, 1, scores, BLOCK, v.data, v.line, 1, out, d_v);
    }
    for (int head = 0; head < heads; head++)
        store_output(a, softmaxes[head], out + head * d_v, query, first_head + head);
}

/* ---- Scheduling ---- */

/* The last tiles, which see the most keys, go first. */
static void forward_task(const void *context, int64_t task, float *workspace) {
    const forward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task % head_count(a));
    const int32_t *bounds = job->bounds + job->tiles - 1 - task / head_count(a);
    if (bounds[1] - bounds[0] > 1 || a->dropout.threshold)
        attend_tile(a, head, bounds[0], bounds[1] - bounds[0], workspace);
    else if (head == group_first_head(a, head))
        decode(a, bounds[0], head, workspace);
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
    const int64_t tile_floats =
        block_floats(KEYS, a->qk_size) + block_floats(KEYS, a->v_size) + (int64_t)QUERIES * (a->qk_size + a->v_size);
    return parallel_for(job.tiles * head_count(a), mg_max(tile_floats, decode_floats(a)), forward_task, &job);
}

/* ---- Writing to the KV cache ---- */

static void append_heads(const mg_append_kv_args *a, mg_head_view cache, mg_head_view from, int size) {
    for (int64_t t = 0; t < a->tokens; t++)
        for (int64_t group = 0; group < a->groups; group++)
            memmove(at(a->dtype, cache.data, (a->end[t] - 1) * cache.token + group * cache.group),
                    at(a->dtype, from.data, t * from.token + group * from.group),
                    (size_t)(size * mg_dtype_size(a->dtype)));
}

int cpu_append_kv(const mg_append_kv_args *a) {
    append_heads(a, a->k_cache, a->k, a->qk_size);
    append_heads(a, a->v_cache, a->v, a->v_size);
    return 0;
}
