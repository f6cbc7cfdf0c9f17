// Flash attention's forward pass for Hopper. A tile is 128 queries of one head, 64 for each consumer, and a step is 128
// keys, or 64 with the widest heads. The softmax overlaps the GEMMs in two ways. Within a warpgroup, one step's softmax
// runs during the previous step's P V GEMM. Between the two warpgroups, ping-pong scheduling makes them start their
// GEMMs alternately.
#include "hopper.cuh"

namespace attention {
namespace {

constexpr int QUERIES = 128, STAGES = 2;

struct Params {
    CUtensorMap q, k, v;
    Args a;
    TileOrder order;
    int *tile_counter;
    const ColumnKeys *columns; // NULL without dropout
};

template <class T, int D> struct Shared {
    static constexpr int KEYS = D == MAX_TILED_HEAD ? 64 : 128; // the most that fit in shared memory
    Tile<T, D, QUERIES> q;
    Tile<T, D, KEYS> k[STAGES];
    Tile<T, V_WIDTH<D>, KEYS> v[STAGES];
    // These arrive with k but are read after k's stage is released, so they have twice as many stages.
    ColumnKeys columns[2 * STAGES][KEYS];
    Pipeline<1> q_pipeline; // also guards `work`
    Pipeline<STAGES> k_pipeline, v_pipeline;
    WorkTile work;
};

#ifdef MG_HOPPER_CODE

template <class T, int D> DEVICE void produce(const Params &params, Shared<T, D> &shared) {
    constexpr int KEYS = Shared<T, D>::KEYS;
    const Args &a = params.a;
    for (unsigned tile_iter = 0, iter = 0;; tile_iter++) {
        const int number = atomicAdd(params.tile_counter, 1);
        if (number >= params.order.count()) {
            shared.q_pipeline.producer_acquire(tile_iter);
            shared.work.steps = 0;
            shared.q_pipeline.producer_commit(tile_iter);
            return;
        }
        const TileOrder::Pair pair = params.order[number];
        const int first = (params.order.tiles - 1 - pair.tile) * QUERIES, group = pair.head / a.heads_per_group;
        const int first_key = a.ranges.lo[first];
        const int steps = (a.ranges.hi[min(first + QUERIES, a.queries) - 1] - first_key + KEYS - 1) / KEYS;
        auto load_k = [&](int step) {
            const int key = first_key + step * KEYS, column_bytes = params.columns ? sizeof shared.columns[0] : 0;
            shared.k_pipeline.producer_acquire(iter + step);
            uint64_t *arrived = shared.k_pipeline.producer_expect_bytes(iter + step, sizeof shared.k[0] + column_bytes);
            shared.k[(iter + step) % STAGES].load(params.k, group, 0, key, arrived);
            if (column_bytes)
                ptx::bulk_load(shared.columns[(iter + step) % (2 * STAGES)], params.columns + key, column_bytes,
                               arrived);
        };
        auto load_v = [&](int step) {
            shared.v_pipeline.producer_acquire(iter + step);
            shared.v[(iter + step) % STAGES].load(
                params.v, group, 0, first_key + step * KEYS,
                shared.v_pipeline.producer_expect_bytes(iter + step, sizeof shared.v[0]));
        };
        // The loads are issued in the order in which their buffers are released.
        load_k(0);
        shared.q_pipeline.producer_acquire(tile_iter);
        shared.work = {pair.head, first, first_key, steps};
        shared.q.load(params.q, group, pair.head % a.heads_per_group, first,
                      shared.q_pipeline.producer_expect_bytes(tile_iter, sizeof shared.q));
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            if (step + 1 < steps)
                load_k(step + 1);
            load_v(step);
        }
        iter += steps;
    }
}

// Ping-pong scheduling of the two consumers, through named barriers 1 and 2.
DEVICE void pingpong_wait(int consumer) { ptx::barrier_sync(1 + consumer, CONSUMERS); }
DEVICE void pingpong_signal(int consumer) { ptx::barrier_arrive(2 - consumer, CONSUMERS); }

// `iter` is the pipeline iteration of the tile's first step.
template <bool CAPPED, class T, int D>
DEVICE void attend(const Args &a, Shared<T, D> &shared, const WorkTile work, int warp, unsigned tile_iter,
                   unsigned iter) {
    constexpr int KEYS = Shared<T, D>::KEYS;
    const int consumer = warp / 4, first = work.first_owned + 16 * warp;
    const Mask mask = Mask::of(a.ranges.lo, a.ranges.hi, first, a.queries);
    const QueryDropout dropout = QueryDropout::of(a, work.head, first);
    OnlineSoftmax softmax;
    float scores[KEYS / 2], out[V_WIDTH<D> / 2] = {};
    uint32_t p[KEYS / 16][4];
    auto start_scores = [&](int step) {
        start_gemm_nt(scores, shared.q, 64 * consumer, shared.k[(iter + step) % STAGES]);
    };
    auto start_out = [&](int step) {
        shared.v_pipeline.consumer_wait(iter + step);
        start_gemm(out, p, shared.v[(iter + step) % STAGES]);
    };
    auto exponentiate = [&](int step) {
        shared.k_pipeline.consumer_release(iter + step);
        if (step + 1 == work.steps)
            shared.q_pipeline.consumer_release(tile_iter);
        cap_scores<CAPPED>(a, scores);
        mask.apply(scores, work.first_streamed + step * KEYS);
        softmax.update(scores, base_2_scale<CAPPED>(a));
        dropout.drop(a, scores, shared.columns[(iter + step) % (2 * STAGES)]);
    };

    shared.k_pipeline.consumer_wait(iter);
    start_scores(0);
    ptx::wgmma_wait<0>(scores);
    exponentiate(0);
    to_operand<T>(p, scores);
#pragma unroll 1
    for (int step = 1; step < work.steps; step++) {
        shared.k_pipeline.consumer_wait(iter + step);
        pingpong_wait(consumer);
        start_scores(step);
        start_out(step - 1);
        pingpong_signal(consumer);
        ptx::wgmma_wait<1>(scores);
        exponentiate(step);
        ptx::wgmma_wait<0>(out, p, scores);
        shared.v_pipeline.consumer_release(iter + step - 1);
        to_operand<T>(p, scores);
        scale_rows(out, softmax.rescale);
    }
    start_out(work.steps - 1);
    ptx::wgmma_wait<0>(out);
    shared.v_pipeline.consumer_release(iter + work.steps - 1);
    epilogue<T>(a, out, softmax, work.head, first);
}

template <bool CAPPED, class T, int D> DEVICE void consume(const Args &a, Shared<T, D> &shared, int warp) {
    if (warp / 4 == 1)
        pingpong_signal(1);
    for (unsigned tile_iter = 0, iter = 0;; tile_iter++) {
        shared.q_pipeline.consumer_wait(tile_iter);
        const WorkTile work = shared.work;
        if (!work.steps)
            break;
        attend<CAPPED>(a, shared, work, warp, tile_iter, iter);
        iter += work.steps;
    }
    if (warp / 4 == 0)
        pingpong_wait(0); // consumes the last signal, so that no barrier is left pending
}

#endif

template <class T, int D, bool CAPPED>
__global__ void __launch_bounds__(HOPPER_THREADS, 1) hopper_attention(const __grid_constant__ Params params) {
#ifdef MG_HOPPER_CODE
    auto &shared = *ptx::dynamic_smem<Shared<T, D>>();
    if (threadIdx.x == 0) {
        shared.q_pipeline.init(CONSUMER_WARPS);
        shared.k_pipeline.init(CONSUMER_WARPS);
        shared.v_pipeline.init(CONSUMER_WARPS);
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
        consume<CAPPED>(params.a, shared, warp - 4);
    }
#endif
}

} // namespace

int hopper_forward(const Args &a, int blocks) {
    Params params = {{}, {}, {}, a, TileOrder::by_heads(a, head_count(a), QUERIES), zeroed_counters(1)};
    if (!params.tile_counter || hash_columns(a, &params.columns) < 0)
        return -1;
    return with_head_and_cap<64, 128, LATENT_QK, MAX_TILED_HEAD>(a, [&](auto type, auto width, auto capped) {
        using T = decltype(type);
        constexpr int KEYS = Shared<T, width>::KEYS;
        if (map_heads(&params.q, a, a.q, a.heads_per_group, a.qk_size, a.queries, QUERIES) < 0 ||
            map_heads(&params.k, a, a.k, 1, a.qk_size, a.keys, KEYS) < 0 ||
            map_heads(&params.v, a, a.v, 1, a.v_size, a.keys, KEYS) < 0)
            return LAUNCH_REJECTED;
        return launch_hopper("Hopper attention", hopper_attention<T, width, capped>,
                             std::min(blocks, params.order.count()), sizeof(Shared<T, width>), params);
    });
}

} // namespace attention
