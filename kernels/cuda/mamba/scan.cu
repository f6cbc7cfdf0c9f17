// Chooses the scan's kernels, and joins the sums that the backward walks leave.
#include <stdio.h>

#include "scan.cuh"

namespace mamba {
namespace {

bool is_tiled(int head_size, int state_size) {
    return (head_size | state_size) % PACK == 0 && head_size <= MAX_TILED_HEAD && state_size <= STATE;
}

bool suits_tensor_cores(const Args &a) {
    return a.dtype != MG_F32 && is_tiled(a.head_size, a.state_size) && aligned(a.xbc, a.y, a.states);
}

// Replaces B and C by their gradients. A thread adds up the runs' sums for one square's columns of one token.
template <class T, int N> __global__ void join_runs(const __grid_constant__ Args a, const Sums sums) {
    constexpr int SQUARE = Sums::SQUARE;
    const int squares = sums.width / SQUARE, across = a.groups * 2 * squares;
    const int token = int(global_thread() / across), rest = int(global_thread() % across);
    if (token >= a.tokens)
        return;
    const int group = rest / (2 * squares), which = rest / squares % 2;
    const int first = rest % squares * SQUARE;
    float totals[SQUARE / N][N] = {};
    for (int run = 0; run < sums.runs; run++) {
        const auto part = load<float, SQUARE>(sums.of(a, group, run * Sums::RUN, which)[token], first);
#pragma unroll
        for (int n = 0; n < SQUARE; n++)
            totals[n / N][n % N] += part[Sums::place(n)];
    }
    T *to = Head<T>::xbc(a, mg_scan_column(&a, group * (a.heads / a.groups), which))[token];
#pragma unroll
    for (int n = 0; n < SQUARE; n += N)
        if (first + n < a.state_size)
            store<T>(to, first + n, totals[n / N]);
}

int join(const Args &a, const Sums &sums) {
    const bool packs = (mg_scan_inner(&a) | a.state_size) % PACK == 0 && aligned(a.xbc);
    const unsigned blocks = blocks_for(a.tokens * a.groups * 2 * sums.width / Sums::SQUARE);
    return with_type_and_width(a.dtype, packs, [&](auto type, auto width) {
        return launch("scan's dB and dC", join_runs<decltype(type), width>, blocks, THREADS, 0, a, sums);
    });
}

} // namespace

const char *why_slow_scan(mg_dtype dtype, int head_size, int state_size) {
    static char sentence[320];
    if (is_tiled(head_size, state_size))
        return dtype == MG_F32 ? "Mamba's scan in float32 runs without tensor cores, which is many times slower. They "
                                 "take --bf16 or --fp16"
                               : nullptr;
    snprintf(
        sentence, sizeof sentence,
        "Mamba's scan with a head size of %d and a state size of %d runs without tensor cores, which is many times "
        "slower. They take %sa --mamba-head-dim up to %d and a --mamba-state-dim up to %d, both multiples of %d",
        head_size, state_size, dtype == MG_F32 ? "--bf16 or --fp16, " : "", MAX_TILED_HEAD, STATE, PACK);
    return sentence;
}

extern "C" int cuda_scan_forward(const Args *a) { return suits_tensor_cores(*a) ? mma_forward(*a) : plain_forward(*a); }

extern "C" int cuda_scan_backward(const Args *a) {
    Sums sums = {int(mg_ceil_div(a->heads / a->groups, Sums::RUN)), int(mg_round_up(a->state_size, Sums::SQUARE))};
    if (!(sums.bc = scratch<float>(a->tokens * a->groups * sums.runs * 2 * sums.width)) ||
        !(sums.of_heads = scratch<float>(3 * int64_t(walks_of(*a)))) || !(sums.ticket = new_counters(1 + walks_of(*a))))
        return -1;
    sums.progress = sums.ticket + 1;
    if ((suits_tensor_cores(*a) ? mma_backward(*a, sums) : plain_backward(*a, sums)) < 0 || join(*a, sums) < 0)
        return -1;
    return reduce_partials({sums.of_heads, a->sequences.count, 3, a->heads, {a->d_dt_bias, a->d_a_log, a->d_skip}});
}

} // namespace mamba
