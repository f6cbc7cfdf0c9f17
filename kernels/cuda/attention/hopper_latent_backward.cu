// Flash attention's backward pass for Hopper, for query and key heads of 192 with values of 128, as in multi-latent
// attention. Their dk and dv leave no registers for a partial dq. So there are two kernels and seven GEMMs, as with
// mma.sync: a tile is either 128 queries, for dq, or 128 keys, for dk and dv. Each consumer has 64 of them, and the
// tokens of the other side are streamed past. Each gradient is summed by one warp, and no block waits for another.
#include "hopper.cuh"

namespace attention {
namespace {

constexpr int OWNED = 128, QK = LATENT_QK, V = V_WIDTH<QK>;

// Each side has a tensor of QK channels, which is q or k, and one of V channels, which is d_out or v.
struct Side {
    CUtensorMap qk, v;
};

struct Params {
    Side owned, streamed;
    Args a;
    TileOrder order;
    StatsBuffer stats;
    int *tile_counter;
    const ColumnKeys *columns; // NULL without dropout
};

template <class T, int ROWS> struct SideTiles {
    Tile<T, QK, ROWS> qk;
    Tile<T, V, ROWS> v;

    DEVICE void load(const Side &side, int group, int head, int token, uint64_t *arrived) {
        qk.load(side.qk, group, head, token, arrived);
        v.load(side.v, group, head, token, arrived);
    }
};

template <class T, bool OWNS_KEYS> struct Shared {
    // A step takes the most tokens whose scores fit in the registers.
    static constexpr int STREAMED = OWNS_KEYS ? QueryStats::QUERIES : 64, STAGES = OWNS_KEYS ? 4 : 3;
    SideTiles<T, OWNED> owned;
    SideTiles<T, STREAMED> streamed[STAGES];
    std::conditional_t<OWNS_KEYS, QueryStats, ColumnKeys[STREAMED]> per_token[STAGES];
    Pipeline<1> owned_pipeline; // also guards `work`
    Pipeline<STAGES> pipeline;
    WorkTile work; // for a tile of keys, `head` is their group, and the steps repeat for each of its query heads
};

#ifdef MG_HOPPER_CODE

template <bool OWNS_KEYS, int STREAMED> DEVICE WorkTile work_tile(const Params &params, int number) {
    const mg_key_ranges &ranges = params.a.ranges;
    const TileOrder::Pair pair = params.order[number];
    const int first = (OWNS_KEYS ? pair.tile : params.order.tiles - 1 - pair.tile) * OWNED;
    const int last = min(first + OWNED, OWNS_KEYS ? params.a.keys : params.a.queries) - 1;
    const int lo = OWNS_KEYS ? ranges.query_lo[first] / STREAMED * STREAMED : ranges.lo[first];
    return {pair.head, first, lo, ((OWNS_KEYS ? ranges.query_hi : ranges.hi)[last] - lo + STREAMED - 1) / STREAMED};
}

template <class T, bool OWNS_KEYS> DEVICE void produce(const Params &params, Shared<T, OWNS_KEYS> &shared) {
    constexpr int STREAMED = Shared<T, OWNS_KEYS>::STREAMED, STAGES = Shared<T, OWNS_KEYS>::STAGES;
    const int heads_per_group = params.a.heads_per_group;
    for (unsigned tile_iter = 0, iter = 0;; tile_iter++) {
        const int number = atomicAdd(params.tile_counter, 1);
        const bool exists = number < params.order.count();
        const WorkTile work = exists ? work_tile<OWNS_KEYS, STREAMED>(params, number) : WorkTile{};
        shared.owned_pipeline.producer_acquire(tile_iter);
        shared.work = work;
        if (!exists) {
            shared.owned_pipeline.producer_commit(tile_iter);
            return;
        }
        const int group = OWNS_KEYS ? work.head : work.head / heads_per_group;
        shared.owned.load(params.owned, group, OWNS_KEYS ? 0 : work.head % heads_per_group, work.first_owned,
                          shared.owned_pipeline.producer_expect_bytes(tile_iter, sizeof shared.owned));
        const int per_token_bytes = OWNS_KEYS || params.columns ? sizeof shared.per_token[0] : 0;
#pragma unroll 1
        for (int head = 0; head < (OWNS_KEYS ? heads_per_group : 1); head++) {
#pragma unroll 1
            for (int step = 0; step < work.steps; step++, iter++) {
                const int stage = iter % STAGES, token = work.first_streamed + step * STREAMED;
                shared.pipeline.producer_acquire(iter);
                uint64_t *arrived =
                    shared.pipeline.producer_expect_bytes(iter, sizeof shared.streamed[0] + per_token_bytes);
                shared.streamed[stage].load(params.streamed, group, head, token, arrived);
                if constexpr (OWNS_KEYS)
                    ptx::bulk_load(&shared.per_token[stage], params.stats.of(group * heads_per_group + head, token),
                                   per_token_bytes, arrived);
                else if (per_token_bytes)
                    ptx::bulk_load(shared.per_token[stage], params.columns + token, per_token_bytes, arrived);
            }
        }
    }
}

// Waits for a step's tokens, and starts its scores and then dp, as two groups of wgmmas. Returns the stage.
template <class T, bool OWNS_KEYS, int R>
DEVICE int start_step(Shared<T, OWNS_KEYS> &shared, unsigned iter, int warp, float (&scores)[R], float (&dp)[R]) {
    const int stage = iter % shared.STAGES;
    shared.pipeline.consumer_wait(iter);
    start_gemm_nt(scores, shared.owned.qk, warp / 4 * 64, shared.streamed[stage].qk);
    start_gemm_nt(dp, shared.owned.v, warp / 4 * 64, shared.streamed[stage].v);
    return stage;
}

template <class T>
DEVICE void run_tile(const Params &params, Shared<T, false> &shared, WorkTile work, int warp, unsigned tile_iter,
                     unsigned &iter) {
    constexpr int KEYS = Shared<T, false>::STREAMED;
    const Args &a = params.a;
    const int first = work.first_owned + 16 * warp;
    const Mask mask = Mask::of(a.ranges.lo, a.ranges.hi, first, a.queries);
    const QueryRows rows = QueryRows::of(params.stats, work.head, first);
    float dq[QK / 2] = {};
#pragma unroll 1
    for (int step = 0; step < work.steps; step++, iter++) {
        float p[KEYS / 2], dp[KEYS / 2];
        uint32_t d_scores[KEYS / 16][4];
        const int stage = start_step(shared, iter, warp, p, dp);
        ptx::wgmma_wait<1>(p);
        mask.apply(p, work.first_streamed + step * KEYS);
        rows.scores_to_probabilities(a, p);
        ptx::wgmma_wait<0>(dp, p);
        rows.score_gradients(a, p, dp, shared.per_token[stage]);
        to_operand<T>(d_scores, dp);
        start_gemm(dq, d_scores, shared.streamed[stage].qk);
        ptx::wgmma_wait<0>(dq, d_scores);
        shared.pipeline.consumer_release(iter);
    }
    shared.owned_pipeline.consumer_release(tile_iter);
    store_rows(query_head<T>(a, a.dq, work.head), first, a.queries, a.qk_size, dq, a.scale);
}

template <class T>
DEVICE void run_tile(const Params &params, Shared<T, true> &shared, WorkTile work, int warp, unsigned tile_iter,
                     unsigned &iter) {
    constexpr int QUERIES = Shared<T, true>::STREAMED;
    const Args &a = params.a;
    const int first = work.first_owned + 16 * warp;
    const Mask mask = Mask::of(a.ranges.query_lo, a.ranges.query_hi, first, a.keys);
    const KeyDropout dropout = KeyDropout::of(a, first);
    float dk[QK / 2] = {}, dv[V / 2] = {};
#pragma unroll 1
    for (int left = a.heads_per_group * work.steps, step = 0; left; left--, iter++) {
        float p[QUERIES / 2], dp[QUERIES / 2]; // transposed
        const int stage = start_step(shared, iter, warp, p, dp);
        ptx::wgmma_wait<1>(p);
        mask.apply(p, work.first_streamed + step * QUERIES);
        scores_to_probabilities(a, p, &shared.per_token[stage], dropout);
        ptx::wgmma_wait<0>(dp, p);
        ScoreGradients<T, QUERIES / 2> operands(a, p, dp, &shared.per_token[stage]);
        start_gemm(dv, operands.kept, shared.streamed[stage].v);
        start_gemm(dk, operands.d_scores, shared.streamed[stage].qk);
        ptx::wgmma_wait<0>(dv, dk, operands.kept, operands.d_scores);
        shared.pipeline.consumer_release(iter);
        step = step + 1 < work.steps ? step + 1 : 0;
    }
    shared.owned_pipeline.consumer_release(tile_iter);
    store_rows(key_head<T>(a.dk, work.head), first, a.keys, a.qk_size, dk, a.scale);
    store_rows(key_head<T>(a.dv, work.head), first, a.keys, a.v_size, dv, dropout_scale(a));
}

#endif

template <class T, bool OWNS_KEYS>
__global__ void __launch_bounds__(HOPPER_THREADS, 1) hopper_latent_gradients(const __grid_constant__ Params params) {
#ifdef MG_HOPPER_CODE
    auto &shared = *ptx::dynamic_smem<Shared<T, OWNS_KEYS>>();
    if (threadIdx.x == 0) {
        shared.owned_pipeline.init(CONSUMER_WARPS);
        shared.pipeline.init(CONSUMER_WARPS);
        ptx::fence_proxy_async();
    }
    __syncthreads();
    const int warp = warp_number();
    if (warp < 4) {
        ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp == 0 && ptx::elect_one())
            produce(params, shared);
    } else {
        ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
        for (unsigned tile_iter = 0, iter = 0;; tile_iter++) {
            shared.owned_pipeline.consumer_wait(tile_iter);
            if (!shared.work.steps)
                return;
            run_tile(params, shared, shared.work, warp - 4, tile_iter, iter);
        }
    }
#endif
}

template <class T, bool OWNS_KEYS> int run(const char *name, Params params, int blocks) {
    const Args &a = params.a;
    constexpr int STREAMED = Shared<T, OWNS_KEYS>::STREAMED;
    constexpr int QUERIES = OWNS_KEYS ? STREAMED : OWNED, KEYS = OWNS_KEYS ? OWNED : STREAMED;
    Side &queries = OWNS_KEYS ? params.streamed : params.owned, &keys = OWNS_KEYS ? params.owned : params.streamed;
    if (map_heads(&queries.qk, a, a.q, a.heads_per_group, a.qk_size, a.queries, QUERIES) < 0 ||
        map_heads(&queries.v, a, dense(a, a.d_out), a.heads_per_group, a.v_size, a.queries, QUERIES) < 0 ||
        map_heads(&keys.qk, a, a.k, 1, a.qk_size, a.keys, KEYS) < 0 ||
        map_heads(&keys.v, a, a.v, 1, a.v_size, a.keys, KEYS) < 0)
        return LAUNCH_REJECTED;
    return launch_hopper(name, hopper_latent_gradients<T, OWNS_KEYS>, std::min(blocks, params.order.count()),
                         sizeof(Shared<T, OWNS_KEYS>), params);
}

} // namespace

int hopper_latent_backward(const Args &a, int blocks) {
    Params params = {{}, {}, a, TileOrder::by_heads(a, head_count(a), OWNED), preprocess_backward(a)};
    if (!params.stats.data || !(params.tile_counter = zeroed_counters(2)) || hash_columns(a, &params.columns) < 0)
        return -1;
    return with_head<QK>(a, [&](auto type, auto) {
        using T = decltype(type);
        if (run<T, false>("Hopper attention's dq", params, blocks) < 0)
            return LAUNCH_REJECTED;
        params.order = TileOrder::keys_by_heads(a, a.groups, OWNED);
        params.tile_counter++;
        return run<T, true>("Hopper attention's dk and dv", params, blocks) < 0 ? LAUNCH_REJECTED : rotary_backward(a);
    });
}

} // namespace attention
