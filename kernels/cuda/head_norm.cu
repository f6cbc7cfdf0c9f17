// QK norm: LayerNorm or RMSNorm over each query and key head. A head is held by a power of two of a warp's lanes, so
// its sums need only shuffles. A block takes one kind of head (blockIdx.y: queries, keys or values), and so one weight.
#include "elementwise.cuh"

namespace {

constexpr int VALUES = 2;
template <int N>
constexpr int PACKS_PER_THREAD = N == PACK ? 1 : MG_MAX_HEAD_SIZE / WARP; // packs of a head for each lane

template <class T, int N> struct Head {
    const mg_head_norm_args &a;
    int lanes;
    int64_t first; // negative: this lane is past the last head, and only joins in the shuffles
    Pack<T, N> x[PACKS_PER_THREAD<N>];
    float mean, rstd;

    // Calls body(slot, channel) for each of this lane's packs.
    template <class Body> DEVICE void for_each_pack(Body body) const {
        for (int slot = 0, channel = threadIdx.x % lanes * N;
             slot < PACKS_PER_THREAD<N> && channel < a.head_size && first >= 0; slot++, channel += lanes * N)
            body(slot, channel);
    }

    // The mean over the head of term(slot, channel, i).
    template <class Term> DEVICE float average(Term term) const {
        float sum = 0;
        for_each_pack([&](int slot, int channel) {
#pragma unroll
            for (int i = 0; i < N; i++)
                sum += term(slot, channel, i);
        });
        return warp_reduce(sum, Sum(), lanes) / float(a.head_size);
    }

    DEVICE void read() {
        for_each_pack([&](int slot, int channel) { x[slot] = load<T, N>(a.x, first + channel); });
        mean = a.rms ? 0.f : average([&](int slot, int, int i) { return x[slot][i]; });
        rstd = rsqrtf(average([&](int slot, int, int i) { return (x[slot][i] - mean) * (x[slot][i] - mean); }) + a.eps);
    }

    DEVICE float normed(int slot, int i) const { return (x[slot][i] - mean) * rstd; }
};

template <class T, int N> DEVICE void forward(Head<T, N> &head, int kind) {
    const mg_head_norm_args &a = head.a;
    head.read();
    head.for_each_pack([&](int slot, int channel) {
        const Pack<T, N> weight = load<T, N>(a.weight[kind], channel);
        const Pack<T, N> bias = a.bias[kind] ? load<T, N>(a.bias[kind], channel) : Pack<T, N>{};
        float y[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            y[i] = head.normed(slot, i) * (a.gain_offset + weight[i]) + bias[i];
        store<T>(a.y, head.first + channel, y);
    });
}

template <class T, int N> DEVICE void backward(Head<T, N> &head, int kind, float (&sums)[2][PACKS_PER_THREAD<N>][N]) {
    const mg_head_norm_args &a = head.a;
    Pack<T, N> dy[PACKS_PER_THREAD<N>], weight[PACKS_PER_THREAD<N>];
    head.for_each_pack([&](int slot, int channel) {
        dy[slot] = load<T, N>(a.dy, head.first + channel);
        weight[slot] = load<T, N>(a.weight[kind], channel);
    });
    head.read();
    const auto scaled = [&](int slot, int, int i) { return dy[slot][i] * (a.gain_offset + weight[slot][i]); };
    const float shift = a.rms ? 0.f : head.average(scaled);
    const float slope = head.average([&](int slot, int, int i) { return scaled(slot, 0, i) * head.normed(slot, i); });
    head.for_each_pack([&](int slot, int channel) {
        float dx[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            dx[i] = head.rstd * (scaled(slot, 0, i) - shift - head.normed(slot, i) * slope);
            sums[0][slot][i] += dy[slot][i] * head.normed(slot, i);
            sums[1][slot][i] += dy[slot][i];
        }
        store<T>(a.dx, head.first + channel, dx);
    });
}

// Reduces the sums of the block's lanes that hold the same channels into partial [head_size].
template <int N>
DEVICE void write_partial(const float (&sums)[PACKS_PER_THREAD<N>][N], int lanes, int size, float *partial) {
    __shared__ float all[THREADS * N];
    for (int slot = 0; slot < PACKS_PER_THREAD<N> && slot * lanes * N < size; slot++) {
#pragma unroll
        for (int i = 0; i < N; i++)
            all[threadIdx.x * N + i] = sums[slot][i];
        __syncthreads();
        if (const int channel = slot * lanes * N + threadIdx.x; int(threadIdx.x) < lanes * N && channel < size) {
            float sum = 0;
            for (int at = threadIdx.x; at < THREADS * N; at += lanes * N)
                sum += all[at];
            partial[channel] = sum;
        }
        __syncthreads();
    }
}

// `partials` is [gridDim.x, query or key, weight or bias, head_size].
template <class T, int N, bool BACKWARD>
__global__ void __launch_bounds__(THREADS, 1)
    head_norm(const __grid_constant__ mg_head_norm_args a, int lanes, float *partials) {
    const int kind = blockIdx.y, per_group = kind ? 1 : a.heads_per_group, per_block = THREADS / lanes;
    const int64_t count = a.groups * per_group;
    float sums[2][PACKS_PER_THREAD<N>][N] = {};
    for (int64_t start = int64_t(blockIdx.x) * per_block; start < count; start += gridDim.x * per_block) {
        const int64_t i = start + threadIdx.x / lanes;
        const int64_t number =
            i / per_group * (a.heads_per_group + 2) + (kind ? a.heads_per_group + kind - 1 : i % per_group);
        Head<T, N> head = {a, lanes, i < count ? number * a.head_size : -1};
        if (kind == VALUES)
            head.for_each_pack([&](int, int channel) {
                store(BACKWARD ? a.dx : a.y, head.first + channel,
                      load<T, N>(BACKWARD ? a.dy : a.x, head.first + channel));
            });
        else if (BACKWARD)
            backward(head, kind, sums);
        else
            forward(head, kind);
    }
    if (BACKWARD && kind != VALUES) {
        partials += (blockIdx.x * 4 + kind * 2) * a.head_size;
        write_partial(sums[0], lanes, a.head_size, partials);
        write_partial(sums[1], lanes, a.head_size, partials + a.head_size);
    }
}

template <bool BACKWARD> int run(const mg_head_norm_args &a) {
    const bool vectorized = a.head_size % PACK == 0 && a.head_size <= PACK * WARP &&
                            aligned(a.x, a.y, a.dy, a.dx, a.weight[0], a.weight[1], a.bias[0], a.bias[1]);
    return with_type_and_width(a.dtype, vectorized, [&](auto type, auto width) {
        int lanes = 1;
        while (lanes < WARP && lanes * width < a.head_size)
            lanes *= 2;
        const int blocks = int(mg_min(blocks_for(a.groups * a.heads_per_group * lanes, 4), 8 * gpu.sm_count));
        float *partials = BACKWARD ? workspace<float>(blocks * 4 * a.head_size) : nullptr;
        if ((BACKWARD && !partials) || launch("head_norm", head_norm<decltype(type), width, BACKWARD>, dim3(blocks, 3),
                                              THREADS, 0, a, lanes, partials) < 0)
            return -1;
        if (!BACKWARD)
            return 0;
        return reduce_partials(
            {partials, blocks, 4, a.head_size, {a.d_weight[0], a.d_bias[0], a.d_weight[1], a.d_bias[1]}});
    });
}

} // namespace

int cuda_head_norm_forward(const mg_head_norm_args *a) { return run<false>(*a); }
int cuda_head_norm_backward(const mg_head_norm_args *a) { return run<true>(*a); }
