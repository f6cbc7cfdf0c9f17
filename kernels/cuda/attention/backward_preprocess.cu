// Preprocessing for the tensor-core kernels: QueryStats, which reads `out` and `d_out` once, and dropout's ColumnKeys.
#include "attention.cuh"

namespace attention {
namespace {

constexpr int LANES = 4; // lanes per query
constexpr int PACKS = 4; // that a lane loads at once

template <class T>
__global__ void __launch_bounds__(LANES *QueryStats::QUERIES) preprocess_queries(const Args a, StatsBuffer stats) {
    const int head = blockIdx.x % head_count(a), at = threadIdx.x / LANES;
    const int query = blockIdx.x / head_count(a) * QueryStats::QUERIES + at;
    const int64_t row = (int64_t(query) * head_count(a) + head) * a.v_size;
    const bool exists = query < a.queries;
    float delta = 0;
    for (int first = 0; first < a.v_size; first += PACKS * LANES * PACK) {
        Pack<T> out[PACKS] = {}, d_out[PACKS] = {};
#pragma unroll
        for (int i = 0; i < PACKS; i++) {
            const int channel = first + (i * LANES + threadIdx.x % LANES) * PACK;
            if (exists && channel < a.v_size) {
                out[i] = load<T>(a.out, row + channel);
                d_out[i] = load<T>(a.d_out, row + channel);
            }
        }
#pragma unroll
        for (int i = 0; i < PACKS * PACK; i++)
            delta += out[i / PACK][i % PACK] * d_out[i / PACK][i % PACK];
    }
    delta = warp_reduce(delta, Sum(), LANES);
    if (threadIdx.x % LANES)
        return;
    QueryStats &tile_stats = *stats.of(head, query);
    tile_stats.delta[at] = delta;
    tile_stats.lse[at] = exists ? a.lse[head * a.queries + query] * LOG2_E : 0;
    tile_stats.dropout_key[at] = exists && a.dropout.threshold ? mg_row_key(a.dropout, query, a.first_head + head) : 0;
}

__global__ void hash_columns_kernel(const mg_dropout dropout, int keys, ColumnKeys *columns) {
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
    ColumnKeys *all = workspace<ColumnKeys>(tiles * TILE);
    *columns = all;
    return all ? launch("attention dropout keys", hash_columns_kernel, tiles, TILE, 0, a.dropout, a.keys, all) : -1;
}

StatsBuffer preprocess_backward(const Args &a) {
    const int per_head = int(mg_round_up(a.queries, 128) / QueryStats::QUERIES), count = per_head * head_count(a);
    const StatsBuffer stats = {workspace<QueryStats>(count), per_head};
    const auto kernel = a.dtype == MG_BF16 ? preprocess_queries<bf16> : preprocess_queries<fp16>;
    if (!stats.data ||
        launch("attention backward preprocess", kernel, count, LANES * QueryStats::QUERIES, 0, a, stats) < 0)
        return {};
    return stats;
}

} // namespace attention
