// Flash attention's backward pass for Hopper, in five products. A tile is 128 keys under one query head, 64 for each
// consumer, which keeps their dk and dv in registers. A step is a tile of queries, and yields a share of their dq.
//
// Partials are added to an fp32 buffer in the order of their keys: a counter for each tile of queries says whose turn
// it is. A tile waits only for earlier keys of its head. Those have smaller tickets, so a running block holds them, and
// the smallest unfinished ticket never waits. Steps go from the last queries to the first: under a causal mask the
// tiles then follow each other down the same queries, longest first, and TileOrder starts them far enough apart
// that a turn has usually come. The last turn runs the other way: the sum so far is loaded while the step runs, and the
// consumers add their share, round it and store dq.
#include <stdlib.h>

#include "hopper_rotary.cuh"

namespace attention {
namespace {

constexpr int KEYS = 128, STAGES = 2;
constexpr int ADDERS = 2; // threads that take the shares in turn, so that each has two steps for its trips to memory
// A share of dq is two blocks of 64 x 64, one for each consumer: side by side, or for narrow heads one over the other.
template <int D> constexpr int QUERIES = 2 * 64 * 64 / D;

// In the order of the consumers' accumulators.
struct Share {
    float4 values[8][CONSUMERS];
};

struct Params {
    CUtensorMap q, k, v, d_out;
    Args a;
    mg_head_view dk, dv; // for each query head
    TileOrder order;
    Notes notes;
    int query_tiles;
    int *ticket, *turns; // turns and sums are [heads, query_tiles]
    Share *sums;
};

struct KeyWork : Work {
    int early_steps; // these come first; in the others the tile has the last turn
};

template <class T, int D> struct Shared {
    Tile<T, D, KEYS> k, v;
    Tile<T, D, QUERIES<D>> q[STAGES], d_out[STAGES];
    Tile<T, QUERIES<D>, KEYS> d_scores[2]; // two, so that a step needs only one barrier
    Share share;                           // or, for a last turn, the sum of the earlier shares
    QueryNotes notes[STAGES][QUERIES<D> / QueryNotes::QUERIES];
    KeyDropout dropout[CONSUMERS]; // each thread's own, for want of registers
    Ring<1> key_ring;              // also guards `work`
    Ring<STAGES> query_ring;
    uint64_t share_full[ADDERS], share_empty;
    uint64_t sum_full[ADDERS]; // has a phase for every use, though only last turns wait for it
    bool has_sum;              // false if the last turn is also the first; guarded by sum_full
    KeyWork work;
};

#ifdef MG_HOPPER_CODE

template <int D> DEVICE int query_of(const Work &work, int step) { return work.first_streamed - step * QUERIES<D>; }

template <class T, int D> DEVICE void produce(const Params &params, Shared<T, D> &shared) {
    const Args &a = params.a;
    for (unsigned item = 0, use = 0;; item++) {
        const int number = atomicAdd(params.ticket, 1);
        if (number >= params.order.count()) {
            shared.key_ring.wait_until_empty(item);
            shared.work.steps = 0;
            shared.key_ring.fill_without_loads(item);
            return;
        }
        const TileOrder::Pair pair = params.order[number];
        const int first = pair.tile * KEYS,
                  last_tile = (a.ranges.query_hi[min(first + KEYS, a.keys) - 1] - 1) / QUERIES<D>;
        auto steps_down_to = [&](int key) { return last_tile + 1 - a.ranges.query_lo[key] / QUERIES<D>; };
        const KeyWork work = {{pair.head, first, last_tile * QUERIES<D>, steps_down_to(first)},
                              first + KEYS < a.keys ? steps_down_to(first + KEYS) : 0};
        const int group = work.head / a.heads_per_group, head = work.head % a.heads_per_group;
#pragma unroll 1
        for (int step = 0; step < work.steps; step++, use++) {
            const int stage = use % STAGES, query = query_of<D>(work, step);
            shared.query_ring.wait_until_empty(use);
            uint64_t *arrived = shared.query_ring.fill(use, 2 * sizeof shared.q[0] + sizeof shared.notes[0]);
            shared.q[stage].load(params.q, group, head, query, arrived);
            shared.d_out[stage].load(params.d_out, group, head, query, arrived);
            ptx::bulk_load(shared.notes[stage], params.notes.of(work.head, query), sizeof shared.notes[0], arrived);
            if (step == 0) { // the keys' buffers fall free a step later than the queries'
                shared.key_ring.wait_until_empty(item);
                shared.work = work;
                arrived = shared.key_ring.fill(item, 2 * sizeof shared.k);
                shared.k.load(params.k, group, 0, first, arrived);
                shared.v.load(params.v, group, 0, first, arrived);
            }
        }
    }
}

// The fences order the bulk copies, which go through another proxy, with the counter.
DEVICE void wait_for_turn(const int *counter, int turn) {
    poll([&] { return load_acquire(counter) == turn; });
    ptx::fence_proxy_async_global();
}
DEVICE void end_turn(int *counter, int turn) {
    ptx::bulk_wait<0>();
    ptx::fence_proxy_async_global();
    store_release(counter, turn + 1);
}

// Lends the consumers the sum of the earlier shares, in the buffer of this use's share.
template <class T, int D> DEVICE void lend_sum(Shared<T, D> &shared, const Share *sum, unsigned use) {
    static_assert(ADDERS == 2, "this thread must have ended the phase of share_empty before the one that it waits for");
    wait_for_phase(&shared.share_empty, ~use & 1);
    shared.has_sum = sum;
    if (sum) {
        ptx::mbarrier_arrive_expect_tx(&shared.sum_full[use % ADDERS], sizeof(Share));
        ptx::bulk_load(&shared.share, sum, sizeof(Share), &shared.sum_full[use % ADDERS]);
    } else {
        ptx::mbarrier_arrive(&shared.sum_full[use % ADDERS]);
    }
    wait_for_phase(&shared.share_full[use % ADDERS], use / ADDERS & 1);
    ptx::mbarrier_arrive(&shared.share_empty);
}

template <class T, int D> DEVICE void reduce_partials(const Params &params, Shared<T, D> &shared, unsigned adder) {
    for (unsigned item = 0, use = 0;; item++) {
        shared.key_ring.wait_until_full(item);
        const KeyWork work = shared.work;
        if (!work.steps)
            return;
        ptx::mbarrier_arrive(shared.key_ring.empty);
#pragma unroll 1
        for (int step = 0; step < work.steps; step++, use++) {
            if (use % ADDERS != adder)
                continue;
            const int query = query_of<D>(work, step), at = work.head * params.query_tiles + query / QUERIES<D>;
            const int turn = work.first_owned / KEYS - params.a.ranges.lo[query] / KEYS;
            wait_for_turn(params.turns + at, turn);
            if (step >= work.early_steps) {
                lend_sum(shared, turn ? params.sums + at : nullptr, use);
                continue;
            }
            ptx::mbarrier_arrive(&shared.sum_full[adder]);
            wait_for_phase(&shared.share_full[adder], use / ADDERS & 1);
            if (turn == 0) // so the sums need no zeroing
                ptx::bulk_store(params.sums + at, &shared.share, sizeof(Share));
            else
                ptx::bulk_reduce_add(&params.sums[at].values[0][0].x, &shared.share.values[0][0].x, sizeof(Share));
            ptx::bulk_commit();
            ptx::bulk_wait_read<0>();
            ptx::mbarrier_arrive(&shared.share_empty);
            end_turn(params.turns + at, turn);
        }
    }
}

// Writes a warp's 16 rows where a wgmma can read them.
template <class T, int D> DEVICE void publish(Tile<T, D, KEYS> &tile, int warp, const uint32_t (&x)[D / 16][4]) {
    const int row = 16 * warp + lane() % 16;
#pragma unroll
    for (int k = 0; k < D; k += 16) {
        const uint32_t offset = (row * PANEL + k % PANEL + lane() / 16 * 8) * sizeof(T);
        ptx::stmatrix(reinterpret_cast<char *>(tile.panels[k / PANEL]) + ptx::swizzled(ptx::Swizzle::B128, offset),
                      x[k / 16]);
    }
}

template <class T, int D> DEVICE void hand_over(Shared<T, D> &shared, const float (&dq)[32], unsigned use) {
    wait_for_phase(&shared.share_empty, ~use & 1);
#pragma unroll
    for (int i = 0; i < 32; i += 4)
        shared.share.values[i / 4][threadIdx.x - WARPGROUP] = float4{dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane() == 0)
        ptx::mbarrier_arrive(&shared.share_full[use % ADDERS]);
}

// The last turn: adds the sum that lend_sum has loaded.
template <class T, int D> DEVICE void add_sum(Shared<T, D> &shared, float (&dq)[32], unsigned use) {
    wait_for_phase(&shared.sum_full[use % ADDERS], use / ADDERS & 1);
    if (shared.has_sum) {
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
            const float4 four = shared.share.values[i / 4][threadIdx.x - WARPGROUP];
            dq[i] += four.x, dq[i + 1] += four.y, dq[i + 2] += four.z, dq[i + 3] += four.w;
        }
    }
    __syncwarp();
    if (lane() == 0)
        ptx::mbarrier_arrive(&shared.share_full[use % ADDERS]);
}

template <class T, int D>
DEVICE void store_dq(const Args &a, Matrix<T> to, int query, int warp, const float (&dq)[32]) {
    const int channel = D > 64 ? warp / 4 * 64 : 0;
    to.data += channel;
    store_rows(to, query + 16 * warp % QUERIES<D>, a.queries, a.qk_size - channel, dq, a.scale);
}

template <class T, int D> DEVICE void consume(const Params &params, Shared<T, D> &shared, int warp) {
    constexpr int N = QUERIES<D>;
    const Args &a = params.a;
    static_assert(Rotation<T, D>::ROWS == N);
    const int consumer = warp / 4;
    for (unsigned item = 0, use = 0;; item++) {
        shared.key_ring.wait_until_full(item);
        KeyWork work = shared.work;
        if (!work.steps)
            return;
        const Visible visible = Visible::of(a.ranges.query_lo, a.ranges.query_hi, work.first_owned + 16 * warp, a.keys);
        KeyDropout &dropout = shared.dropout[threadIdx.x - WARPGROUP];
        dropout = KeyDropout::of(a, work.first_owned + 16 * warp);
        float dk[D / 2] = {}, dv[D / 2] = {};
#pragma unroll 1
        for (int step = 0; step < work.steps; step++, use++) {
            const int stage = use % STAGES;
            float p[N / 2], dp[N / 2], dq[32]; // p and dp are transposed
            shared.query_ring.wait_until_full(use);
            start_transposed_product(p, shared.k, 64 * consumer, shared.q[stage]);
            start_transposed_product(dp, shared.v, 64 * consumer, shared.d_out[stage]);
            ptx::wgmma_wait<1>(p);
            visible.mask(p, query_of<D>(work, step));
            scores_to_probabilities(a, p, shared.notes[stage], dropout);
            ptx::wgmma_wait<0>(dp, p);
            ScoreGradients<T, N / 2> operands(a, p, dp, shared.notes[stage]);

            auto &all_d_scores = shared.d_scores[use % 2];
            publish(all_d_scores, warp, operands.d_scores);
            start_product(dv, operands.kept, shared.d_out[stage]);
            ptx::fence_proxy_async();
            ptx::barrier_sync(1, CONSUMERS);
            ptx::wgmma_fence(dq);
#pragma unroll
            for (int key = 0; key < KEYS; key += 16)
                ptx::wgmma_ss<T, ptx::Major::MN, ptx::Major::MN>(dq, all_d_scores.over_rows(key, N > 64 ? consumer : 0),
                                                                 shared.k.over_rows(key, D > 64 ? consumer : 0),
                                                                 key > 0);
            ptx::wgmma_commit();
            start_product(dk, operands.d_scores, shared.q[stage]);
            ptx::wgmma_wait<1>(dv, dq);
            work = shared.work; // reading it again frees its registers for the code above
            if (step + 1 == work.steps)
                shared.key_ring.release(item);
            if (step < work.early_steps) {
                hand_over(shared, dq, use);
                ptx::wgmma_wait<0>(dk);
                shared.query_ring.release(use);
                continue;
            }
            const Rotation<T, D> rotation(a, query_of<D>(work, step), threadIdx.x - WARPGROUP);
            const Matrix<T> to = query_head<T>(a, a.dq, work.head);
            add_sum(shared, dq, use);
            store_dq<T, D>(a, to, query_of<D>(work, step), warp, dq);
            ptx::wgmma_wait<0>(dk);
            shared.query_ring.release(use);
            rotation.apply(a, to);
        }
        const int first = work.first_owned + 16 * warp;
        store_rows(query_head<T>(a, params.dk, work.head), first, a.keys, a.qk_size, dk, a.scale);
        store_rows(query_head<T>(a, params.dv, work.head), first, a.keys, a.qk_size, dv, dropout_scale(a));
        if (a.heads_per_group == 1) {
#pragma unroll 1
            for (int key = work.first_owned; key < work.first_owned + KEYS; key += N)
                Rotation<T, D>(a, key, threadIdx.x - WARPGROUP).apply(a, key_head<T>(a.dk, work.head));
        }
    }
}

#endif

template <class T, int D>
__global__ void __launch_bounds__(HOPPER_THREADS, 1) hopper_gradients(const __grid_constant__ Params params) {
#ifdef MG_HOPPER_CODE
    auto &shared = *ptx::dynamic_smem<Shared<T, D>>();
    if (threadIdx.x == 0) {
        shared.key_ring.init(CONSUMER_WARPS + ADDERS);
        shared.query_ring.init(CONSUMER_WARPS);
        for (int adder = 0; adder < ADDERS; adder++) {
            ptx::mbarrier_init(&shared.share_full[adder], CONSUMER_WARPS);
            ptx::mbarrier_init(&shared.sum_full[adder], 1);
        }
        ptx::mbarrier_init(&shared.share_empty, 1);
        ptx::fence_proxy_async();
    }
    __syncthreads();
    const int warp = warp_number();
    if (warp < 4) {
        ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp == 0 && ptx::elect_one())
            produce(params, shared);
        else if (warp >= 1 && warp <= ADDERS && ptx::elect_one())
            reduce_partials(params, shared, warp - 1);
    } else {
        ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
        consume(params, shared, warp - 4);
    }
#endif
}

// Adds up what a group's heads gave to its dk (blockIdx.y = 0) or dv. `parts` is [2, keys, heads, head_size].
template <class T, int D>
__global__ void __launch_bounds__(CONSUMERS) sum_over_heads(const __grid_constant__ Args a, const T *parts) {
    constexpr int LANES = D / PACK, GAP = CONSUMERS / LANES, ROWS = Rotation<T, D>::ROWS;
    const int group = blockIdx.x % a.groups, first = blockIdx.x / a.groups * ROWS;
    const int key = first + threadIdx.x / LANES, channel = threadIdx.x % LANES * PACK;
    const Rotation<T, D> rotation(a, first, threadIdx.x);
    const int64_t pitch = int64_t(head_count(a)) * a.qk_size;
    parts += (int64_t(blockIdx.y) * a.keys + key) * pitch + int64_t(group) * a.heads_per_group * a.qk_size + channel;
    auto exists = [&](int row) { return key + row < a.keys && channel < a.qk_size; };
    float sums[ROWS / GAP][PACK] = {};
    for (int head = 0; head < a.heads_per_group; head++) {
#pragma unroll
        for (int row = 0; row < ROWS; row += GAP) {
            const Pack<T> part = exists(row) ? load<T>(parts, row * pitch + head * a.qk_size) : Pack<T>{};
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sums[row / GAP][i] += part[i];
        }
    }
    const Matrix<T> to = key_head<T>(blockIdx.y ? a.dv : a.dk, group);
#pragma unroll
    for (int row = 0; row < ROWS; row += GAP)
        if (exists(row))
            store<T>(to[key + row], channel, sums[row / GAP]);
    if (blockIdx.y == 0)
        rotation.apply(a, to);
}

// MEGAC_CUDA_ATTENTION_ORDER is there to time other orders, which all give the same bits: it is a section's megabytes,
// or "heads" for the forward pass's order. Returns 0 for that, and -1 on an error.
int section_megabytes() {
    const char *text = getenv("MEGAC_CUDA_ATTENTION_ORDER");
    if (!text || !*text)
        return TileOrder::SECTION_MEGABYTES;
    if (!strcmp(text, "heads"))
        return 0;
    char *end;
    const long size = strtol(text, &end, 10);
    if (*end || size < 1 || size > 1024)
        return core->fail(MG_EVALUE, "MEGAC_CUDA_ATTENTION_ORDER is '%s', expected heads, or 1 to 1024 megabytes",
                          text);
    return int(size);
}

template <class T, int D> int backward(const Args &a, int blocks) {
    const int tiles = int(mg_ceil_div(a.queries, QUERIES<D>)), shares = head_count(a) * tiles;
    const int megabytes = section_megabytes();
    if (megabytes < 0)
        return -1;
    const TileOrder order = megabytes ? TileOrder::by_sequences(a, head_count(a), KEYS, D, megabytes)
                                      : TileOrder::by_heads(a, head_count(a), KEYS);
    Params params = {{}, {}, {}, {}, a, a.dk, a.dv, order, take_notes(a), tiles};
    if (!params.notes.data || !(params.ticket = new_counters(1 + shares)) || !(params.sums = scratch<Share>(shares)))
        return -1;
    params.turns = params.ticket + 1;
    // The heads of a group are tiles of their own, which keeps the queries in use few enough for the cache.
    const int64_t part = int64_t(a.keys) * head_count(a) * a.qk_size;
    T *parts = nullptr;
    if (a.heads_per_group > 1) {
        if (!(parts = scratch<T>(2 * part)))
            return -1;
        params.dk = dense(a, parts);
        params.dv = dense(a, parts + part);
    }
    if (map_heads(&params.q, a, a.q, a.heads_per_group, a.queries, QUERIES<D>) < 0 ||
        map_heads(&params.d_out, a, dense(a, a.d_out), a.heads_per_group, a.queries, QUERIES<D>) < 0 ||
        map_heads(&params.k, a, a.k, 1, a.keys, KEYS) < 0 || map_heads(&params.v, a, a.v, 1, a.keys, KEYS) < 0 ||
        launch_hopper("Hopper attention's gradients", hopper_gradients<T, D>, std::min(blocks, params.order.count()),
                      sizeof(Shared<T, D>), params) < 0)
        return REFUSED;
    const dim3 grid(mg_ceil_div(a.keys, Rotation<T, D>::ROWS) * a.groups, 2);
    return parts ? launch("attention's dk and dv", sum_over_heads<T, D>, grid, CONSUMERS, 0, a, parts) : 0;
}

} // namespace

int hopper_backward(const Args &a, int blocks) {
    Args fused = a;
    if (!can_rotate_in_place(a))
        fused.rotary_axes = 0;
    const int status =
        with_hopper_head(a, [&](auto type, auto width) { return backward<decltype(type), width>(fused, blocks); });
    return status < 0 || fused.rotary_axes ? status : rotate_gradients(a);
}

} // namespace attention
