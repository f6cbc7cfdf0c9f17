// The gradient's norm, and clip + update + cast in one pass: 30 bytes a weight for AdamW with a 16-bit copy.
#include "elementwise.cuh"
#include "kernels/optimizer.h"

namespace {

constexpr int N = 4, EACH = 4;

__global__ void __launch_bounds__(THREADS) sum_squares(const float *x, int64_t n, float *shares) {
    float sums[N] = {};
    for (int64_t first = item(0, EACH) * N; first < n; first += global_threads() * EACH * N) {
        Pack<float, N> values[EACH] = {};
#pragma unroll
        for (int k = 0; k < EACH; k++)
            if (first + k * THREADS * N < n)
                values[k] = load<float, N>(x, first + k * THREADS * N);
#pragma unroll
        for (int i = 0; i < EACH * N; i++)
            sums[i % N] += values[i / N][i % N] * values[i / N][i % N];
    }
    const float sum = block_reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
    if (threadIdx.x == 0)
        shares[blockIdx.x] = sum;
}

template <bool ADAM> __global__ void __launch_bounds__(THREADS) update(const __grid_constant__ mg_optimizer_args a) {
    const int64_t at = global_thread() * N;
    if (at >= a.n)
        return;
    const float scale = *a.grad_scale;
    const Pack<float, N> grad = load<float, N>(a.grad, at);
    float weight[N], exp_avg[N], exp_avg_sq[N];
    unpack(load<float, N>(a.master, at), weight);
    unpack(load<float, N>(a.exp_avg, at), exp_avg);
    if (ADAM)
        unpack(load<float, N>(a.exp_avg_sq, at), exp_avg_sq);
#pragma unroll
    for (int i = 0; i < N; i++)
        weight[i] = ADAM ? mg_adamw(&a, weight[i], grad[i] * scale, exp_avg + i, exp_avg_sq + i)
                         : mg_sgd(&a, weight[i], grad[i] * scale, exp_avg + i);
    if (!isfinite(scale)) // asked last, so that no load waits for it
        return;
    store<float>(a.master, at, weight);
    store<float>(a.exp_avg, at, exp_avg);
    if (ADAM)
        store<float>(a.exp_avg_sq, at, exp_avg_sq);
    if (a.model_weights)
        store_floats(a.model_dtype, a.model_weights, at, weight);
}

} // namespace

int cuda_sum_squares(const mg_sum_squares_args *a) {
    const int blocks = int(mg_min(blocks_for(a->n / N, EACH), 4 * gpu.multiprocessors));
    float *shares = scratch<float>(blocks);
    if (!shares || launch("sum_squares", sum_squares, blocks, THREADS, 0, a->x, a->n, shares) < 0)
        return -1;
    return reduce_partials({shares, blocks, 1, 1, {a->total}});
}

int cuda_optimizer_step(const mg_optimizer_args *a) {
    return launch("update", a->exp_avg_sq ? update<true> : update<false>, blocks_for(a->n / N), THREADS, 0, *a);
}
