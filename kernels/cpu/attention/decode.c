/* One token over a cache, which is bound by reading that cache: keys and values are read once for all the heads of a
 * group, unpacked, while the next block of them is fetched. */
#include "attention.h"

enum { BLOCK = 32, AT_ONCE = 4 };

int64_t decode_floats(const mg_attention_args *a) {
    const int64_t width = mg_round_up(a->head_size, LANES);
    return BLOCK * width + a->heads_per_group * (2 * width + BLOCK + (int64_t)(sizeof(softmax) / sizeof(float)));
}

static void prefetch(const mg_attention_args *a, const char *rows, int64_t stride, int64_t count) {
    const int64_t size = mg_dtype_size(a->dtype);
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = 0; byte < a->head_size * size; byte += 64)
            __builtin_prefetch(rows + i * stride * size + byte, 0, 2);
}

/* scores[head * BLOCK + j] for up to AT_ONCE keys. */
static void dot_keys(const mg_attention_args *a, words q, const operand *keys, float *buffer, float *scores) {
    const int64_t width = mg_round_up(a->head_size, LANES);
    const words k = read_lines(keys, width, buffer);
    for (int64_t head = 0; head < a->heads_per_group; head++) {
        vec sums[AT_ONCE] = {0};
        for (int64_t c = 0; c < width; c += LANES) {
            const vec query = a->scale * load(q.data + head * q.line + c);
            UNROLLED for (int j = 0; j < AT_ONCE; j++) sums[j] +=
                query * load(k.data + mg_min(j, keys->lines - 1) * k.line + c);
        }
        sum_lanes(sums, scores + head * BLOCK);
    }
}

void decode(const mg_attention_args *a, int64_t query, int first_head, float *scratch) {
    const int64_t d = a->head_size, width = mg_round_up(d, LANES), heads = a->heads_per_group;
    float *queries = scratch + BLOCK * width, *out = queries + heads * width, *scores = out + heads * width;
    softmax *softmaxes = (softmax *)(scores + heads * BLOCK);
    const words q = read_lines(
        &(operand){a->dtype, false, true, head_at(a, a->q, query, first_head), a->q.head, heads, d}, width, queries);
    const int64_t lo = a->ranges.lo[query], length = a->ranges.hi[query] - lo;
    const operand keys = {a->dtype, false, true, head_at(a, a->k, lo, first_head), a->k.token, length, d};
    const operand values = {a->dtype, false, true, head_at(a, a->v, lo, first_head), a->v.token, length, d};
    fill(out, 0, heads * d, 0);
    for (int64_t head = 0; head < heads; head++)
        softmaxes[head] = EMPTY_SOFTMAX;
    for (int64_t first = 0; first < length; first += BLOCK) {
        const operand part = part_of(&values, first, BLOCK, 0, d);
        for (int64_t j = 0; j < part.lines; j += AT_ONCE) {
            const int64_t next = mg_min(first + j + BLOCK, length), ahead = mg_min(AT_ONCE, length - next);
            prefetch(a, at(a->dtype, keys.data, next * keys.stride), keys.stride, ahead);
            prefetch(a, at(a->dtype, values.data, next * values.stride), values.stride, ahead);
            const operand some = part_of(&keys, first + j, AT_ONCE, 0, d);
            dot_keys(a, q, &some, scratch, scores + j);
        }
        for (int64_t head = 0; head < heads; head++)
            take_scores(softmaxes + head, scores + head * BLOCK, part.lines, out + head * d, d);
        const words v = read_lines(&part, d, scratch);
        serial_gemm(false, false, heads, d, part.lines, 1, scores, BLOCK, v.data, v.line, 1, out, d);
    }
    for (int head = 0; head < heads; head++)
        finish_query(a, softmaxes[head], out + head * d, query, first_head + head);
}
