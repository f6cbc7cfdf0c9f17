// Attention of single tokens over a cache of keys and values, which is bound by reading that cache. A query's run is
// cut into splits, so that one sequence fills the card. A warp takes one split, with the heads of a group as the rows
// of its products, so a key is read once for up to 16 heads. A second kernel merges the splits in order. Splits have a
// fixed length, so a token's result does not depend on what else is in the batch.
#include "mma.cuh"

namespace attention {
namespace {

constexpr int SPLIT = 128, KEYS = 32, HEADS = 16;

// The softmax of each split alone.
struct Splits {
    int count;  // for the longest run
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

    const Visible visible = {{first, first}, {end, end}};
    Softmax softmax;
    float out[1][V_WIDTH<D> / 2] = {}, lse[2];
    shared.keys.template for_each<WARP>(a, nullptr, group, first, end, [&](int key, auto *k, auto *v, auto *) {
        float scores[1][KEYS / 2] = {};
        multiply_transposed(scores, shared.q, k);
        visible.mask(scores[0], key);
        softmax.update(scores[0], a.scale * LOG2_E);
        scale_rows(out[0], softmax.decay);
        multiply(out, scores, v);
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
template <class T> __global__ void __launch_bounds__(WARP) merge_splits(const Args a, const Splits splits) {
    const int query = blockIdx.x / head_count(a), head = blockIdx.x % head_count(a), channel = 4 * lane();
    const int count = (a.ranges.hi[query] - a.ranges.lo[query] + SPLIT - 1) / SPLIT;
    const int64_t first = int64_t(blockIdx.x) * splits.count;
    float top = -INFINITY, total = 0, out[4] = {};
    for (int split = lane(); split < count; split += WARP)
        top = fmaxf(top, splits.lse[first + split]);
    top = warp_reduce(top, Max());
    if (channel >= a.v_size)
        return;
#pragma unroll 8
    for (int split = 0; split < count; split++) {
        const float weight = mg_exp(splits.lse[first + split] - top);
        const auto part = load<float, 4>(splits.out, (first + split) * a.v_size + channel);
        total += weight;
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] += weight * part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        out[i] /= total;
    store<T>(a.out, int64_t(blockIdx.x) * a.v_size + channel, out);
    if (channel == 0)
        a.lse[head * a.queries + query] = top + logf(total);
}

// A thread copies N channels of one group's key or value.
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
    const Splits splits = {int(count), scratch<float>(all * a.v_size), scratch<float>(all)};
    const dim3 grid(count * a.queries, a.groups, mg_ceil_div(a.heads_per_group, HEADS));
    return !splits.out || !splits.lse ? -1 : with_head<64, 128, MAX_TILED_QK>(a, [&](auto type, auto width) {
        using T = decltype(type);
        if (launch("attention over a cache", attend_split<T, width>, grid, WARP, sizeof(Shared<T, width>), a, splits) <
            0)
            return -1;
        return launch("attention's merge", merge_splits<T>, a.queries * head_count(a), WARP, 0, a, splits);
    });
}

} // namespace attention
