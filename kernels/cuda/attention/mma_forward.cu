// Flash attention's forward pass with mma.sync. A block takes 128 queries of one head, and loops over their keys with
// an online softmax. Each warp has 32 queries, so that every key read from shared memory serves two MMAs. With
// the widest heads, the registers hold the output of only half as many.
#include "mma.cuh"

namespace attention {
namespace {

constexpr int THREADS = 128;

struct alignas(16) Query {
    int lo, hi; // the query's key range
    uint64_t row_key;
};

template <class T, int D> struct Shared {
    static constexpr int KEYS = D <= 96 ? 64 : 32; // the most whose scores fit in the registers
    static constexpr int M = V_WIDTH<D> <= 128 ? 2 : 1, QUERIES = THREADS / WARP * 16 * M;
    Row<T, D> q[QUERIES];
    KeyStages<T, D, KEYS> keys;

    // Each Query is stored in the padding of its row of q. Wide heads leave no registers for it, and more shared memory
    // would leave no room for two blocks on an SM.
    DEVICE Query &query(int row) { return *reinterpret_cast<Query *>(q[row].channels + D); }
    DEVICE Mask mask(int first_row) {
        const Query &upper = query(first_row + lane_row()), &lower = query(first_row + lane_row() + 8);
        return {{upper.lo, lower.lo}, {upper.hi, lower.hi}};
    }
    DEVICE QueryDropout dropout(int first_row) {
        return {{query(first_row + lane_row()).row_key, query(first_row + lane_row() + 8).row_key}};
    }
};

template <class T, int D, bool CAPPED>
__global__ void __launch_bounds__(THREADS)
    mma_attention(const Args a, const TileOrder order, const ColumnKeys *all_columns) {
    constexpr int KEYS = Shared<T, D>::KEYS, QUERIES = Shared<T, D>::QUERIES, M = Shared<T, D>::M;
    auto &shared = *ptx::dynamic_smem<Shared<T, D>>();
    const TileOrder::Pair pair = order[blockIdx.x];
    const int head = pair.head, first = (order.tiles - 1 - pair.tile) * QUERIES, row = threadIdx.x / WARP * 16 * M;
    copy_tile<THREADS>(shared.q, query_head<T>(a, a.q, head), first, a.queries, a.qk_size);
    static_assert(THREADS >= QUERIES && sizeof(Query) == PACK * sizeof(T));
    const int query = first + threadIdx.x;
    if (THREADS == QUERIES || threadIdx.x < QUERIES)
        shared.query(threadIdx.x) =
            query < a.queries ? Query{a.ranges.lo[query], a.ranges.hi[query], row_key(a, head, query)} : Query{};

    OnlineSoftmax softmax[M];
    float out[M][V_WIDTH<D> / 2] = {};
    auto attend = [&](int key, const Row<T, D> *k, const Row<T, V_WIDTH<D>> *v, const ColumnKeys *columns) {
        bool overlaps = false;
#pragma unroll
        for (int m = 0; m < M; m++)
            overlaps = overlaps || shared.mask(row + 16 * m).overlaps(key, key + KEYS);
        if (!__any_sync(ALL_LANES, overlaps))
            return;
        float scores[M][KEYS / 2] = {};
        warp_gemm_nt(scores, shared.q + row, k);
#pragma unroll
        for (int m = 0; m < M; m++) {
            cap_scores<CAPPED>(a, scores[m]);
            shared.mask(row + 16 * m).apply(scores[m], key);
            softmax[m].update(scores[m], base_2_scale<CAPPED>(a));
            scale_rows(out[m], softmax[m].rescale);
            if (a.dropout.threshold)
                shared.dropout(row + 16 * m).drop(a, scores[m], columns);
        }
        warp_gemm(out, scores, v);
    };
    shared.keys.template for_each<THREADS>(a, all_columns, head / a.heads_per_group, a.ranges.lo[first],
                                           a.ranges.hi[min(first + QUERIES, a.queries) - 1], attend);
#pragma unroll
    for (int m = 0; m < M; m++)
        epilogue<T>(a, out[m], softmax[m], head, first + row + 16 * m);
}

} // namespace

int mma_forward(const Args &a) {
    const ColumnKeys *columns;
    return hash_columns(a, &columns) < 0 ? -1 : with_mma_head(a, [&](auto type, auto width, auto capped) {
        using T = decltype(type);
        const TileOrder order = TileOrder::by_heads(a, head_count(a), Shared<T, width>::QUERIES);
        return launch("attention", mma_attention<T, width, capped>, order.count(), THREADS, sizeof(Shared<T, width>), a,
                      order, columns);
    });
}

} // namespace attention
