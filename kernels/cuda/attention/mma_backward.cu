// Flash attention's backward pass with mma.sync, as two kernels: a block owns either 64 queries, for dq, or 64 keys,
// for dk and dv. Both recompute the scores, which makes seven GEMMs instead of five. In return each gradient is summed
// by one warp, and no block waits for another.
#include "mma.cuh"

namespace attention {
namespace {

constexpr int THREADS = 128, OWNED = 64;
// The tokens of the other side that a step of the main loop takes: the most whose scores fit in the registers.
template <int D> constexpr int STREAMED = D <= 80 ? 64 : 32;

template <class T, int D> struct QueryShared {
    Row<T, D> q[OWNED];
    Row<T, V_WIDTH<D>> d_out[OWNED];
    KeyStages<T, D, STREAMED<D>> keys;
};

template <class T, int D>
__global__ void __launch_bounds__(THREADS)
    mma_query_gradients(const Args a, const TileOrder order, const StatsBuffer stats, const ColumnKeys *all_columns) {
    constexpr int KEYS = STREAMED<D>;
    auto &shared = *ptx::dynamic_smem<QueryShared<T, D>>();
    const TileOrder::Pair pair = order[blockIdx.x];
    const int head = pair.head, first = (order.tiles - 1 - pair.tile) * OWNED, row = threadIdx.x / WARP * 16;
    copy_tile<THREADS>(shared.q, query_head<T>(a, a.q, head), first, a.queries, a.qk_size);
    copy_tile<THREADS>(shared.d_out, query_head<T>(a, dense(a, a.d_out), head), first, a.queries, a.v_size);

    const Mask mask = Mask::of(a.ranges.lo, a.ranges.hi, first + row, a.queries);
    const QueryStats &tile_stats = *stats.of(head, first + row);
    const int at = row % QueryStats::QUERIES + lane_row();
    const float lse[2] = {tile_stats.lse[at], tile_stats.lse[at + 8]},
                delta[2] = {tile_stats.delta[at], tile_stats.delta[at + 8]};
    const QueryDropout dropout = {{tile_stats.dropout_key[at], tile_stats.dropout_key[at + 8]}};
    float dq[1][D / 2] = {};
    auto add_keys = [&](int key, const Row<T, D> *k, const Row<T, V_WIDTH<D>> *v, const ColumnKeys *columns) {
        if (!__any_sync(ALL_LANES, mask.overlaps(key, key + KEYS)))
            return;
        float scores[1][KEYS / 2] = {}, dp[1][KEYS / 2] = {};
        warp_gemm_nt(scores, shared.q + row, k);
        warp_gemm_nt(dp, shared.d_out + row, v);
        mask.apply(scores[0], key);
        dropout.drop(a, dp[0], columns);
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            const float p = ptx::ex2_approx(fmaf(scores[0][i], a.scale * LOG2_E, -lse[row_of(i)]));
            dp[0][i] = p * fmaf(dp[0][i], dropout_scale(a), -delta[row_of(i)]);
        }
        warp_gemm(dq, dp, k);
    };
    shared.keys.template for_each<THREADS>(a, all_columns, head / a.heads_per_group, a.ranges.lo[first],
                                           a.ranges.hi[min(first + OWNED, a.queries) - 1], add_keys);
    store_rows(query_head<T>(a, a.dq, head), first + row, a.queries, a.qk_size, dq[0], a.scale);
}

template <class T, int D> struct KeyShared {
    Row<T, D> k[OWNED], q[2][STREAMED<D>];
    Row<T, V_WIDTH<D>> v[OWNED], d_out[2][STREAMED<D>];
    QueryStats stats[2][STREAMED<D> / QueryStats::QUERIES];
};

// Without a minimum (0), ptxas gives heads of 64 a few registers too many for three blocks on an SM.
template <class T, int D>
__global__ void __launch_bounds__(THREADS, D == 64 ? 3 : 0)
    mma_key_gradients(const Args a, const TileOrder order, const StatsBuffer stats) {
    constexpr int QUERIES = STREAMED<D>;
    auto &shared = *ptx::dynamic_smem<KeyShared<T, D>>();
    const TileOrder::Pair pair = order[blockIdx.x];
    const int group = pair.head, first = pair.tile * OWNED, row = threadIdx.x / WARP * 16;
    copy_tile<THREADS>(shared.k, key_head<T>(a.k, group), first, a.keys, a.qk_size);
    copy_tile<THREADS>(shared.v, key_head<T>(a.v, group), first, a.keys, a.v_size);

    // The steps go through the tiles of queries once for each head of the group.
    const int first_tile = a.ranges.query_lo[first] / QUERIES, end = a.ranges.query_hi[min(first + OWNED, a.keys) - 1];
    const int tiles = (end + QUERIES - 1) / QUERIES - first_tile;
    auto query_of = [&](int step) { return (first_tile + step % tiles) * QUERIES; };
    auto copy = [&](int step, int stage) {
        const int head = group * a.heads_per_group + step / tiles, query = query_of(step), byte = 16 * threadIdx.x;
        copy_tile<THREADS>(shared.q[stage], query_head<T>(a, a.q, head), query, end, a.qk_size);
        copy_tile<THREADS>(shared.d_out[stage], query_head<T>(a, dense(a, a.d_out), head), query, end, a.v_size);
        if (byte < int(sizeof shared.stats[0]))
            ptx::cp_async(reinterpret_cast<char *>(shared.stats[stage]) + byte,
                          reinterpret_cast<const char *>(stats.of(head, query)) + byte);
    };

    const Mask mask = Mask::of(a.ranges.query_lo, a.ranges.query_hi, first + row, a.keys);
    const KeyDropout dropout = KeyDropout::of(a, first + row);
    float dk[1][D / 2] = {}, dv[1][V_WIDTH<D> / 2] = {};
    double_buffered(tiles * a.heads_per_group, copy, [&](int step, int stage) {
        const int query = query_of(step);
        if (!__any_sync(ALL_LANES, mask.overlaps(query, query + QUERIES)))
            return;
        float p[1][QUERIES / 2] = {}, dp[1][QUERIES / 2] = {};
        warp_gemm_nt(p, shared.k + row, shared.q[stage]);
        warp_gemm_nt(dp, shared.v + row, shared.d_out[stage]);
        mask.apply(p[0], query);
        scores_to_probabilities(a, p[0], shared.stats[stage], dropout);
        const ScoreGradients<T, QUERIES / 2> operands(a, p[0], dp[0], shared.stats[stage]);
        warp_gemm(dv, &operands.kept, shared.d_out[stage]);
        warp_gemm(dk, &operands.d_scores, shared.q[stage]);
    });
    store_rows(key_head<T>(a.dk, group), first + row, a.keys, a.qk_size, dk[0], a.scale);
    store_rows(key_head<T>(a.dv, group), first + row, a.keys, a.v_size, dv[0], dropout_scale(a));
}

} // namespace

int mma_backward(const Args &a) {
    const StatsBuffer stats = preprocess_backward(a);
    const TileOrder queries = TileOrder::by_heads(a, head_count(a), OWNED);
    const TileOrder keys = TileOrder::by_heads(a, a.groups, OWNED);
    const ColumnKeys *columns;
    return !stats.data || hash_columns(a, &columns) < 0 ? -1 : with_mma_head(a, [&](auto type, auto width) {
        using T = decltype(type);
        if (launch("attention's dq", mma_query_gradients<T, width>, queries.count(), THREADS,
                   sizeof(QueryShared<T, width>), a, queries, stats, columns) < 0)
            return -1;
        if (launch("attention's dk and dv", mma_key_gradients<T, width>, keys.count(), THREADS,
                   sizeof(KeyShared<T, width>), a, keys, stats) < 0)
            return -1;
        return rotary_backward(a);
    });
}

} // namespace attention
