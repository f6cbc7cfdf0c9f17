#include "batch.h"

#include <inttypes.h>

static mg_tensor *host_tensor(mg_tensor **holder, mg_dtype dtype, mg_shape shape) {
    mg_hold(holder, mg_empty(&mg_cpu, dtype, shape));
    return *holder;
}

/* before[i] = the number of tokens before index i of the flattened padded batch, for every index and for the end. */
static const int32_t *count_tokens(const mg_batch_inputs *inputs) {
    const int64_t padded = inputs->samples * inputs->columns;
    int32_t *before = mg_data(mg_empty(&mg_cpu, MG_I32, MG_SHAPE(padded + 1)));
    if (!before)
        return NULL;
    before[0] = 0;
    for (int64_t index = 0; index < padded; index++)
        before[index + 1] = before[index] + (!inputs->keep || inputs->keep[index]);
    return before;
}

static int fill_padding_indices(mg_batch *batch, const int32_t *before) {
    const int64_t padded = batch->samples * batch->columns;
    int32_t *unpad_index = mg_data(host_tensor(&batch->unpad_index, MG_I32, MG_SHAPE(batch->tokens)));
    int32_t *pad_index = mg_data(host_tensor(&batch->pad_index, MG_I32, MG_SHAPE(padded)));
    if (!unpad_index || !pad_index)
        return -1;
    for (int32_t index = 0; index < padded; index++) {
        pad_index[index] = before[index + 1] > before[index] ? before[index] : -1;
        if (pad_index[index] >= 0)
            unpad_index[before[index]] = index;
    }
    return 0;
}

/* Derives each key's range of queries from each query's range of keys. */
static void fill_query_ranges(mg_tensor *ranges) {
    const int64_t tokens = mg_cols(ranges);
    int32_t *lo = mg_data(ranges), *hi = lo + tokens, *query_lo = hi + tokens, *query_hi = query_lo + tokens;
    for (int32_t key = 0, first = 0, end = 0; key < tokens; key++) {
        while (hi[first] <= key)
            first++;
        while (end < tokens && lo[end] <= key)
            end++;
        query_lo[key] = first;
        query_hi[key] = end;
    }
}

/* Turns ranges of columns into ranges of tokens. A sequence starts at each token that no range crosses, judged before
 * the sliding window is applied. */
static int fill_key_ranges(mg_batch *batch, const mg_batch_inputs *inputs, const int32_t *before) {
    int32_t *lo = mg_data(batch->host_ranges), *hi = lo + batch->tokens, *start = mg_data(batch->host_start);
    int32_t last_lo = 0, last_hi = 0;
    for (int64_t index = 0; index < inputs->samples * inputs->columns; index++) {
        const int32_t t = before[index];
        if (before[index + 1] == t)
            continue;
        const int64_t column = index % inputs->columns;
        const int64_t first = inputs->lo ? inputs->lo[index] : 0, end = inputs->hi ? inputs->hi[index] : column + 1;
        const int32_t *row = before + (index - column);
        if (first < 0 || first > column || end <= column || end > inputs->columns || row[first] < last_lo ||
            row[end] < last_hi)
            return mg_refuse(MG_EVALUE,
                             "attention mask: column %" PRId64 " of sample %" PRId64 " sees columns [%" PRId64
                             ", %" PRId64 "); a token must see itself, and neither end of its range may move back",
                             column, index / inputs->columns, first, end);
        start[t] = row[first] == t && last_hi <= t ? t : start[t - 1];
        last_lo = row[first];
        last_hi = row[end];
        lo[t] = inputs->window < 0 ? last_lo : row[mg_max(first, column - inputs->window)];
        hi[t] = inputs->window < 0 ? last_hi : t + 1;
    }
    fill_query_ranges(batch->host_ranges);
    return 0;
}

static int fill_coords_and_positions(mg_batch *batch, const mg_batch_inputs *inputs, const int32_t *before) {
    int64_t *coords = mg_data(batch->coords);
    int32_t *positions = mg_data(batch->host_positions);
    for (int64_t index = 0; index < inputs->samples * inputs->columns; index++) {
        const int64_t t = before[index], sample = index / inputs->columns, column = index % inputs->columns;
        if (before[index + 1] == t)
            continue;
        coords[t] = mg_coords_of(batch, index);
        for (int axis = 0; axis < inputs->axes; axis++) {
            const int64_t position = inputs->positions
                                         ? inputs->positions[(sample * inputs->axes + axis) * inputs->columns + column]
                                         : column;
            if (position < 0 || position >= MG_MAX_POSITIONS)
                return mg_refuse(MG_EINDEX, "position id %" PRId64 " is outside [0, %d)", position, MG_MAX_POSITIONS);
            positions[axis * batch->tokens + t] = (int32_t)position;
            batch->position_end = mg_max(batch->position_end, position + 1);
        }
    }
    return 0;
}

int mg_init_batch(mg_batch *batch, const mg_batch_inputs *inputs, mg_device *device) {
    if (inputs->samples < 1 || inputs->columns < 1 || inputs->samples > MG_MAX_BATCH_TOKENS / inputs->columns)
        return mg_refuse(MG_EVALUE, "a batch of %" PRId64 " x %" PRId64 " tokens must have between 1 and 2^30",
                         inputs->samples, inputs->columns);
    const int32_t *before = count_tokens(inputs);
    if (!before)
        return -1;
    const int64_t padded = inputs->samples * inputs->columns, tokens = before[padded];
    *batch = (mg_batch){inputs->samples,      inputs->columns,      tokens,
                        .axes = inputs->axes, .key = mg_step_key(), .first_sample = mg_random.sample};
    if (!host_tensor(&batch->coords, MG_I64, MG_SHAPE(tokens)) ||
        !host_tensor(&batch->host_positions, MG_I32, MG_SHAPE(inputs->axes, tokens)) ||
        !host_tensor(&batch->host_start, MG_I32, MG_SHAPE(tokens)) ||
        !host_tensor(&batch->host_ranges, MG_I32, MG_SHAPE(4, tokens)) || fill_key_ranges(batch, inputs, before) < 0 ||
        fill_coords_and_positions(batch, inputs, before) < 0 ||
        (tokens < padded && fill_padding_indices(batch, before) < 0))
        return -1;
    mg_random.sample += (uint64_t)inputs->samples;
    mg_hold(&batch->coords, mg_to_device(batch->coords, device));
    mg_hold(&batch->positions, mg_to_device(batch->host_positions, device));
    mg_hold(&batch->start, mg_to_device(batch->host_start, device));
    mg_hold(&batch->ranges, mg_to_device(batch->host_ranges, device));
    return batch->coords && batch->positions && batch->start && batch->ranges ? 0 : -1;
}

static void for_each_tensor(const mg_batch *batch, void (*function)(mg_tensor *)) {
    mg_tensor *held[] = {batch->coords,     batch->positions,    batch->host_positions, batch->start,
                         batch->host_start, batch->ranges,       batch->host_ranges,    batch->unpad_index,
                         batch->pad_index,  batch->shard_coords, batch->cache_ranges,   batch->host_cache_ranges};
    for (size_t i = 0; i < sizeof held / sizeof(mg_tensor *); i++)
        function(held[i]);
}

void mg_clear_batch(mg_batch *batch) {
    for_each_tensor(batch, mg_release);
    *batch = (mg_batch){0};
}

static void retain(mg_tensor *t) { mg_retain(t); }

/* The complement keeps the new key apart from those of the dropout sites, which count from 0. */
void mg_fork_batch(mg_batch *batch, const mg_batch *source, uint64_t number) {
    *batch = *source;
    batch->key = mg_fold_in(source->key, ~number);
    for_each_tensor(batch, retain);
}

/* With one column, as in decode, a token sees only itself already, and nothing is uploaded. */
int mg_window_batch(mg_batch *batch, const mg_batch *source, int64_t window) {
    *batch = *source;
    for_each_tensor(batch, retain);
    if (source->columns == 1)
        return 0;
    const int32_t *unbounded = mg_data(source->host_ranges), *index = mg_data(source->unpad_index);
    int32_t *lo = mg_data(host_tensor(&batch->host_ranges, MG_I32, source->host_ranges->shape));
    if (!batch->host_ranges)
        return -1;
    for (int32_t t = 0, first = 0; t < batch->tokens; t++) {
        while (first < unbounded[t] || (index ? index[t] - index[first] : t - first) > window)
            first++;
        lo[t] = first;
        lo[batch->tokens + t] = t + 1;
    }
    fill_query_ranges(batch->host_ranges);
    mg_hold(&batch->ranges, mg_to_device(batch->host_ranges, mg_device_of(source->ranges)));
    return batch->ranges ? 0 : -1;
}

mg_key_ranges mg_key_ranges_of(const mg_tensor *ranges) {
    const int32_t *lo = mg_data(ranges);
    const int64_t tokens = mg_cols(ranges);
    return (mg_key_ranges){lo, lo + tokens, lo + 2 * tokens, lo + 3 * tokens};
}

mg_dropout_state mg_batch_dropout(const mg_batch *batch, float p, uint64_t site) {
    return (mg_dropout_state){p, mg_fold_in(batch->key, site), batch->coords};
}

int mg_expect_tokens(const char *op, const mg_tensor *x, const mg_batch *batch, int64_t cols) {
    if (mg_expect_float(op, "the input", x) < 0 || mg_expect(op, "the input", x, MG_SHAPE(batch->tokens, cols), x) < 0)
        return -1;
    return mg_check_dropout(op, mg_batch_dropout(batch, 0, 0), x);
}
