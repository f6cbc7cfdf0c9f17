// Selects the scan's kernels, and reduces the partial gradients of its backward pass.
#include <stdio.h>

#include "scan.cuh"

namespace mamba {
namespace {

bool is_tiled(int head_size, int state_size) {
    return (head_size | state_size) % PACK == 0 && head_size <= MAX_TILED_HEAD && state_size <= STATE;
}

bool can_use_tensor_cores(const Args &a) {
    return a.dtype != MG_F32 && is_tiled(a.head_size, a.state_size) && aligned(a.xbc, a.y, a.states);
}

// Replaces B and C by their gradients. A thread sums the splits' accumulators, for 16 columns of one token.
template <class T, int N> __global__ void reduce_splits(const __grid_constant__ Args a, const BcAccumulator accum) {
    constexpr int FRAGMENT = BcAccumulator::FRAGMENT;
    const int fragments = accum.width / FRAGMENT, across = a.groups * 2 * fragments;
    const int token = int(global_thread() / across), rest = int(global_thread() % across);
    if (token >= a.tokens)
        return;
    const int group = rest / (2 * fragments), which = rest / fragments % 2;
    const int first = rest % fragments * FRAGMENT;
    float totals[FRAGMENT / N][N] = {};
    for (int split = 0; split < accum.splits; split++) {
        const auto part =
            load<float, FRAGMENT>(accum.of(a, group, split * BcAccumulator::SPLIT_HEADS, which)[token], first);
#pragma unroll
        for (int n = 0; n < FRAGMENT; n++)
            totals[n / N][n % N] += part[BcAccumulator::column_offset(n)];
    }
    T *to = Head<T>::xbc(a, mg_scan_column(&a, group * (a.heads / a.groups), which))[token];
#pragma unroll
    for (int n = 0; n < FRAGMENT; n += N)
        if (first + n < a.state_size)
            store<T>(to, first + n, totals[n / N]);
}

int reduce_bc(const Args &a, const BcAccumulator &accum) {
    const bool vectorized = (mg_scan_inner(&a) | a.state_size) % PACK == 0 && aligned(a.xbc);
    const unsigned blocks = blocks_for(a.tokens * a.groups * 2 * accum.width / BcAccumulator::FRAGMENT);
    return with_type_and_width(a.dtype, vectorized, [&](auto type, auto width) {
        return launch("scan's dB and dC", reduce_splits<decltype(type), width>, blocks, THREADS, 0, a, accum);
    });
}

} // namespace

const char *why_slow_scan(mg_dtype dtype, int head_size, int state_size) {
    static char message[320];
    if (is_tiled(head_size, state_size))
        return dtype == MG_F32 ? "Mamba's scan in float32 runs without tensor cores, which is many times slower. They "
                                 "take --bf16 or --fp16"
                               : nullptr;
    snprintf(
        message, sizeof message,
        "Mamba's scan with a head size of %d and a state size of %d runs without tensor cores, which is many times "
        "slower. They take %sa --mamba-head-dim up to %d and a --mamba-state-dim up to %d, both multiples of %d",
        head_size, state_size, dtype == MG_F32 ? "--bf16 or --fp16, " : "", MAX_TILED_HEAD, STATE, PACK);
    return message;
}

extern "C" int cuda_scan_forward(const Args *a) {
    return can_use_tensor_cores(*a) ? mma_forward(*a) : plain_forward(*a);
}

extern "C" int cuda_scan_backward(const Args *a) {
    BcAccumulator accum = {int(mg_ceil_div(a->heads / a->groups, BcAccumulator::SPLIT_HEADS)),
                           int(mg_round_up(a->state_size, BcAccumulator::FRAGMENT))};
    if (!(accum.bc = workspace<float>(a->tokens * a->groups * accum.splits * 2 * accum.width)) ||
        !(accum.head_partials = workspace<float>(3 * int64_t(task_count(*a)))) ||
        !(accum.task_counter = zeroed_counters(1 + task_count(*a))))
        return -1;
    accum.semaphores = accum.task_counter + 1;
    if ((can_use_tensor_cores(*a) ? mma_backward(*a, accum) : plain_backward(*a, accum)) < 0 ||
        reduce_bc(*a, accum) < 0)
        return -1;
    return reduce_partials(
        {accum.head_partials, a->sequences.count, 3, a->heads, {a->d_dt_bias, a->d_a_log, a->d_skip}});
}

} // namespace mamba
