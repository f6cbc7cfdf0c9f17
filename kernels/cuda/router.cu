// The router of a mixture of experts. A warp takes a token, and its lanes divide the experts. Top-k needs no sort: each
// of its k rounds finds the best key below the last. Floats are summed in a fixed order, and only integers by atomics.
#include "elementwise.cuh"

namespace {

constexpr int WARPS = 4, BLOCK = WARPS * WARP;
constexpr int PART_TOKENS = 32; // the tokens of a sample that one block of the balance kernels takes
constexpr int LOAD_IDS = 8;     // the ids that a thread counts

struct KeyMax {
    DEVICE int64_t operator()(int64_t a, int64_t b) const { return mg_max(a, b); }
};
struct Count {
    DEVICE int operator()(int a, int b) const { return a + b; }
};

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }

DEVICE int64_t next_best(const float *values, int count, int64_t limit) {
    return warp_reduce(mg_best_below(values, lane_id(), count, WARP, limit), KeyMax());
}

DEVICE float log_sum_exp(const float *z, int experts) {
    float top = -INFINITY, sum = 0;
    for (int e = lane_id(); e < experts; e += WARP)
        top = fmaxf(top, z[e]);
    top = warp_reduce(top, Max());
    for (int e = lane_id(); e < experts; e += WARP)
        sum += expf(z[e] - top);
    return top + logf(warp_reduce(sum, Sum()));
}

// Gives the experts outside the best groups a rank below any other.
DEVICE void keep_best_groups(const mg_routing &r, float *ranks, int experts, float *group_ranks) {
    const int size = experts / r.groups;
    __syncwarp();
    for (int group = lane_id(); group < r.groups; group += WARP)
        group_ranks[group] = mg_group_rank_sum(&r, ranks + group * size, size);
    __syncwarp();
    int64_t last_kept = INT64_MAX;
    for (int i = 0; i < r.group_topk; i++)
        last_kept = next_best(group_ranks, r.groups, last_kept);
    for (int e = lane_id(); e < experts; e += WARP)
        if (mg_rank_key(group_ranks[e / size], e / size) < last_kept)
            ranks[e] = -INFINITY;
}

// Shared memory: for each warp, the ranks of the experts and of the groups.
__global__ void __launch_bounds__(BLOCK) route_forward(mg_route_args a) {
    const mg_routing &r = a.routing;
    const int64_t t = int64_t(blockIdx.x) * WARPS + warp_id();
    if (t >= a.tokens)
        return;
    float *ranks = ptx::dynamic_smem<float>() + warp_id() * (a.experts + r.groups);
    const float *z = a.logits + t * a.experts, lse = mg_is_pre_softmax(&r) ? log_sum_exp(z, a.experts) : 0.f;
    for (int e = lane_id(); e < a.experts; e += WARP)
        ranks[e] = mg_expert_rank(&a, z, e, lse);
    if (r.groups > 1)
        keep_best_groups(r, ranks, a.experts, ranks + a.experts);
    int32_t *chosen = a.chosen + t * r.topk;
    float shift = lse, sum = 0;
    int64_t key = INT64_MAX;
    for (int j = 0; j < r.topk; j++) {
        key = next_best(ranks, a.experts, key);
        if (j == 0 && r.normalize)
            shift = z[mg_token_of(key)];
        if (j % WARP == lane_id())
            chosen[j] = mg_token_of(key);
    }
    for (int j = lane_id(); j < r.topk; j += WARP)
        sum += mg_score(r.score, z[chosen[j]], shift);
    sum = r.normalize ? warp_reduce(sum, Sum()) + MG_SCORE_EPSILON : 1.f;
    for (int j = lane_id(); j < r.topk; j += WARP)
        a.weights[t * r.topk + j] = r.scale * (mg_score(r.score, z[chosen[j]], shift) / sum);
}

// A block takes an expert. It lists the keys of the expert's tokens, in any order, and finds the smallest to keep by a
// binary search. The keys are made unsigned for that.
__global__ void __launch_bounds__(THREADS) apply_capacity(mg_route_args a, uint64_t *all_keys) {
    __shared__ int listed;
    constexpr uint64_t SIGN = uint64_t(1) << 63;
    const int expert = blockIdx.x;
    uint64_t *keys = all_keys + expert * a.tokens;
    if (threadIdx.x == 0)
        listed = 0;
    __syncthreads();
    for (int64_t slot = threadIdx.x; slot < a.tokens * a.routing.topk; slot += THREADS)
        if (a.chosen[slot] == expert)
            keys[atomicAdd(&listed, 1)] = uint64_t(mg_keep_key(&a, slot)) ^ SIGN;
    __syncthreads();
    const int count = listed;
    uint64_t last_kept = 0;
    for (uint64_t bit = count > a.routing.capacity ? SIGN : 0; bit; bit /= 2) {
        int reached = 0;
        for (int i = threadIdx.x; i < count; i += THREADS)
            reached += keys[i] >= (last_kept | bit);
        last_kept |= block_reduce(reached, Count()) >= a.routing.capacity ? bit : 0;
    }
    for (int i = threadIdx.x; i < count; i += THREADS) {
        const int slot = mg_token_of(int64_t(keys[i]));
        a.ids[slot] = keys[i] >= last_kept ? expert : -1;
        if (keys[i] < last_kept)
            a.weights[slot] = 0;
    }
}

__global__ void __launch_bounds__(BLOCK) route_backward(mg_route_args a) {
    const mg_routing &r = a.routing;
    const int64_t t = int64_t(blockIdx.x) * WARPS + warp_id();
    if (t >= a.tokens)
        return;
    const int32_t *chosen = a.chosen + t * r.topk;
    const float *z = a.logits + t * a.experts;
    const float shift = mg_is_pre_softmax(&r) ? log_sum_exp(z, a.experts) : z[chosen[0]];
    float *dz = a.d_logits + t * a.experts, sum = 0, dot = 0;
    for (int j = lane_id(); j < r.topk; j += WARP) {
        const float score = mg_score(r.score, z[chosen[j]], shift);
        sum += score;
        dot += score * mg_weight_gradient(&a, t * r.topk + j);
    }
    sum = warp_reduce(sum, Sum()) + MG_SCORE_EPSILON;
    dot = warp_reduce(dot, Sum());
    for (int e = lane_id(); e < a.experts; e += WARP)
        dz[e] = mg_is_pre_softmax(&r) ? -dot * expf(z[e] - shift) : 0.f;
    __syncwarp();
    for (int j = lane_id(); j < r.topk; j += WARP) {
        const float logit = z[chosen[j]], g = mg_weight_gradient(&a, t * r.topk + j);
        const float slope = mg_score_slope(r.score, logit, mg_score(r.score, logit, shift));
        dz[chosen[j]] += r.normalize ? slope / sum * (g - dot / sum) : slope * g;
    }
}

// The tokens of the block's part of a sample.
struct Part {
    int64_t sample, begin, end;

    DEVICE Part(const mg_balance_args &a, unsigned parts)
        : sample(blockIdx.x / parts), begin(mg_first_token(&a, sample) + blockIdx.x % parts * PART_TOKENS),
          end(mg_min(begin + PART_TOKENS, mg_first_token(&a, sample + 1))) {}
};

DEVICE float score_sum(const mg_balance_args &a, const float *z, float lse) {
    float sum = 0;
    for (int e = lane_id(); e < a.experts; e += WARP)
        sum += mg_score(a.score, z[e], lse);
    return warp_reduce(sum, Sum()) + MG_SCORE_EPSILON;
}

// Shared memory: for each warp, its sums and its counts. `partials` is [blocks, 2, experts].
__global__ void __launch_bounds__(BLOCK) balance_forward(mg_balance_args a, unsigned parts, float *partials) {
    const Part part(a, parts);
    const int width = 2 * a.experts;
    float *shared = ptx::dynamic_smem<float>(), *sums = shared + warp_id() * width, *counts = sums + a.experts;
    for (int e = lane_id(); e < a.experts; e += WARP)
        sums[e] = counts[e] = 0;
    for (int64_t t = part.begin + warp_id(); t < part.end; t += WARPS) {
        const float *z = a.logits + t * a.experts, lse = log_sum_exp(z, a.experts), sum = score_sum(a, z, lse);
        int64_t last = INT64_MAX;
        for (int j = 0; j < a.topk; j++)
            last = next_best(z, a.experts, last);
        for (int e = lane_id(); e < a.experts; e += WARP) {
            sums[e] += mg_score(a.score, z[e], lse) / sum;
            counts[e] += float(mg_rank_key(z[e], e) >= last);
        }
        if (lane_id() == 0)
            a.lse[t] = lse;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < width; i += BLOCK) {
        float total = 0;
        for (int warp = 0; warp < WARPS; warp++)
            total += shared[warp * width + i];
        partials[int64_t(blockIdx.x) * width + i] = total;
    }
}

__global__ void __launch_bounds__(BLOCK) balance_backward(mg_balance_args a, unsigned parts) {
    const Part part(a, parts);
    const float *g = a.d_sums ? a.d_sums + part.sample * a.experts : nullptr;
    for (int64_t t = part.begin + warp_id(); t < part.end; t += WARPS) {
        const float *z = a.logits + t * a.experts, lse = a.lse[t], sum = score_sum(a, z, lse);
        float dot = 0;
        for (int e = lane_id(); g && e < a.experts; e += WARP)
            dot += g[e] * mg_score(a.score, z[e], lse);
        dot = warp_reduce(dot, Sum());
        for (int e = lane_id(); e < a.experts; e += WARP) {
            const float slope = mg_score_slope(a.score, z[e], mg_score(a.score, z[e], lse));
            a.d_logits[t * a.experts + e] =
                (g ? slope / sum * (g[e] - dot / sum) : 0.f) + (a.d_lse ? a.d_lse[t] * expf(z[e] - lse) : 0.f);
        }
    }
}

__global__ void __launch_bounds__(THREADS) expert_load(mg_expert_load_args a) {
    __shared__ unsigned counts[MG_MAX_ROUTER_EXPERTS + 1];
    for (int e = threadIdx.x; e <= a.experts; e += THREADS)
        counts[e] = 0;
    __syncthreads();
    for (int i = 0; i < LOAD_IDS; i++)
        if (item(i, LOAD_IDS) < a.n)
            atomicAdd(&counts[mg_min(uint32_t(a.ids[item(i, LOAD_IDS)]), a.experts)], 1u);
    __syncthreads();
    for (int e = threadIdx.x; e <= a.experts; e += THREADS)
        atomicAdd(reinterpret_cast<unsigned long long *>(a.counts + e), static_cast<unsigned long long>(counts[e]));
}

// A block takes a row.
__global__ void __launch_bounds__(THREADS) token_noise(mg_token_noise_args a) {
    const uint64_t key = mg_row_key(a.keys, blockIdx.x, 0);
    for (int64_t column = threadIdx.x; column < a.cols; column += blockDim.x)
        a.out[blockIdx.x * a.cols + column] = mg_noise_at(&a, key, column);
}

} // namespace

int cuda_route_forward(const mg_route_args *a) {
    const int shared_bytes = WARPS * (a->experts + a->routing.groups) * sizeof(float);
    if (launch("route_forward", route_forward, mg_ceil_div(a->tokens, WARPS), BLOCK, shared_bytes, *a) < 0)
        return -1;
    if (!a->routing.capacity)
        return 0;
    uint64_t *keys = workspace<uint64_t>(a->experts * a->tokens);
    return keys ? launch("apply_capacity", apply_capacity, a->experts, THREADS, 0, *a, keys) : -1;
}

int cuda_route_backward(const mg_route_args *a) {
    return launch("route_backward", route_backward, mg_ceil_div(a->tokens, WARPS), BLOCK, 0, *a);
}

int cuda_balance_forward(const mg_balance_args *a) {
    const unsigned parts = mg_ceil_div(a->columns, PART_TOKENS);
    const int shared_bytes = WARPS * 2 * a->experts * sizeof(float);
    float *partials = workspace<float>(a->samples * parts * 2 * a->experts);
    if (!partials ||
        launch("balance_forward", balance_forward, a->samples * parts, BLOCK, shared_bytes, *a, parts, partials) < 0)
        return -1;
    return reduce_partials({partials, int(parts), 2, a->experts, {a->sums, a->counts}, a->samples, MG_F32, 0});
}

int cuda_balance_backward(const mg_balance_args *a) {
    const unsigned parts = mg_ceil_div(a->columns, PART_TOKENS);
    return launch("balance_backward", balance_backward, a->samples * parts, BLOCK, 0, *a, parts);
}

int cuda_expert_load(const mg_expert_load_args *a) {
    return launch("expert_load", expert_load, blocks_for(a->n, LOAD_IDS), THREADS, 0, *a);
}

int cuda_token_noise(const mg_token_noise_args *a) {
    return launch("token_noise", token_noise, a->rows, threads_for(a->cols), 0, *a);
}
