// What the tiled kernels find computed for them: QueryNotes, which reads `out` and `d_out` once, and ColumnKeys.
#include "attention.cuh"

namespace attention {
namespace {

constexpr int LANES = 4; // to a query

template <class T>
__global__ void __launch_bounds__(LANES *QueryNotes::QUERIES) note_queries(const Args a, Notes notes) {
    const int head = blockIdx.x % head_count(a), at = threadIdx.x / LANES;
    const int query = blockIdx.x / head_count(a) * QueryNotes::QUERIES + at;
    const int64_t row = (int64_t(query) * head_count(a) + head) * a.v_size;
    const bool exists = query < a.queries;
    constexpr int PACKS = MAX_TILED_HEAD / (LANES * PACK);
    Pack<T> out[PACKS] = {}, d_out[PACKS] = {};
#pragma unroll
    for (int i = 0; i < PACKS; i++) {
        const int channel = (i * LANES + threadIdx.x % LANES) * PACK;
        if (exists && channel < a.v_size) {
            out[i] = load<T>(a.out, row + channel);
            d_out[i] = load<T>(a.d_out, row + channel);
        }
    }
    float delta = 0;
#pragma unroll
    for (int i = 0; i < PACKS * PACK; i++)
        delta += out[i / PACK][i % PACK] * d_out[i / PACK][i % PACK];
    delta = warp_reduce(delta, Sum(), LANES);
    if (threadIdx.x % LANES)
        return;
    QueryNotes &mine = *notes.of(head, query);
    mine.delta[at] = delta;
    mine.lse[at] = exists ? a.lse[head * a.queries + query] * LOG2_E : 0;
    mine.dropout_key[at] = exists && a.dropout.threshold ? mg_row_key(a.dropout, query, a.first_head + head) : 0;
}

__global__ void note_columns(const mg_dropout dropout, int keys, ColumnKeys *columns) {
    ColumnKeys four;
#pragma unroll
    for (int i = 0; i < 4; i++)
        four.keys[i / 2][i % 2] = mg_column_key(dropout, mg_min(global_thread() + i / 2 * 8 + i % 2, keys - 1));
    columns[global_thread()] = four;
}

} // namespace

int hash_columns(const Args &a, const ColumnKeys **columns) {
    constexpr int TILE = 128;
    *columns = nullptr;
    if (!a.dropout.threshold)
        return 0;
    const int64_t tiles = mg_ceil_div(a.keys, TILE) + 1;
    ColumnKeys *all = scratch<ColumnKeys>(tiles * TILE);
    *columns = all;
    return all ? launch("attention's dropout keys", note_columns, tiles, TILE, 0, a.dropout, a.keys, all) : -1;
}

Notes take_notes(const Args &a) {
    const int per_head = int(mg_round_up(a.queries, 128) / QueryNotes::QUERIES), count = per_head * head_count(a);
    const Notes notes = {scratch<QueryNotes>(count), per_head};
    const auto kernel = a.dtype == MG_BF16 ? note_queries<bf16> : note_queries<fp16>;
    if (!notes.data || launch("attention's deltas", kernel, count, LANES * QueryNotes::QUERIES, 0, a, notes) < 0)
        return {};
    return notes;
}

} // namespace attention
