// The decode step of the scan (mamba_ssm's selective_state_update): one token of each sequence updates its cached
// state. It is memory-bound, at 8 bytes for each element of a state. A warp takes ROWS rows of one head's state.
#include "scan.cuh"

namespace mamba {
namespace {

constexpr int ROWS = 4, WARPS = 4;

template <class T, int N> __global__ void __launch_bounds__(WARPS *WARP) step_states(const __grid_constant__ Args a) {
    const int first = (blockIdx.y * WARPS + threadIdx.x / WARP) * ROWS, last = a.head_size - 1;
    if (first > last)
        return;
    const auto head = Head<T>::of(a, blockIdx.x);
    const int token = head.sequence.first;
    const float dt = head.dt(a, head.raw_dt(a, token)).value, decay = expf(dt * head.A);
    float *states = head.cached_state(a), x[ROWS], y[ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        x[r] = float(head.x(a)[token][min(first + r, last)]);
    for (int n = lane() * N; n < a.state_size; n += WARP * N) {
        const Pack<T, N> b = load<T, N>(head.b(a)[token], n), c = load<T, N>(head.c(a)[token], n);
        Pack<float, N> rows[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            rows[r] = load<float, N>(states, min(first + r, last) * a.state_size + n);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            float state[N];
#pragma unroll
            for (int i = 0; i < N; i++) {
                state[i] = decay * rows[r][i] + dt * x[r] * b[i];
                y[r] += state[i] * c[i];
            }
            if (first + r <= last)
                store<float>(states, (first + r) * a.state_size + n, state);
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        y[r] = warp_reduce(y[r], Sum()) + head.skip * x[r];
        if (N < ROWS && lane() == r && first + r <= last)
            head.y(a)[token][first + r] = T(y[r]);
    }
    if (N == ROWS && lane() == 0)
        store<T>(head.y(a)[token], first, y);
}

} // namespace

extern "C" int cuda_scan_step(const Args *a) {
    const bool vectorized = (a->head_size | a->state_size) % 4 == 0 && aligned(a->xbc, a->states, a->y);
    const dim3 grid(a->sequences.count * a->heads, mg_ceil_div(a->head_size, WARPS * ROWS));
    return with_type(a->dtype, [&](auto type) {
        using T = decltype(type);
        return launch("scan step", vectorized ? step_states<T, 4> : step_states<T, 1>, grid, WARPS * WARP, 0, *a);
    });
}

} // namespace mamba
