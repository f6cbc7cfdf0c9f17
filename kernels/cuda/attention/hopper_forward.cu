// Flash attention's forward pass for Hopper. A tile is 128 queries of one head, 64 for each consumer, and a step is 128
// keys. The exponentials hide behind the products twice over: a consumer works on one step's softmax while its product
// of the last step's probabilities runs, and the two consumers take turns at starting products.
#include "hopper.cuh"

namespace attention {
namespace {

constexpr int QUERIES = 128, KEYS = 128, STAGES = 2;

struct Params {
    CUtensorMap q, k, v;
    Args a;
    TileOrder order;
    int *ticket;
    const ColumnKeys *columns; // NULL without dropout
};

template <class T, int D> struct Shared {
    Tile<T, D, QUERIES> q;
    Tile<T, D, KEYS> k[STAGES], v[STAGES];
    // They arrive with k, but are read after its buffer is released, so they go round twice as many buffers.
    ColumnKeys columns[2 * STAGES][KEYS];
    Ring<1> q_ring; // also guards `work`
    Ring<STAGES> k_ring, v_ring;
    Work work;
};

#ifdef MG_HOPPER_CODE

template <class T, int D> DEVICE void produce(const Params &params, Shared<T, D> &shared) {
    const Args &a = params.a;
    for (unsigned item = 0, use = 0;; item++) {
        const int number = atomicAdd(params.ticket, 1);
        if (number >= params.order.count()) {
            shared.q_ring.wait_until_empty(item);
            shared.work.steps = 0;
            shared.q_ring.fill_without_loads(item);
            return;
        }
        const TileOrder::Pair pair = params.order[number];
        const int first = (params.order.tiles - 1 - pair.tile) * QUERIES, group = pair.head / a.heads_per_group;
        const int first_key = a.ranges.lo[first];
        const int steps = (a.ranges.hi[min(first + QUERIES, a.queries) - 1] - first_key + KEYS - 1) / KEYS;
        auto load_k = [&](int step) {
            const int key = first_key + step * KEYS, column_bytes = params.columns ? sizeof shared.columns[0] : 0;
            shared.k_ring.wait_until_empty(use + step);
            uint64_t *arrived = shared.k_ring.fill(use + step, sizeof shared.k[0] + column_bytes);
            shared.k[(use + step) % STAGES].load(params.k, group, 0, key, arrived);
            if (column_bytes)
                ptx::bulk_load(shared.columns[(use + step) % (2 * STAGES)], params.columns + key, column_bytes,
                               arrived);
        };
        auto load_v = [&](int step) {
            shared.v_ring.wait_until_empty(use + step);
            shared.v[(use + step) % STAGES].load(params.v, group, 0, first_key + step * KEYS,
                                                 shared.v_ring.fill(use + step, sizeof shared.v[0]));
        };
        // In the order in which the buffers fall free.
        load_k(0);
        shared.q_ring.wait_until_empty(item);
        shared.work = {pair.head, first, first_key, steps};
        shared.q.load(params.q, group, pair.head % a.heads_per_group, first, shared.q_ring.fill(item, sizeof shared.q));
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            if (step + 1 < steps)
                load_k(step + 1);
            load_v(step);
        }
        use += steps;
    }
}

// The consumers pass one baton back and forth, through named barriers 1 and 2.
DEVICE void take_baton(int consumer) { ptx::barrier_sync(1 + consumer, CONSUMERS); }
DEVICE void pass_baton(int consumer) { ptx::barrier_arrive(2 - consumer, CONSUMERS); }

// `use` numbers the tile's first step.
template <class T, int D>
DEVICE void attend(const Args &a, Shared<T, D> &shared, const Work work, int warp, unsigned item, unsigned use) {
    const int consumer = warp / 4, first = work.first_owned + 16 * warp;
    const Visible visible = Visible::of(a.ranges.lo, a.ranges.hi, first, a.queries);
    const QueryDropout dropout = QueryDropout::of(a, work.head, first);
    Softmax softmax;
    float scores[KEYS / 2], out[D / 2] = {};
    uint32_t p[KEYS / 16][4];
    auto start_scores = [&](int step) {
        start_transposed_product(scores, shared.q, 64 * consumer, shared.k[(use + step) % STAGES]);
    };
    auto start_out = [&](int step) {
        shared.v_ring.wait_until_full(use + step);
        start_product(out, p, shared.v[(use + step) % STAGES]);
    };
    auto exponentiate = [&](int step) {
        shared.k_ring.release(use + step);
        if (step + 1 == work.steps)
            shared.q_ring.release(item);
        visible.mask(scores, work.first_streamed + step * KEYS);
        softmax.update(scores, a.scale * LOG2_E);
        dropout.drop(a, scores, shared.columns[(use + step) % (2 * STAGES)]);
    };

    shared.k_ring.wait_until_full(use);
    start_scores(0);
    ptx::wgmma_wait<0>(scores);
    exponentiate(0);
    to_operand<T>(p, scores);
#pragma unroll 1
    for (int step = 1; step < work.steps; step++) {
        shared.k_ring.wait_until_full(use + step);
        take_baton(consumer);
        start_scores(step);
        start_out(step - 1);
        pass_baton(consumer);
        ptx::wgmma_wait<1>(scores);
        exponentiate(step);
        ptx::wgmma_wait<0>(out, p, scores);
        shared.v_ring.release(use + step - 1);
        to_operand<T>(p, scores);
        scale_rows(out, softmax.decay);
    }
    start_out(work.steps - 1);
    ptx::wgmma_wait<0>(out);
    shared.v_ring.release(use + work.steps - 1);
    store_queries<T>(a, out, softmax, work.head, first);
}

template <class T, int D> DEVICE void consume(const Args &a, Shared<T, D> &shared, int warp) {
    if (warp / 4 == 1)
        pass_baton(1);
    for (unsigned item = 0, use = 0;; item++) {
        shared.q_ring.wait_until_full(item);
        const Work work = shared.work;
        if (!work.steps)
            break;
        attend(a, shared, work, warp, item, use);
        use += work.steps;
    }
    if (warp / 4 == 0)
        take_baton(0); // leaves no barrier half reached
}

#endif

template <class T, int D>
__global__ void __launch_bounds__(HOPPER_THREADS, 1) hopper_attention(const __grid_constant__ Params params) {
#ifdef MG_HOPPER_CODE
    auto &shared = *ptx::dynamic_smem<Shared<T, D>>();
    if (threadIdx.x == 0) {
        shared.q_ring.init(CONSUMER_WARPS);
        shared.k_ring.init(CONSUMER_WARPS);
        shared.v_ring.init(CONSUMER_WARPS);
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
        consume(params.a, shared, warp - 4);
    }
#endif
}

} // namespace

int hopper_forward(const Args &a, int blocks) {
    Params params = {{}, {}, {}, a, TileOrder::by_heads(a, head_count(a), QUERIES), new_counters(1)};
    if (!params.ticket || hash_columns(a, &params.columns) < 0)
        return -1;
    if (map_heads(&params.q, a, a.q, a.heads_per_group, a.queries, QUERIES) < 0 ||
        map_heads(&params.k, a, a.k, 1, a.keys, KEYS) < 0 || map_heads(&params.v, a, a.v, 1, a.keys, KEYS) < 0)
        return REFUSED;
    return with_hopper_head(a, [&](auto type, auto width) {
        using T = decltype(type);
        return launch_hopper("Hopper attention", hopper_attention<T, width>, std::min(blocks, params.order.count()),
                             sizeof(Shared<T, width>), params);
    });
}

} // namespace attention
