// Split-KV decode attention (Flash-Decoding), whose speed is bound by reading the KV cache. A query's keys are divided
// into splits, so that one sequence can fill the GPU. A warp takes one split, with the heads of a GQA group as the rows
// of its GEMMs, so a key is read once for up to 16 heads. A second kernel combines the splits in order. Splits have a
// fixed length, so a token's result does not depend on the rest of the batch.
#include "mma.cuh"

namespace attention {
namespace {

constexpr int SPLIT = 128, KEYS = 32, HEADS = 16;

// The output and log-sum-exp of each split, for the queries from `first_query` on.
struct Splits {
    int length, count; // the keys in a split, and the splits of the longest key range
    float *out;        // [queries, heads, count, v_size]
    float *lse;        // [queries, heads, count]
    int first_query;
};

// A block's keys [first, end), and its HEADS heads of one query.
struct Split {
    int query, group, first_head, first, end;

    DEVICE Split(const Args &a, const Splits &splits)
        : query(splits.first_query + blockIdx.x / splits.count), group(blockIdx.y), first_head(blockIdx.z * HEADS),
          first(a.ranges.lo[query] + blockIdx.x % splits.count * splits.length),
          end(min(first + splits.length, a.ranges.hi[query])) {}

    template <class T> DEVICE Matrix<T> heads(const Args &a) const {
        return {key_head<T>(a.q, group)[query], a.q.head};
    }

    // Normalizes and stores the 2 * R channels of the output from `channel` on.
    template <int R>
    DEVICE void finish(const Args &a, const Splits &splits, OnlineSoftmax &softmax, float (&out)[R],
                       int channel) const {
        float lse[2];
        softmax.finish(out, 1, lse);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int head = first_head + lane_row() + 8 * r;
            if (head >= a.heads_per_group)
                return;
            const int64_t row = int64_t(query - splits.first_query) * head_count(a) + group * a.heads_per_group + head;
            const int64_t at = row * splits.count + blockIdx.x % splits.count;
            if (channel + lane_column() == 0)
                splits.lse[at] = lse[r];
            float *to = splits.out + at * a.v_size + channel + lane_column();
#pragma unroll
            for (int i = 2 * r; i < R; i += 4)
                if (channel + column(i) < a.v_size)
                    *reinterpret_cast<float2 *>(to + column(i)) = float2{out[i], out[i + 1]};
        }
    }
};

template <class T, int D> struct Shared {
    Row<T, D> q[HEADS];
    KeyStages<T, D, KEYS> keys;
};

template <class T, int D, bool CAPPED>
__global__ void __launch_bounds__(WARP) attend_split(const Args a, const Splits splits) {
    auto &shared = *ptx::dynamic_smem<Shared<T, D>>();
    const Split split(a, splits);
    const int first = split.first, end = split.end;
    if (first >= end)
        return;
    copy_tile<WARP>(shared.q, split.heads<T>(a), split.first_head, a.heads_per_group, a.qk_size);

    const Mask mask = {{first, first}, {end, end}};
    OnlineSoftmax softmax;
    float out[1][V_WIDTH<D> / 2] = {};
    shared.keys.template for_each<WARP>(a, nullptr, split.group, first, end, [&](int key, auto *k, auto *v, auto) {
        float scores[1][KEYS / 2] = {};
        warp_gemm_nt(scores, shared.q, k);
        cap_scores<CAPPED>(a, scores[0]);
        mask.apply(scores[0], key);
        softmax.update(scores[0], base_2_scale<CAPPED>(a));
        scale_rows(out[0], softmax.rescale);
        warp_gemm(out, scores, v);
    });
    split.finish(a, splits, softmax, out[0], 0);
}

// ---- The cache of multi-latent attention. A row is the key of every head, and its first channels are the value, so it
// is read once for both. The warps divide the channels: they add up their partial scores, each runs the same softmax,
// and each keeps a part of the output. ----

// A split's output is 32 KB, so it takes more keys than an ordinary one. The length is an untuned estimate.
constexpr int LATENT_SPLIT = 256, WARPS = 4, QK_PART = MAX_CACHED_KEY / WARPS, V_PART = MAX_CACHED_LATENT / WARPS;

template <class T> struct LatentShared {
    Row<T, MAX_CACHED_KEY> rows[2][KEYS];
    float partial_scores[WARPS][KEYS / 2][WARP];
};

template <class T>
__global__ void __launch_bounds__(WARPS *WARP) attend_latent_split(const Args a, const Splits splits) {
    auto &shared = *ptx::dynamic_smem<LatentShared<T>>();
    const Split split(a, splits);
    if (split.first >= split.end)
        return;
    const int warp = threadIdx.x / WARP;
    uint32_t q[QK_PART / 16][4];
#pragma unroll
    for (int i = 0; i < QK_PART / 4; i++) {
        const int head = split.first_head + lane_row() + i % 2 * 8,
                  channel = warp * QK_PART + i / 2 * 8 + lane_column();
        const bool exists = head < a.heads_per_group && channel < a.qk_size;
        q[i / 4][i % 4] = exists ? load<T, 2>(split.heads<T>(a)[head], channel).words[0] : 0;
    }
    auto copy = [&](int step, int stage) {
        constexpr int PACKS = MAX_CACHED_KEY / PACK;
        const Matrix<T> cache = key_head<T>(a.k, split.group);
        for (int i = threadIdx.x; i < KEYS * PACKS; i += WARPS * WARP) {
            const int key = split.first + step * KEYS + i / PACKS, channel = i % PACKS * PACK;
            ptx::cp_async(shared.rows[stage][i / PACKS].channels + channel, cache[key] + channel,
                          key < split.end && channel < a.qk_size ? 16 : 0);
        }
    };

    const Mask mask = {{split.first, split.first}, {split.end, split.end}};
    OnlineSoftmax softmax;
    float out[1][V_PART / 2] = {};
    double_buffered((split.end - split.first + KEYS - 1) / KEYS, copy, [&](int step, int stage) {
        float scores[1][KEYS / 2] = {};
#pragma unroll
        for (int k = 0; k < QK_PART; k += 16) {
#pragma unroll
            for (int n = 0; n < KEYS; n += 16) {
                uint32_t b[4];
                const auto &row = shared.rows[stage][n + lane() % 8 + lane() / 16 * 8];
                ptx::ldmatrix(b, row.channels + warp * QK_PART + k + lane() / 8 % 2 * 8);
                mma_16<T>(scores[0], n, q[k / 16], b);
            }
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            shared.partial_scores[warp][i][lane()] = scores[0][i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            scores[0][i] = 0;
#pragma unroll
            for (int part = 0; part < WARPS; part++)
                scores[0][i] += shared.partial_scores[part][i][lane()];
        }
        mask.apply(scores[0], split.first + step * KEYS);
        softmax.update(scores[0], a.scale * LOG2_E);
        scale_rows(out[0], softmax.rescale);
        warp_gemm(out, scores, shared.rows[stage], warp * V_PART);
    });
    split.finish(a, splits, softmax, out[0], warp * V_PART);
}

// A warp for every COMBINED channels of each head of each query, and a lane for every four.
constexpr int COMBINED = 4 * WARP;
template <class T> __global__ void __launch_bounds__(WARP) combine_splits(const Args a, const Splits splits) {
    const int query = splits.first_query + blockIdx.x / head_count(a), head = blockIdx.x % head_count(a);
    const int channel = blockIdx.y * COMBINED + 4 * lane();
    const int count = (a.ranges.hi[query] - a.ranges.lo[query] + splits.length - 1) / splits.length;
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
    store<T>(a.out, (int64_t(query) * head_count(a) + head) * a.v_size + channel, out);
    if (channel == 0)
        a.lse[head * a.queries + query] = row_max + logf(row_sum);
}

// The splits of this many queries share the workspace, which bounds it when a chunk of a prompt attends to the cache.
constexpr int QUERIES_PER_LAUNCH = 64;

template <class T>
int run_splits(const Args &a, int length, void (*attend)(Args, Splits), int threads, int shared_bytes) {
    int longest = 0;
    for (int t = 0; t < a.queries; t++)
        longest = std::max(longest, a.host_ranges.hi[t] - a.host_ranges.lo[t]);
    const int64_t count = mg_ceil_div(longest, length);
    const int64_t all = count * std::min(a.queries, QUERIES_PER_LAUNCH) * head_count(a);
    Splits splits = {length, int(count), workspace<float>(all * a.v_size), workspace<float>(all)};
    if (!splits.out || !splits.lse)
        return -1;
    for (; splits.first_query < a.queries; splits.first_query += QUERIES_PER_LAUNCH) {
        const int queries = std::min(a.queries - splits.first_query, QUERIES_PER_LAUNCH);
        const dim3 grid(count * queries, a.groups, mg_ceil_div(a.heads_per_group, HEADS));
        const dim3 outputs(queries * head_count(a), mg_ceil_div(a.v_size, COMBINED));
        if (launch("attention decode", attend, grid, threads, shared_bytes, a, splits) < 0 ||
            launch("attention combine", combine_splits<T>, outputs, WARP, 0, a, splits) < 0)
            return -1;
    }
    return 0;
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
    return with_head_and_cap<64, 128, LATENT_QK, MAX_TILED_HEAD>(a, [&](auto type, auto width, auto capped) {
        using T = decltype(type);
        return run_splits<T>(a, SPLIT, attend_split<T, width, capped>, WARP, sizeof(Shared<T, width>));
    });
}

int decode_latents(const Args &a) {
    auto run = [&](auto type) {
        using T = decltype(type);
        return run_splits<T>(a, LATENT_SPLIT, attend_latent_split<T>, WARPS * WARP, sizeof(LatentShared<T>));
    };
    return a.dtype == MG_BF16 ? run(bf16()) : run(fp16());
}

} // namespace attention
