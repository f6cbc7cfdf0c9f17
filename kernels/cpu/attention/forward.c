/* Attention's forward pass. A task is a tile of queries of one head. Tiles are counted from the start of each sequence,
 * so a sequence's result does not depend on the rest of the batch, and no key outside its mask is read. */
#include "attention.h"

enum { QUERIES = 264 };

typedef struct {
    const mg_attention_args *args;
    const int32_t *bounds;
    int64_t tiles;
} forward_job;

/* Replaces the scores in the columns `wide` of up to SOFTMAX_ROWS queries by exp(score - row_max), or by 0 where they
 * are masked. */
static void softmax_rows(const mg_attention_args *a, const block *keys, int64_t query, int64_t rows, span wide,
                         float *scores, softmax *softmaxes, float *out) {
    const visibility v = visibility_of(a, keys, query, rows);
    vec top[SOFTMAX_ROWS], sums[4] = {0}, x[SOFTMAX_ROWS];
    EACH_VECTOR(SOFTMAX_ROWS) top[i] = splat(-INFINITY);
    for (int64_t j = wide.lo; j < wide.hi; j += LANES) {
        EACH_VECTOR(SOFTMAX_ROWS) x[i] = load(scores + v.offset[i] + j);
        if (is_masked(&v, j)) {
            EACH_VECTOR(SOFTMAX_ROWS) {
                x[i] = choose(visible_lanes(v.own[i], j), x[i], splat(-INFINITY));
                store(scores + v.offset[i] + j, x[i]);
            }
        }
        EACH_VECTOR(SOFTMAX_ROWS) top[i] = larger(top[i], x[i]);
    }
    EACH_VECTOR(SOFTMAX_ROWS) {
        const int64_t row = mg_min(i, rows - 1);
        raise_max(softmaxes + row, largest_lane(top[i])[0], out + row * a->v_size, a->v_size);
        top[i] = splat(softmaxes[row].row_max);
    }
    for (int64_t j = wide.lo; j < wide.hi; j += LANES) {
        EACH_VECTOR(SOFTMAX_ROWS) x[i] = load(scores + v.offset[i] + j) - top[i];
        exp_vectors(x, SOFTMAX_ROWS);
        EACH_VECTOR(SOFTMAX_ROWS) {
            store(scores + v.offset[i] + j, x[i]);
            sums[i] += x[i];
        }
    }
    float totals[4];
    sum_lanes(sums, totals);
    for (int64_t i = 0; i < mg_min(rows, SOFTMAX_ROWS); i++)
        softmaxes[i].row_sum += totals[i];
}

/* One task. */
typedef struct {
    const mg_attention_args *args;
    int head;
    int64_t first;     /* query */
    operand q, result; /* in memory */
    words q_rows;      /* in fp32 */
    float *out;        /* before the division by the softmax's sum */
    block keys, values;
    softmax softmaxes[QUERIES];
    uint32_t columns[KEYS]; /* see hash_columns */
} query_tile;

static void attend_strip(query_tile *t, int64_t row, int64_t rows) {
    _Alignas(64) float scores[STRIP * SCORE_STEP], factors[KEYS];
    const mg_attention_args *a = t->args;
    const int64_t query = t->first + row, d_v = a->v_size;
    const int32_t *lo = a->ranges.lo + query, *hi = a->ranges.hi + query;
    const span all = span_of(&t->keys, lo, hi, rows);
    if (all.lo == all.hi)
        return;
    const bool is_first = lo[0] >= t->keys.first, is_last = hi[rows - 1] <= t->keys.first + t->keys.count;
    const operand next = part_of(&t->q, row + rows, STRIP, 0, a->qk_size),
                  result = part_of(&t->result, row, rows, 0, d_v);
    const words q = {t->q_rows.data + row * t->q_rows.line, t->q_rows.line, 1};
    float *out = t->out + row * d_v;
    compute_scores(&t->keys, all, q, rows, a->scale, scores, region_of(&next));
    for (int64_t i = 0; a->softcap != 0 && i < rows; i++)
        cap_scores(scores + i * SCORE_STEP, padded(all), a->softcap);
    for (int64_t i = 0; i < rows; i += SOFTMAX_ROWS) {
        prefetch_block(i ? &t->values : &t->keys, all.hi);
        softmax_rows(a, &t->keys, query + i, rows - i, padded(all), scores + i * SCORE_STEP, t->softmaxes + row + i,
                     out + i * d_v);
    }
    for (int64_t i = 0; a->dropout.threshold && i < rows; i++) {
        const span visible = span_of(&t->keys, lo + i, hi + i, 1);
        dropout_factors(a, t->columns, visible, query + i, t->head, factors);
        multiply_rows(scores + i * SCORE_STEP, factors, visible);
    }
    accumulate_rows(&t->values, all, (words){scores, SCORE_STEP, 1}, rows, 1, !is_first, out,
                    is_last ? region_of(&result) : (region){0});
    for (int64_t i = 0; is_last && i < rows; i++)
        store_output(a, t->softmaxes[row + i], out + i * d_v, at(a->dtype, result.data, i * result.stride), query + i,
                     t->head);
}

static void attend_tile(const mg_attention_args *a, int head, int64_t query, int64_t rows, float *workspace) {
    const int64_t d = a->qk_size, d_v = a->v_size, end = a->ranges.hi[query + rows - 1];
    float *panels = workspace + block_floats(KEYS, d), *q = panels + block_floats(KEYS, d_v);
    query_tile t = {a,
                    head,
                    query,
                    head_rows(a, a->q, query, head, rows, d),
                    head_rows(a, output_view(a, a->out), query, head, rows, d_v),
                    .out = q + rows * d};
    t.q_rows = read_lines(&t.q, d, q);
    for (int64_t i = 0; i < rows; i++)
        t.softmaxes[i] = EMPTY_SOFTMAX;
    for (int64_t first = a->ranges.lo[query]; first < end; first += KEYS) {
        const int64_t count = mg_min(KEYS, end - first);
        t.keys = block_of(a, a->k, group_first_head(a, head), d, first, count, workspace);
        t.values = block_of(a, a->v, group_first_head(a, head), d_v, first, count, panels);
        hash_columns(a, &t.keys, t.columns);
        for (int64_t row = 0; row < rows; row += STRIP)
            attend_strip(&t, row, mg_min(STRIP, rows - row));
    }
}

/* ---- Decode: one query over the KV cache. Reading the cache bounds its speed, so keys and values are read once for
 * all the heads of a group, without packing, while the next block is prefetched. ---- */

enum { BLOCK = 32, KEYS_PER_DOT = 4 };

static int64_t decode_floats(const mg_attention_args *a) {
    const int64_t width = mg_round_up(mg_max(a->qk_size, a->v_size), LANES);
    return BLOCK * width + a->heads_per_group * (2 * width + BLOCK + (int64_t)(sizeof(softmax) / sizeof(float)));
}

/* Replaces n scores by exp(score - row_max). */
static void softmax_row(softmax *s, float *scores, int64_t n, float *out, int64_t head_size) {
    raise_max(s, max_of(scores, n), out, head_size);
    const float row_max = s->row_max;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < n; j++) {
        scores[j] = mg_exp(scores[j] - row_max);
        sum += scores[j];
    }
    s->row_sum += sum;
}

MG_INLINE void prefetch_tokens(const operand *x, int64_t first, int64_t count) {
    region tokens = region_of(x);
    tokens.data += first * tokens.stride;
    tokens.rows = count;
    prefetch(tokens);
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
    const operand keys = head_rows(a, a->k, lo, first_head, length, d);
    const operand values = head_rows(a, a->v, lo, first_head, length, d_v);
    fill(out, 0, heads * d_v, 0);
    for (int64_t head = 0; head < heads; head++)
        softmaxes[head] = EMPTY_SOFTMAX;
    for (int64_t first = 0; first < length; first += BLOCK) {
        const operand part = part_of(&values, first, BLOCK, 0, d_v);
        for (int64_t j = 0; j < part.lines; j += KEYS_PER_DOT) {
            const int64_t next = mg_min(first + j + BLOCK, length), ahead = mg_min(KEYS_PER_DOT, length - next);
            prefetch_tokens(&keys, next, ahead);
            prefetch_tokens(&values, next, ahead);
            const operand some = part_of(&keys, first + j, KEYS_PER_DOT, 0, d);
            dot_keys(a, q, &some, workspace, scores + j);
        }
        for (int64_t head = 0; a->softcap != 0 && head < heads; head++)
            cap_scores(scores + head * BLOCK, (span){0, part.lines}, a->softcap);
        for (int64_t head = 0; head < heads; head++)
            softmax_row(softmaxes + head, scores + head * BLOCK, part.lines, out + head * d_v, d_v);
        const words v = read_lines(&part, d_v, workspace);
        serial_gemm(false, false, heads, d_v, part.lines, 1, scores, BLOCK, v.data, v.line, 1, out, d_v);
    }
    for (int head = 0; head < heads; head++)
        store_output(a, softmaxes[head], out + head * d_v, head_at(a, output_view(a, a->out), query, first_head + head),
                     query, first_head + head);
}

/* ---- Scheduling ---- */

/* A head's last tiles, which see the most keys, go first. Threads work on one head at a time, which is 5% faster on
 * Zen 3 than on adjacent heads, whose rows are neighbors in memory. */
static void forward_task(const void *context, int64_t task, float *workspace) {
    const forward_job *job = context;
    const mg_attention_args *a = job->args;
    const int head = (int)(task / job->tiles);
    const int32_t *bounds = job->bounds + job->tiles - 1 - task % job->tiles;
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
