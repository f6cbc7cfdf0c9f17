// Flash attention's backward pass with mma.sync, as two kernels: a block owns either 64 queries, for dq, or 64 keys,
// for dk and dv. Both recompute the scores, which makes seven GEMMs instead of five. In return each gradient is summed
// by one warp, and no block waits for another.
#include "mma.cuh"

namespace attention {
namespace {

constexpr int THREADS = 128, OWNED = 64;
// The tokens of the other side that a step of the main loop takes: the most whose scores fit in the registers.
template <int D> constexpr int STREAMED = D <= 80 ? 64 : 32;
template <int D> constexpr int STREAMED_KEYS = FILLS_SHARED<D> ? 16 : STREAMED<D>;
// The dk and dv of the widest heads do not fit in a warp's registers. So two warps take the same keys, each computes
// their scores, and each keeps half of the channels.
template <int D> constexpr int PARTS = D == MAX_TILED_HEAD ? 2 : 1;
template <int D> constexpr int OWNED_KEYS = OWNED / PARTS<D>;

template <class T, int D> struct QueryShared {
    Row<T, D> q[OWNED];
    Row<T, V_WIDTH<D>> d_out[OWNED];
    KeyStages<T, D, STREAMED_KEYS<D>> keys;
};

template <class T, int D, bool CAPPED>
__global__ void __launch_bounds__(THREADS)
    mma_query_gradients(const Args a, const TileOrder order, const StatsBuffer stats, const ColumnKeys *all_columns) {
    constexpr int KEYS = STREAMED_KEYS<D>;
    auto &shared = *ptx::dynamic_smem<QueryShared<T, D>>();
    const TileOrder::Pair pair = order[blockIdx.x];
    const int head = pair.head, first = (order.tiles - 1 - pair.tile) * OWNED, row = threadIdx.x / WARP * 16;
    copy_tile<THREADS>(shared.q, query_head<T>(a, a.q, head), first, a.queries, a.qk_size);
    copy_tile<THREADS>(shared.d_out, query_head<T>(a, dense(a, a.d_out), head), first, a.queries, a.v_size);

    const Mask mask = Mask::of(a.ranges.lo, a.ranges.hi, first + row, a.queries);
    const QueryRows rows = QueryRows::of(stats, head, first + row);
    float dq[1][D / 2] = {};
    auto add_keys = [&](int key, const Row<T, D> *k, const Row<T, V_WIDTH<D>> *v, const ColumnKeys *columns) {
        if (!__any_sync(ALL_LANES, mask.overlaps(key, key + KEYS)))
            return;
        float scores[1][KEYS / 2] = {}, dp[1][KEYS / 2] = {};
        warp_gemm_nt(scores, shared.q + row, k);
        warp_gemm_nt(dp, shared.d_out + row, v);
        const CapSlopes<KEYS / 2, CAPPED> cap(a, scores[0]);
        mask.apply(scores[0], key);
        rows.scores_to_probabilities<CAPPED>(a, scores[0]);
        rows.score_gradients(a, scores[0], dp[0], columns, cap);
        warp_gemm(dq, dp, k);
    };
    shared.keys.template for_each<THREADS>(a, all_columns, head / a.heads_per_group, a.ranges.lo[first],
                                           a.ranges.hi[min(first + OWNED, a.queries) - 1], add_keys);
    store_rows(query_head<T>(a, a.dq, head), first + row, a.queries, a.qk_size, dq[0], a.scale);
}

template <class T, int D> struct KeyShared : Staged<QueryStats, STREAMED<D> / QueryStats::QUERIES, FILLS_SHARED<D>> {
    Row<T, D> k[OWNED_KEYS<D>], q[2][STREAMED<D>];
    Row<T, V_WIDTH<D>> v[OWNED_KEYS<D>], d_out[2][STREAMED<D>];
};

// Without a minimum (0), ptxas gives heads of 64 a few registers too many for three blocks on an SM.
template <class T, int D, bool CAPPED>
__global__ void __launch_bounds__(THREADS, D == 64 && !CAPPED ? 3 : 0)
    mma_key_gradients(const Args a, const TileOrder order, const StatsBuffer stats) {
    constexpr int QUERIES = STREAMED<D>, KEYS = OWNED_KEYS<D>;
    auto &shared = *ptx::dynamic_smem<KeyShared<T, D>>();
    const TileOrder::Pair pair = order[blockIdx.x];
    const int group = pair.head, first = pair.tile * KEYS, row = threadIdx.x / WARP / PARTS<D> * 16;
    const int channel = threadIdx.x / WARP % PARTS<D> * (D / PARTS<D>);
    copy_tile<THREADS>(shared.k, key_head<T>(a.k, group), first, a.keys, a.qk_size);
    copy_tile<THREADS>(shared.v, key_head<T>(a.v, group), first, a.keys, a.v_size);

    // The steps go through the tiles of queries once for each head of the group.
    const int first_tile = a.ranges.query_lo[first] / QUERIES, end = a.ranges.query_hi[min(first + KEYS, a.keys) - 1];
    const int tiles = (end + QUERIES - 1) / QUERIES - first_tile;
    auto query_of = [&](int step) { return (first_tile + step % tiles) * QUERIES; };
    auto head_of = [&](int step) { return group * a.heads_per_group + step / tiles; };
    auto copy = [&](int step, int stage) {
        const int head = head_of(step), query = query_of(step);
        copy_tile<THREADS>(shared.q[stage], query_head<T>(a, a.q, head), query, end, a.qk_size);
        copy_tile<THREADS>(shared.d_out[stage], query_head<T>(a, dense(a, a.d_out), head), query, end, a.v_size);
        if constexpr (!FILLS_SHARED<D>)
            if (const int byte = 16 * threadIdx.x; byte < int(sizeof shared.staged[0]))
                ptx::cp_async(reinterpret_cast<char *>(shared.staged[stage]) + byte,
                              reinterpret_cast<const char *>(stats.of(head, query)) + byte);
    };

    const Mask mask = Mask::of(a.ranges.query_lo, a.ranges.query_hi, first + row, a.keys);
    const KeyDropout dropout = KeyDropout::of(a, first + row);
    float dk[1][D / PARTS<D> / 2] = {}, dv[1][V_WIDTH<D> / PARTS<D> / 2] = {};
    double_buffered(tiles * a.heads_per_group, copy, [&](int step, int stage) {
        const int query = query_of(step);
        if (!__any_sync(ALL_LANES, mask.overlaps(query, query + QUERIES)))
            return;
        const QueryStats *tile_stats;
        if constexpr (FILLS_SHARED<D>)
            tile_stats = stats.of(head_of(step), query);
        else
            tile_stats = shared.staged[stage];
        float p[1][QUERIES / 2] = {}, dp[1][QUERIES / 2] = {};
        warp_gemm_nt(p, shared.k + row, shared.q[stage]);
        warp_gemm_nt(dp, shared.v + row, shared.d_out[stage]);
        const CapSlopes<QUERIES / 2, CAPPED> cap(a, p[0]);
        mask.apply(p[0], query);
        scores_to_probabilities<CAPPED>(a, p[0], tile_stats, dropout);
        const ScoreGradients<T, QUERIES / 2> operands(a, p[0], dp[0], tile_stats, cap);
        warp_gemm(dv, &operands.kept, shared.d_out[stage], channel);
        warp_gemm(dk, &operands.d_scores, shared.q[stage], channel);
    });
    auto my_channels = [&](const mg_head_view &x) { return Matrix<T>{key_head<T>(x, group).data + channel, x.token}; };
    store_rows(my_channels(a.dk), first + row, a.keys, a.qk_size - channel, dk[0], a.scale);
    store_rows(my_channels(a.dv), first + row, a.keys, a.v_size - channel, dv[0], dropout_scale(a));
}

} // namespace

int mma_backward(const Args &a) {
    const StatsBuffer stats = preprocess_backward(a);
    const TileOrder queries = TileOrder::by_heads(a, head_count(a), OWNED);
    const ColumnKeys *columns;
    if (!stats.data || hash_columns(a, &columns) < 0)
        return -1;
    return with_mma_head(a, [&](auto type, auto width, auto capped) {
        using T = decltype(type);
        const TileOrder keys = TileOrder::keys_by_heads(a, a.groups, OWNED_KEYS<width>);
        if (launch("attention's dq", mma_query_gradients<T, width, capped>, queries.count(), THREADS,
                   sizeof(QueryShared<T, width>), a, queries, stats, columns) < 0)
            return -1;
        if (launch("attention's dk and dv", mma_key_gradients<T, width, capped>, keys.count(), THREADS,
                   sizeof(KeyShared<T, width>), a, keys, stats) < 0)
            return -1;
        return rotary_backward(a);
    });
}

} // namespace attention
