// Flash attention's backward pass for Hopper, with five GEMMs. A tile is 128 keys under one query head. Each consumer
// has 64 of them, and keeps their dk and dv in registers. A step handles one tile of queries, and yields a partial dq.
//
// The partials are added to an fp32 dq accumulator in the order of their keys, so the result is deterministic. Each
// tile of queries has a semaphore, which counts the partials added so far. A tile waits only for earlier keys of its
// head. Those have smaller tile numbers, so a running block holds them, and the smallest unfinished tile never waits:
// there is no deadlock. Steps go from the last queries to the first. Under a causal mask the tiles then follow each
// other over the same queries, longest first, and TileOrder starts them far enough apart that waits are rare.
//
// The last partial is not written to the accumulator. Instead the accumulator is loaded while the step runs, and the
// consumers add their partial, round the sum and store dq.
#include <stdlib.h>

#include "hopper_rotary.cuh"

namespace attention {
namespace {

constexpr int KEYS = 128, STAGES = 2;
constexpr int DQ_WRITERS = 2; // threads that alternate in writing dq, so that each has two steps to hide its latency
// A partial dq is two blocks of 64 x 64, one for each consumer: side by side, or stacked if heads are narrow.
template <int D> constexpr int QUERIES = 2 * 64 * 64 / D;

// The fp32 dq of one tile of queries, in the order of the consumers' accumulator registers.
struct DqTile {
    float4 values[8][CONSUMERS];
};

struct Params {
    CUtensorMap q, k, v, d_out;
    Args a;
    mg_head_view dk, dv; // for each query head
    TileOrder order;
    StatsBuffer stats;
    int query_tiles;
    int *tile_counter, *semaphores; // semaphores and dq_accum are [heads, query_tiles]
    DqTile *dq_accum;
};

struct KeyWorkTile : WorkTile {
    int partial_steps; // the first steps, which write a partial dq; the others finish dq
};

template <class T, int D> struct Shared {
    Tile<T, D, KEYS> k, v;
    Tile<T, D, QUERIES<D>> q[STAGES], d_out[STAGES];
    Tile<T, QUERIES<D>, KEYS> d_scores[2]; // two, so that a step needs only one barrier
    DqTile dq_buffer;                      // a partial dq on its way out, or the accumulator on its way in
    QueryStats stats[STAGES][QUERIES<D> / QueryStats::QUERIES];
    KeyDropout dropout[CONSUMERS]; // one for each thread, which has no registers for it
    Pipeline<1> kv_pipeline;       // also guards `work`
    Pipeline<STAGES> query_pipeline;
    uint64_t dq_full[DQ_WRITERS], dq_empty;
    uint64_t accum_full[DQ_WRITERS]; // has a phase in every iteration, but only steps that finish dq wait
    bool has_accum;                  // false if the last partial is also the first; guarded by accum_full
    KeyWorkTile work;
};

#ifdef MG_HOPPER_CODE

template <int D> DEVICE int query_of(const WorkTile &work, int step) { return work.first_streamed - step * QUERIES<D>; }

template <class T, int D> DEVICE void produce(const Params &params, Shared<T, D> &shared) {
    const Args &a = params.a;
    for (unsigned tile_iter = 0, iter = 0;; tile_iter++) {
        const int number = atomicAdd(params.tile_counter, 1);
        if (number >= params.order.count()) {
            shared.kv_pipeline.producer_acquire(tile_iter);
            shared.work.steps = 0;
            shared.kv_pipeline.producer_commit(tile_iter);
            return;
        }
        const TileOrder::Pair pair = params.order[number];
        const int first = pair.tile * KEYS,
                  last_tile = (a.ranges.query_hi[min(first + KEYS, a.keys) - 1] - 1) / QUERIES<D>;
        auto steps_down_to = [&](int key) { return last_tile + 1 - a.ranges.query_lo[key] / QUERIES<D>; };
        const KeyWorkTile work = {{pair.head, first, last_tile * QUERIES<D>, steps_down_to(first)},
                                  first + KEYS < a.keys ? steps_down_to(first + KEYS) : 0};
        const int group = work.head / a.heads_per_group, head = work.head % a.heads_per_group;
#pragma unroll 1
        for (int step = 0; step < work.steps; step++, iter++) {
            const int stage = iter % STAGES, query = query_of<D>(work, step);
            shared.query_pipeline.producer_acquire(iter);
            uint64_t *arrived =
                shared.query_pipeline.producer_expect_bytes(iter, 2 * sizeof shared.q[0] + sizeof shared.stats[0]);
            shared.q[stage].load(params.q, group, head, query, arrived);
            shared.d_out[stage].load(params.d_out, group, head, query, arrived);
            ptx::bulk_load(shared.stats[stage], params.stats.of(work.head, query), sizeof shared.stats[0], arrived);
            if (step == 0) { // the key and value buffers are released a step later than the queries'
                shared.kv_pipeline.producer_acquire(tile_iter);
                shared.work = work;
                arrived = shared.kv_pipeline.producer_expect_bytes(tile_iter, 2 * sizeof shared.k);
                shared.k.load(params.k, group, 0, first, arrived);
                shared.v.load(params.v, group, 0, first, arrived);
            }
        }
    }
}

// Bulk copies go through the async proxy, so proxy fences must order them with the semaphore.
DEVICE void semaphore_wait(const int *semaphore, int position) {
    spin_until([&] { return load_acquire(semaphore) == position; });
    ptx::fence_proxy_async_global();
}
DEVICE void semaphore_signal(int *semaphore, int position) {
    ptx::bulk_wait<0>();
    ptx::fence_proxy_async_global();
    store_release(semaphore, position + 1);
}

// Loads the sum of the earlier partials, if there are any, into dq_buffer, and waits until the consumers have read it.
template <class T, int D> DEVICE void load_dq_accum(Shared<T, D> &shared, const DqTile *accum, unsigned iter) {
    static_assert(DQ_WRITERS == 2,
                  "this thread must have ended the phase of dq_empty before the one that it waits for");
    wait_for_phase(&shared.dq_empty, ~iter & 1);
    shared.has_accum = accum;
    if (accum) {
        ptx::mbarrier_arrive_expect_tx(&shared.accum_full[iter % DQ_WRITERS], sizeof(DqTile));
        ptx::bulk_load(&shared.dq_buffer, accum, sizeof(DqTile), &shared.accum_full[iter % DQ_WRITERS]);
    } else {
        ptx::mbarrier_arrive(&shared.accum_full[iter % DQ_WRITERS]);
    }
    wait_for_phase(&shared.dq_full[iter % DQ_WRITERS], iter / DQ_WRITERS & 1);
    ptx::mbarrier_arrive(&shared.dq_empty);
}

template <class T, int D> DEVICE void write_dq(const Params &params, Shared<T, D> &shared, unsigned writer) {
    for (unsigned tile_iter = 0, iter = 0;; tile_iter++) {
        shared.kv_pipeline.consumer_wait(tile_iter);
        const KeyWorkTile work = shared.work;
        if (!work.steps)
            return;
        ptx::mbarrier_arrive(shared.kv_pipeline.empty);
#pragma unroll 1
        for (int step = 0; step < work.steps; step++, iter++) {
            if (iter % DQ_WRITERS != writer)
                continue;
            const int query = query_of<D>(work, step), at = work.head * params.query_tiles + query / QUERIES<D>;
            const int position = work.first_owned / KEYS - params.a.ranges.lo[query] / KEYS;
            semaphore_wait(params.semaphores + at, position);
            if (step >= work.partial_steps) {
                load_dq_accum(shared, position ? params.dq_accum + at : nullptr, iter);
                continue;
            }
            ptx::mbarrier_arrive(&shared.accum_full[writer]);
            wait_for_phase(&shared.dq_full[writer], iter / DQ_WRITERS & 1);
            if (position == 0) // the first partial is stored, so the accumulator needs no zeroing
                ptx::bulk_store(params.dq_accum + at, &shared.dq_buffer, sizeof(DqTile));
            else
                ptx::bulk_reduce_add(&params.dq_accum[at].values[0][0].x, &shared.dq_buffer.values[0][0].x,
                                     sizeof(DqTile));
            ptx::bulk_commit();
            ptx::bulk_wait_read<0>();
            ptx::mbarrier_arrive(&shared.dq_empty);
            semaphore_signal(params.semaphores + at, position);
        }
    }
}

// Writes a warp's 16 rows where a wgmma can read them.
template <class T, int D> DEVICE void store_swizzled(Tile<T, D, KEYS> &tile, int warp, const uint32_t (&x)[D / 16][4]) {
    const int row = 16 * warp + lane() % 16;
#pragma unroll
    for (int k = 0; k < D; k += 16) {
        const uint32_t offset = (row * PANEL + k % PANEL + lane() / 16 * 8) * sizeof(T);
        ptx::stmatrix(reinterpret_cast<char *>(tile.panels[k / PANEL]) + ptx::swizzled(ptx::Swizzle::B128, offset),
                      x[k / 16]);
    }
}

template <class T, int D> DEVICE void stage_dq_partial(Shared<T, D> &shared, const float (&dq)[32], unsigned iter) {
    wait_for_phase(&shared.dq_empty, ~iter & 1);
#pragma unroll
    for (int i = 0; i < 32; i += 4)
        shared.dq_buffer.values[i / 4][threadIdx.x - WARPGROUP] = float4{dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane() == 0)
        ptx::mbarrier_arrive(&shared.dq_full[iter % DQ_WRITERS]);
}

// For the last partial: adds the accumulator that load_dq_accum has loaded.
template <class T, int D> DEVICE void add_dq_accum(Shared<T, D> &shared, float (&dq)[32], unsigned iter) {
    wait_for_phase(&shared.accum_full[iter % DQ_WRITERS], iter / DQ_WRITERS & 1);
    if (shared.has_accum) {
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
            const float4 four = shared.dq_buffer.values[i / 4][threadIdx.x - WARPGROUP];
            dq[i] += four.x, dq[i + 1] += four.y, dq[i + 2] += four.z, dq[i + 3] += four.w;
        }
    }
    __syncwarp();
    if (lane() == 0)
        ptx::mbarrier_arrive(&shared.dq_full[iter % DQ_WRITERS]);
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
    for (unsigned tile_iter = 0, iter = 0;; tile_iter++) {
        shared.kv_pipeline.consumer_wait(tile_iter);
        KeyWorkTile work = shared.work;
        if (!work.steps)
            return;
        const Mask mask = Mask::of(a.ranges.query_lo, a.ranges.query_hi, work.first_owned + 16 * warp, a.keys);
        KeyDropout &dropout = shared.dropout[threadIdx.x - WARPGROUP];
        dropout = KeyDropout::of(a, work.first_owned + 16 * warp);
        float dk[D / 2] = {}, dv[D / 2] = {};
#pragma unroll 1
        for (int step = 0; step < work.steps; step++, iter++) {
            const int stage = iter % STAGES;
            float p[N / 2], dp[N / 2], dq[32]; // p and dp are transposed
            shared.query_pipeline.consumer_wait(iter);
            start_gemm_nt(p, shared.k, 64 * consumer, shared.q[stage]);
            start_gemm_nt(dp, shared.v, 64 * consumer, shared.d_out[stage]);
            ptx::wgmma_wait<1>(p);
            mask.apply(p, query_of<D>(work, step));
            scores_to_probabilities(a, p, shared.stats[stage], dropout);
            ptx::wgmma_wait<0>(dp, p);
            ScoreGradients<T, N / 2> operands(a, p, dp, shared.stats[stage]);

            auto &all_d_scores = shared.d_scores[iter % 2];
            store_swizzled(all_d_scores, warp, operands.d_scores);
            start_gemm(dv, operands.kept, shared.d_out[stage]);
            ptx::fence_proxy_async();
            ptx::barrier_sync(1, CONSUMERS);
            ptx::wgmma_fence(dq);
#pragma unroll
            for (int key = 0; key < KEYS; key += 16)
                ptx::wgmma_ss<T, ptx::Major::MN, ptx::Major::MN>(dq, all_d_scores.over_rows(key, N > 64 ? consumer : 0),
                                                                 shared.k.over_rows(key, D > 64 ? consumer : 0),
                                                                 key > 0);
            ptx::wgmma_commit();
            start_gemm(dk, operands.d_scores, shared.q[stage]);
            ptx::wgmma_wait<1>(dv, dq);
            work = shared.work; // reading it again frees its registers for the code above
            if (step + 1 == work.steps)
                shared.kv_pipeline.consumer_release(tile_iter);
            if (step < work.partial_steps) {
                stage_dq_partial(shared, dq, iter);
                ptx::wgmma_wait<0>(dk);
                shared.query_pipeline.consumer_release(iter);
                continue;
            }
            const Rotation<T, D> rotation(a, query_of<D>(work, step), threadIdx.x - WARPGROUP);
            const Matrix<T> to = query_head<T>(a, a.dq, work.head);
            add_dq_accum(shared, dq, iter);
            store_dq<T, D>(a, to, query_of<D>(work, step), warp, dq);
            ptx::wgmma_wait<0>(dk);
            shared.query_pipeline.consumer_release(iter);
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
        shared.kv_pipeline.init(CONSUMER_WARPS + DQ_WRITERS);
        shared.query_pipeline.init(CONSUMER_WARPS);
        for (int writer = 0; writer < DQ_WRITERS; writer++) {
            ptx::mbarrier_init(&shared.dq_full[writer], CONSUMER_WARPS);
            ptx::mbarrier_init(&shared.accum_full[writer], 1);
        }
        ptx::mbarrier_init(&shared.dq_empty, 1);
        ptx::fence_proxy_async();
    }
    __syncthreads();
    const int warp = warp_number();
    if (warp < 4) {
        ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp == 0 && ptx::elect_one())
            produce(params, shared);
        else if (warp >= 1 && warp <= DQ_WRITERS && ptx::elect_one())
            write_dq(params, shared, warp - 1);
    } else {
        ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
        consume(params, shared, warp - 4);
    }
#endif
}

// Sums the partial dk (blockIdx.y = 0) or dv of a GQA group's query heads. `partials` is [2, keys, heads, head size].
template <class T, int D>
__global__ void __launch_bounds__(CONSUMERS) sum_over_heads(const __grid_constant__ Args a, const T *partials) {
    constexpr int LANES = D / PACK, GAP = CONSUMERS / LANES, ROWS = Rotation<T, D>::ROWS;
    const int group = blockIdx.x % a.groups, first = blockIdx.x / a.groups * ROWS;
    const int key = first + threadIdx.x / LANES, channel = threadIdx.x % LANES * PACK;
    const Rotation<T, D> rotation(a, first, threadIdx.x);
    const int64_t pitch = int64_t(head_count(a)) * a.qk_size;
    partials += (int64_t(blockIdx.y) * a.keys + key) * pitch + int64_t(group) * a.heads_per_group * a.qk_size + channel;
    auto exists = [&](int row) { return key + row < a.keys && channel < a.qk_size; };
    float sums[ROWS / GAP][PACK] = {};
    for (int head = 0; head < a.heads_per_group; head++) {
#pragma unroll
        for (int row = 0; row < ROWS; row += GAP) {
            const Pack<T> partial = exists(row) ? load<T>(partials, row * pitch + head * a.qk_size) : Pack<T>{};
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sums[row / GAP][i] += partial[i];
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

// MEGAC_CUDA_ATTENTION_ORDER selects other tile orders for timing; all give the same bits. It is a section's megabytes,
// or "heads" for the forward pass's order. Returns the megabytes, 0 for "heads", or -1 on an error.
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
    const int tiles = int(mg_ceil_div(a.queries, QUERIES<D>)), dq_tiles = head_count(a) * tiles;
    const int megabytes = section_megabytes();
    if (megabytes < 0)
        return -1;
    const TileOrder order = megabytes ? TileOrder::by_sequences(a, head_count(a), KEYS, D, megabytes)
                                      : TileOrder::keys_by_heads(a, head_count(a), KEYS);
    Params params = {{}, {}, {}, {}, a, a.dk, a.dv, order, preprocess_backward(a), tiles};
    if (!params.stats.data || !(params.tile_counter = zeroed_counters(1 + dq_tiles)) ||
        !(params.dq_accum = workspace<DqTile>(dq_tiles)))
        return -1;
    params.semaphores = params.tile_counter + 1;
    // With GQA, each query head has its own tiles, which keeps the queries in use few enough for the L2 cache.
    const int64_t partial = int64_t(a.keys) * head_count(a) * a.qk_size;
    T *partials = nullptr;
    if (a.heads_per_group > 1) {
        if (!(partials = workspace<T>(2 * partial)))
            return -1;
        params.dk = dense(a, partials);
        params.dv = dense(a, partials + partial);
    }
    if (map_heads(&params.q, a, a.q, a.heads_per_group, a.qk_size, a.queries, QUERIES<D>) < 0 ||
        map_heads(&params.d_out, a, dense(a, a.d_out), a.heads_per_group, a.v_size, a.queries, QUERIES<D>) < 0 ||
        map_heads(&params.k, a, a.k, 1, a.qk_size, a.keys, KEYS) < 0 ||
        map_heads(&params.v, a, a.v, 1, a.v_size, a.keys, KEYS) < 0 ||
        launch_hopper("Hopper attention's gradients", hopper_gradients<T, D>, std::min(blocks, params.order.count()),
                      sizeof(Shared<T, D>), params) < 0)
        return LAUNCH_REJECTED;
    const dim3 grid(mg_ceil_div(a.keys, Rotation<T, D>::ROWS) * a.groups, 2);
    return partials ? launch("attention's dk and dv", sum_over_heads<T, D>, grid, CONSUMERS, 0, a, partials) : 0;
}

} // namespace

int hopper_backward(const Args &a, int blocks) {
    if (a.softcap) // a consumer has no registers for the tanh's slopes
        return mma_backward(a);
    if (!fits<128>(a)) // the dk and dv of the widest heads alone would take more than a consumer's registers
        return fits<LATENT_QK>(a) ? hopper_latent_backward(a, blocks) : mma_backward(a);
    Args fused = a;
    if (!can_fuse_rotary(a))
        fused.rotary_axes = 0;
    const int status =
        with_head<64, 128>(a, [&](auto type, auto width) { return backward<decltype(type), width>(fused, blocks); });
    return status < 0 || fused.rotary_axes ? status : rotary_backward(a);
}

} // namespace attention
