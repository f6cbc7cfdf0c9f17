// The gradient norm, and a fused optimizer step that clips, updates and casts in one pass. AdamW with 16-bit model
// weights moves 30 bytes for each weight.
#include "elementwise.cuh"
#include "kernels/optimizer.h"

namespace {

constexpr int N = 4, UNROLL = 4;

__global__ void __launch_bounds__(THREADS) sum_squares(const float *x, int64_t n, float *partials) {
    float sums[N] = {};
    for (int64_t first = item(0, UNROLL) * N; first < n; first += global_threads() * UNROLL * N) {
        Pack<float, N> values[UNROLL] = {};
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            if (first + k * THREADS * N < n)
                values[k] = load<float, N>(x, first + k * THREADS * N);
#pragma unroll
        for (int i = 0; i < UNROLL * N; i++)
            sums[i % N] += values[i / N][i % N] * values[i / N][i % N];
    }
    const float sum = block_reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
    if (threadIdx.x == 0)
        partials[blockIdx.x] = sum;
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
    if (!isfinite(scale)) // tested last, so that no load waits for it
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
    const int blocks = int(mg_min(blocks_for(a->n / N, UNROLL), 4 * gpu.sm_count));
    float *partials = workspace<float>(blocks);
    if (!partials || launch("sum_squares", sum_squares, blocks, THREADS, 0, a->x, a->n, partials) < 0)
        return -1;
    return reduce_partials({partials, blocks, 1, 1, {a->total}});
}

int cuda_optimizer_step(const mg_optimizer_args *a) {
    return launch("optimizer step", a->exp_avg_sq ? update<true> : update<false>, blocks_for(a->n / N), THREADS, 0, *a);
}
