// Split-KV decode attention (Flash-Decoding), whose speed is bound by reading the KV cache. A query's keys are divided
// into splits, so that one sequence can fill the GPU. A warp takes one split, with the heads of a GQA group as the rows
// of its GEMMs, so a key is read once for up to 16 heads. A second kernel combines the splits in order. Splits have a
// fixed length, so a token's result does not depend on the rest of the batch.
#include "mma.cuh"

namespace attention {
namespace {

constexpr int SPLIT = 128, KEYS = 32, HEADS = 16;

// The output and log-sum-exp of each split.
struct Splits {
    int count;  // splits of the longest key range
    float *out; // [queries, heads, count, v_size]
    float *lse; // [queries, heads, count]
};

template <class T, int D> struct Shared {
    Row<T, D> q[HEADS];
    KeyStages<T, D, KEYS> keys;
};

template <class T, int D> __global__ void __launch_bounds__(WARP) attend_split(const Args a, const Splits splits) {
    auto &shared = *ptx::dynamic_smem<Shared<T, D>>();
    const int query = blockIdx.x / splits.count, split = blockIdx.x % splits.count;
    const int group = blockIdx.y, first_head = blockIdx.z * HEADS;
    const int first = a.ranges.lo[query] + split * SPLIT, end = min(first + SPLIT, a.ranges.hi[query]);
    if (first >= end)
        return;
    const Matrix<T> heads = {key_head<T>(a.q, group)[query], a.q.head};
    copy_tile<WARP>(shared.q, heads, first_head, a.heads_per_group, a.qk_size);

    const Mask mask = {{first, first}, {end, end}};
    OnlineSoftmax softmax;
    float out[1][V_WIDTH<D> / 2] = {}, lse[2];
    shared.keys.template for_each<WARP>(a, nullptr, group, first, end, [&](int key, auto *k, auto *v, auto *) {
        float scores[1][KEYS / 2] = {};
        warp_gemm_nt(scores, shared.q, k);
        mask.apply(scores[0], key);
        softmax.update(scores[0], a.scale * LOG2_E);
        scale_rows(out[0], softmax.rescale);
        warp_gemm(out, scores, v);
    });
    softmax.finish(out[0], 1, lse);

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int head = first_head + lane_row() + 8 * r;
        if (head >= a.heads_per_group)
            return;
        const int64_t at = (int64_t(query) * head_count(a) + group * a.heads_per_group + head) * splits.count + split;
        if (lane_column() == 0)
            splits.lse[at] = lse[r];
        float *to = splits.out + at * a.v_size + lane_column();
#pragma unroll
        for (int i = 2 * r; i < V_WIDTH<D> / 2; i += 4)
            if (column(i) < a.v_size)
                *reinterpret_cast<float2 *>(to + column(i)) = float2{out[0][i], out[0][i + 1]};
    }
}

// A warp for each head of each query, and a lane for every four channels.
template <class T> __global__ void __launch_bounds__(WARP) combine_splits(const Args a, const Splits splits) {
    const int query = blockIdx.x / head_count(a), head = blockIdx.x % head_count(a), channel = 4 * lane();
    const int count = (a.ranges.hi[query] - a.ranges.lo[query] + SPLIT - 1) / SPLIT;
    const int64_t first = int64_t(blockIdx.x) * splits.count;
    float row_max = -INFINITY, row_sum = 0, out[4] = {};
    for (int split = lane(); split < count; split += WARP)
        row_max = fmaxf(row_max, splits.lse[first + split]);
    row_max = warp_reduce(row_max, Max());
    if (channel >= a.v_size)
        return;
#pragma unroll 8
    for (int split = 0; split < count; split++) {
        const float weight = mg_exp(splits.lse[first + split] - row_max);
        const auto part = load<float, 4>(splits.out, (first + split) * a.v_size + channel);
        row_sum += weight;
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] += weight * part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        out[i] /= row_sum;
    store<T>(a.out, int64_t(blockIdx.x) * a.v_size + channel, out);
    if (channel == 0)
        a.lse[head * a.queries + query] = row_max + logf(row_sum);
}

// The write to the KV cache. A thread copies N channels of one group's key or value.
template <class T, int N> __global__ void append_kv_kernel(const __grid_constant__ mg_append_kv_args a) {
    const int64_t width = a.qk_size + a.v_size, at = global_thread() * N;
    const int64_t token = at / width / a.groups, group = at / width % a.groups;
    if (token >= a.tokens)
        return;
    const bool is_key = at % width < a.qk_size;
    const int64_t channel = at % width - (is_key ? 0 : a.qk_size);
    const mg_head_view &from = is_key ? a.k : a.v, &to = is_key ? a.k_cache : a.v_cache;
    store(to.data, (a.end[token] - 1) * to.token + group * to.group + channel,
          load<T, N>(from.data, token * from.token + group * from.group + channel));
}

} // namespace

extern "C" int cuda_append_kv(const mg_append_kv_args *a) {
    constexpr int THREADS = 256;
    bool vectorized = (a->qk_size | a->v_size) % PACK == 0;
    for (const mg_head_view &view : {a->k, a->v, a->k_cache, a->v_cache})
        vectorized &= aligned(view.data) && (view.token | view.group) % PACK == 0;
    return with_type_and_width(a->dtype, vectorized, [&](auto type, auto width) {
        const int64_t threads = a->tokens * a->groups * (a->qk_size + a->v_size) / width;
        return launch("KV cache append", append_kv_kernel<decltype(type), width>, mg_ceil_div(threads, THREADS),
                      THREADS, 0, *a);
    });
}

int decode(const Args &a) {
    int longest = 0;
    for (int t = 0; t < a.queries; t++)
        longest = std::max(longest, a.host_ranges.hi[t] - a.host_ranges.lo[t]);
    const int64_t count = mg_ceil_div(longest, SPLIT), all = count * a.queries * head_count(a);
    const Splits splits = {int(count), workspace<float>(all * a.v_size), workspace<float>(all)};
    const dim3 grid(count * a.queries, a.groups, mg_ceil_div(a.heads_per_group, HEADS));
    return !splits.out || !splits.lse ? -1 : with_head<64, 128, MAX_TILED_QK>(a, [&](auto type, auto width) {
        using T = decltype(type);
        if (launch("attention decode", attend_split<T, width>, grid, WARP, sizeof(Shared<T, width>), a, splits) < 0)
            return -1;
        return launch("attention combine", combine_splits<T>, a.queries * head_count(a), WARP, 0, a, splits);
    });
}

} // namespace attention
