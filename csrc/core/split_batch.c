#include "split_batch.h"

#include "copy.h"

/* Sets the lists' addresses if `data` is given. Returns their total length. */
static int64_t lay_out(mg_exchange_lists *l, const mg_key_exchange *exchange, mg_query_part p, int32_t *data) {
    const int64_t ranks = exchange->ranks, tokens = exchange->tokens;
    const struct {
        int32_t **list;
        int64_t length;
    } lists[] = {{&l->sent, ranks},        {&l->received, ranks},       {&l->lo, p.queries},   {&l->hi, p.queries},
                 {&l->query_lo, p.keys},   {&l->query_hi, p.keys},      {&l->columns, p.keys}, {&l->row_of_key, p.keys},
                 {&l->key_of_row, p.keys}, {&l->token_of_sent, p.sent}, {&l->target, tokens},  {&l->begin, tokens + 1},
                 {&l->order, p.sent}};
    int64_t length = 0;
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        *lists[i].list = data ? data + length : NULL;
        length += lists[i].length;
    }
    return length;
}

mg_exchange_lists mg_exchange_lists_of(const mg_key_exchange *exchange, int part, const mg_tensor *ranges) {
    mg_exchange_lists lists;
    lay_out(&lists, exchange, exchange->parts[part], mg_data_at(ranges, exchange->parts[part].offset));
    return lists;
}

int mg_expect_whole_batch(const char *what, const mg_batch *batch) {
    if (batch->exchange.group)
        return mg_refuse(MG_ESTATE,
                         "%s needs all the tokens, but under context parallelism this batch has one rank's; use "
                         "batch.whole, with batch.gather_tokens and batch.own_tokens",
                         what);
    return 0;
}

static int32_t *host_zeros(int64_t count) { return mg_data(mg_full(&mg_cpu, MG_I32, MG_SHAPE(count), 0)); }

/* ---- The plan ---- */

typedef struct {
    const mg_batch *whole;
    mg_key_ranges ranges;    /* of the whole batch */
    const int32_t *owners;   /* of its tokens */
    int32_t *before;         /* [whole tokens + 1]: how many earlier tokens are this rank's */
    int32_t *own;            /* this rank's tokens */
    int32_t *by_rank, *ends; /* all tokens sorted by owner, and where each owner's end */
} ownership;

static int sort_by_owner(ownership *o, int rank, int ranks) {
    const int64_t tokens = o->whole->tokens;
    if (!(o->before = host_zeros(tokens + 1)) || !(o->by_rank = host_zeros(tokens)) ||
        !(o->ends = host_zeros(ranks + 1)))
        return -1;
    for (int64_t t = 0; t < tokens; t++) {
        if (o->owners[t] < 0 || o->owners[t] >= ranks)
            return mg_refuse(MG_EVALUE, "a token's owner is %d, expected one of %d ranks", o->owners[t], ranks);
        o->ends[o->owners[t] + 1]++;
        o->before[t + 1] = o->before[t] + (o->owners[t] == rank);
    }
    for (int r = 0; r < ranks; r++)
        o->ends[r + 1] += o->ends[r];
    o->own = o->by_rank + o->ends[rank];
    for (int32_t t = 0; t < tokens; t++)
        o->by_rank[o->ends[o->owners[t]]++] = t;
    return 0;
}

typedef struct {
    const int32_t *tokens;
    int32_t count;
} token_list;

static token_list queries_of(const ownership *o, int rank, int part, int parts) {
    const int64_t start = rank ? o->ends[rank - 1] : 0, count = o->ends[rank] - start, first = count * part / parts;
    return (token_list){o->by_rank + start + first, (int32_t)(count * (part + 1) / parts - first)};
}

/* Counts the keys that any of the queries sees, and lists them unless `keys` is NULL. With `before`, only this rank's
 * count, under their local numbers. */
static int64_t list_keys(mg_key_ranges ranges, token_list queries, const int32_t *before, int32_t *keys) {
    int64_t count = 0;
    for (int32_t i = 0, done = 0; i < queries.count; i++) {
        const int32_t lo = ranges.lo[queries.tokens[i]], hi = ranges.hi[queries.tokens[i]];
        const int32_t first = (int32_t)mg_max(before ? before[lo] : lo, done);
        done = before ? before[hi] : hi;
        for (int32_t key = first; keys && key < done; key++)
            keys[count + key - first] = key;
        count += done - first;
    }
    return count;
}

static void fill_ranges(const mg_exchange_lists *l, mg_key_ranges whole, token_list queries, token_list keys) {
    for (int32_t i = 0, first = 0; i < queries.count; i++) {
        const int32_t t = queries.tokens[i];
        while (keys.tokens[first] < whole.lo[t])
            first++;
        l->lo[i] = first;
        l->hi[i] = first + whole.hi[t] - whole.lo[t];
    }
    for (int32_t key = 0, first = 0, end = 0; key < keys.count; key++) {
        while (l->hi[first] <= key)
            first++;
        while (end < queries.count && l->lo[end] <= key)
            end++;
        l->query_lo[key] = first;
        l->query_hi[key] = end;
    }
}

/* A stable counting sort of `count` items by a label below `labels`. Sets where each label's items begin, and end. */
static void sort_by_label(const int32_t *label, int64_t count, int64_t labels, int32_t *begin, int32_t *order) {
    for (int64_t i = 0; i < count; i++)
        begin[label[i]]++;
    for (int64_t i = 0; i < labels; i++)
        begin[i + 1] += begin[i];
    for (int64_t i = count - 1; i >= 0; i--)
        order[--begin[label[i]]] = (int32_t)i;
}

static int64_t padded_index(const mg_batch *whole, int32_t token) {
    return whole->unpad_index ? ((const int32_t *)mg_data(whole->unpad_index))[token] : token;
}

static int fill_part(const mg_batch *batch, const ownership *o, int part) {
    const mg_key_exchange *e = &batch->exchange;
    const mg_query_part p = e->parts[part];
    const mg_exchange_lists l = mg_exchange_lists_of(e, part, batch->host_ranges);
    int32_t *keys = host_zeros(p.keys), *senders = host_zeros(p.keys), *first_row = host_zeros(e->ranks + 1);
    if (!keys || !senders || !first_row)
        return -1;
    const token_list queries = queries_of(o, e->rank, part, e->part_count);
    list_keys(o->ranges, queries, NULL, keys);
    fill_ranges(&l, o->ranges, queries, (token_list){keys, (int32_t)p.keys});
    for (int64_t key = 0; key < p.keys; key++) {
        l.columns[key] = (int32_t)(padded_index(o->whole, keys[key]) % batch->columns);
        l.received[senders[key] = o->owners[keys[key]]]++;
    }
    sort_by_label(senders, p.keys, e->ranks, first_row, l.key_of_row);
    for (int32_t row = 0; row < p.keys; row++)
        l.row_of_key[l.key_of_row[row]] = row;
    for (int rank = 0, row = 0; rank < e->ranks; row += l.sent[rank++])
        l.sent[rank] =
            (int32_t)list_keys(o->ranges, queries_of(o, rank, part, e->part_count), o->before, l.token_of_sent + row);
    sort_by_label(l.token_of_sent, p.sent, batch->tokens, l.begin, l.order);
    for (int32_t t = 0; t < batch->tokens; t++)
        l.target[t] = t;
    return 0;
}

static int plan_exchange(mg_batch *batch, const ownership *o) {
    mg_key_exchange *e = &batch->exchange;
    int64_t length = 0;
    for (int part = 0; part < e->part_count; part++) {
        const token_list queries = queries_of(o, e->rank, part, e->part_count);
        mg_query_part *p = &e->parts[part];
        *p = (mg_query_part){queries.tokens - o->own, queries.count, list_keys(o->ranges, queries, NULL, NULL), 0,
                             length};
        for (int rank = 0; rank < e->ranks; rank++)
            p->sent += list_keys(o->ranges, queries_of(o, rank, part, e->part_count), o->before, NULL);
        if (p->sent > INT32_MAX)
            return mg_refuse(MG_EVALUE, "context parallelism: a rank would send 2^31 keys or more");
        length += lay_out(&(mg_exchange_lists){0}, e, *p, NULL);
    }
    mg_hold(&batch->host_ranges, mg_full(&mg_cpu, MG_I32, MG_SHAPE(length), 0));
    for (int part = 0; part < e->part_count; part++)
        if (!batch->host_ranges || fill_part(batch, o, part) < 0)
            return -1;
    return 0;
}

/* ---- The tokens ---- */

static int take_own_tokens(mg_batch *batch, const ownership *o) {
    const mg_batch *whole = o->whole;
    mg_hold(&batch->coords, mg_empty(&mg_cpu, MG_I64, MG_SHAPE(batch->tokens)));
    mg_hold(&batch->host_positions, mg_empty(&mg_cpu, MG_I32, MG_SHAPE(batch->axes, batch->tokens)));
    mg_hold(&batch->unpad_index, mg_empty(&mg_cpu, MG_I32, MG_SHAPE(batch->tokens)));
    mg_hold(&batch->pad_index, mg_full(&mg_cpu, MG_I32, MG_SHAPE(batch->samples * batch->columns), -1));
    if (!batch->coords || !batch->host_positions || !batch->unpad_index || !batch->pad_index)
        return -1;
    int64_t *coords = mg_data(batch->coords);
    int32_t *positions = mg_data(batch->host_positions);
    int32_t *unpad_index = mg_data(batch->unpad_index), *pad_index = mg_data(batch->pad_index);
    const int32_t *all_positions = mg_data(whole->host_positions);
    for (int32_t t = 0; t < batch->tokens; t++) {
        const int64_t index = padded_index(whole, o->own[t]);
        unpad_index[t] = (int32_t)index;
        pad_index[index] = t;
        coords[t] = mg_coords_of(whole, index);
        for (int axis = 0; axis < batch->axes; axis++)
            positions[axis * batch->tokens + t] = all_positions[axis * whole->tokens + o->own[t]];
    }
    return 0;
}

int mg_split_batch(mg_batch *batch, const mg_batch *whole, const int32_t *owners, mg_key_exchange exchange) {
    if (mg_expect_whole_batch("splitting", whole) < 0)
        return -1;
    ownership o = {whole, mg_key_ranges_of(whole->host_ranges), owners};
    if (sort_by_owner(&o, exchange.rank, exchange.ranks) < 0)
        return -1;
    exchange.tokens = o.before[whole->tokens];
    *batch = (mg_batch){whole->samples, whole->columns, exchange.tokens,     whole->position_end,
                        whole->axes,    whole->key,     whole->first_sample, .exchange = exchange};
    if (take_own_tokens(batch, &o) < 0 || plan_exchange(batch, &o) < 0)
        return -1;
    mg_device *device = mg_device_of(whole->coords);
    mg_hold(&batch->coords, mg_to_device(batch->coords, device));
    mg_hold(&batch->positions, mg_to_device(batch->host_positions, device));
    mg_hold(&batch->ranges, mg_to_device(batch->host_ranges, device));
    return batch->coords && batch->positions && batch->ranges ? 0 : -1;
}
