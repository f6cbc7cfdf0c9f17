// Attention without tensor cores, for fp32 and for shapes that the other kernels do not take. A warp owns one token of
// one head, and loops over its range a chunk at a time. The lanes first divide the chunk's tokens among them, to
// compute the weights, and then the channels, to sum the weighted vectors.
#include "attention.cuh"

#include "kernels/softcap.h"

namespace attention {
namespace {

constexpr int CHUNK = 256;

template <class T> DEVICE float dot(const T *x, const T *y, int size) {
    float sum = 0;
    for (int c = 0; c < size; c++)
        sum += float(x[c]) * float(y[c]);
    return sum;
}

// The score as the softmax takes it, and its slope in the scaled score.
DEVICE mg_activated scaled_score(const Args &a, float score) {
    return a.softcap ? mg_softcap(a.scale * score, a.softcap) : mg_activated{a.scale * score, 1};
}

DEVICE float dropout_factor(const Args &a, int query, int head, int key) {
    const mg_dropout &dropout = a.dropout;
    if (!dropout.threshold)
        return 1;
    const uint64_t row_key = mg_row_key(dropout, query, a.first_head + head);
    return mg_keeps_score(dropout, row_key, mg_column_key(dropout, key)) ? dropout.scale : 0;
}

// A sum of vectors, in shared memory. A lane touches only its own channels.
struct WeightedSum {
    float *weights, *sum;
    int size;

    static HOST_DEVICE int floats(int size) { return CHUNK + size; }
    // It takes floats(size) of shared memory, from `offset` on.
    DEVICE explicit WeightedSum(int size, int offset = 0) : size(size) {
        weights = ptx::dynamic_smem<float>() + offset;
        sum = weights + CHUNK;
        for (int c = threadIdx.x; c < size; c += WARP)
            sum[c] = 0;
    }
    // sum = decay * sum + weights . rows [first, first + count)
    template <class T> DEVICE void add(Matrix<T> rows, int first, int count, float rescale = 1) {
        __syncwarp();
        for (int c = threadIdx.x; c < size; c += WARP) {
            float part = 0;
            for (int j = 0; j < count; j++)
                part += weights[j] * float(rows[first + j][c]);
            sum[c] = rescale * sum[c] + part;
        }
        __syncwarp();
    }
    template <class T> DEVICE void store(T *to, float factor) const {
        for (int c = threadIdx.x; c < size; c += WARP)
            to[c] = T(sum[c] * factor);
    }
};

template <class T> __global__ void __launch_bounds__(WARP) plain_attention(const Args a) {
    const int head = blockIdx.x / a.queries, query = blockIdx.x % a.queries, end = a.ranges.hi[query];
    const T *q = query_head<T>(a, a.q, head)[query];
    const Matrix<T> k = key_head<T>(a.k, head / a.heads_per_group), v = key_head<T>(a.v, head / a.heads_per_group);
    WeightedSum out(a.v_size);
    float row_max = -INFINITY, row_sum = 0;
    for (int first = a.ranges.lo[query]; first < end; first += CHUNK) {
        const int count = min(CHUNK, end - first);
        const float old_max = row_max;
        for (int j = threadIdx.x; j < count; j += WARP) {
            out.weights[j] = scaled_score(a, dot(q, k[first + j], a.qk_size)).value;
            row_max = fmaxf(row_max, out.weights[j]);
        }
        row_max = warp_reduce(row_max, Max());
        const float rescale = expf(old_max - row_max);
        row_sum *= rescale;
        for (int j = threadIdx.x; j < count; j += WARP) {
            const float p = expf(out.weights[j] - row_max);
            row_sum += p;
            out.weights[j] = p * dropout_factor(a, query, head, first + j);
        }
        out.add(v, first, count, rescale);
    }
    row_sum = warp_reduce(row_sum, Sum());
    out.store(query_head<T>(a, dense(a, a.out), head)[query], 1 / row_sum);
    if (threadIdx.x == 0)
        a.lse[blockIdx.x] = row_max + logf(row_sum);
}

// One score's probability after dropout, and the score's gradient.
struct ScoreGradient {
    float p, d_score;
};
template <class T> DEVICE ScoreGradient score_gradient(const Args &a, int query, int head, int key, float delta) {
    const int group = head / a.heads_per_group;
    const float score = dot(query_head<T>(a, a.q, head)[query], key_head<T>(a.k, group)[key], a.qk_size);
    const float dp = dot(query_head<T>(a, dense(a, a.d_out), head)[query], key_head<T>(a.v, group)[key], a.v_size);
    const float lse = a.lse[head * a.queries + query], factor = dropout_factor(a, query, head, key);
    if (a.softcap) {
        const mg_activated capped = scaled_score(a, score);
        const float p = expf(capped.value - lse);
        return {p * factor, p * (dp * factor - delta) * capped.slope};
    }
    const float p = expf(a.scale * score - lse);
    return {p * factor, p * (dp * factor - delta)};
}

// Also writes deltas [heads, queries], each a query's out . d_out.
template <class T> __global__ void __launch_bounds__(WARP) plain_query_gradients(const Args a, float *deltas) {
    const int head = blockIdx.x / a.queries, query = blockIdx.x % a.queries, end = a.ranges.hi[query];
    const float delta =
        dot(query_head<T>(a, dense(a, a.out), head)[query], query_head<T>(a, dense(a, a.d_out), head)[query], a.v_size);
    if (threadIdx.x == 0)
        deltas[blockIdx.x] = delta;
    WeightedSum dq(a.qk_size);
    for (int first = a.ranges.lo[query]; first < end; first += CHUNK) {
        const int count = min(CHUNK, end - first);
        for (int j = threadIdx.x; j < count; j += WARP)
            dq.weights[j] = score_gradient<T>(a, query, head, first + j, delta).d_score;
        dq.add(key_head<T>(a.k, head / a.heads_per_group), first, count);
    }
    dq.store(query_head<T>(a, a.dq, head)[query], a.scale);
}

template <class T> __global__ void __launch_bounds__(WARP) plain_key_gradients(const Args a, const float *deltas) {
    const int group = blockIdx.x / a.keys, key = blockIdx.x % a.keys, end = a.ranges.query_hi[key];
    WeightedSum dk(a.qk_size), dv(a.v_size, WeightedSum::floats(a.qk_size));
    for (int head = group * a.heads_per_group; head < (group + 1) * a.heads_per_group; head++) {
        for (int first = a.ranges.query_lo[key]; first < end; first += CHUNK) {
            const int count = min(CHUNK, end - first);
            for (int j = threadIdx.x; j < count; j += WARP) {
                const ScoreGradient weights =
                    score_gradient<T>(a, first + j, head, key, deltas[head * a.queries + first + j]);
                dk.weights[j] = weights.d_score;
                dv.weights[j] = weights.p;
            }
            dk.add(query_head<T>(a, a.q, head), first, count);
            dv.add(query_head<T>(a, dense(a, a.d_out), head), first, count);
        }
    }
    dk.store(key_head<T>(a.dk, group)[key], a.scale);
    dv.store(key_head<T>(a.dv, group)[key], 1);
}

} // namespace

int plain_forward(const Args &a) {
    return with_type(a.dtype, [&](auto type) {
        return launch("plain attention", plain_attention<decltype(type)>, head_count(a) * a.queries, WARP,
                      WeightedSum::floats(a.v_size) * sizeof(float), a);
    });
}

int plain_backward(const Args &a) {
    float *deltas = workspace<float>(head_count(a) * a.queries);
    return !deltas ? -1 : with_type(a.dtype, [&](auto type) {
        using T = decltype(type);
        const int bytes = WeightedSum::floats(a.qk_size) * sizeof(float);
        const int v_bytes = WeightedSum::floats(a.v_size) * sizeof(float);
        if (launch("plain attention's dq", plain_query_gradients<T>, head_count(a) * a.queries, WARP, bytes, a,
                   deltas) < 0)
            return -1;
        if (launch("plain attention's dk and dv", plain_key_gradients<T>, a.groups * a.keys, WARP, bytes + v_bytes, a,
                   deltas) < 0)
            return -1;
        return rotary_backward(a);
    });
}

} // namespace attention
