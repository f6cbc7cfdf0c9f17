// The scan's forward pass on tensor cores. It reads x, B, C and dt once and writes y; no state is written to memory. In
// each chunk the helpers compute M, while the state warps compute C R^T and update their state. The state warps then
// add M U. Without OUTPUTS, the kernel writes only each chunk's initial state, for the backward pass.
#include "mma.cuh"

namespace mamba {
namespace {

constexpr int HELPERS = 4, DT_HELPER = HELPERS - 1;
template <int P> constexpr int BLOCK = (HELPERS + STATE_WARPS<P>)*WARP;

template <class T, int P, bool OUTPUTS> struct Shared {
    struct Stage {
        Row<T, P> x[Q];
        Row<T, STATE> b[Q], c[OUTPUTS ? Q : 1];
        Decays<float> decays;
    } stages[2];
    std::conditional_t<OUTPUTS, LowerTriangle, char> m_matrix; // M, with each column multiplied by its dt
};

template <class T, class Stage> DEVICE void compute_m_strip(LowerTriangle &m_matrix, const Stage &stage, Strip strip) {
    float x[1][16] = {};
    warp_gemm_nt(x, stage.c + strip.row, stage.b + strip.first);
#pragma unroll
    for (int v = 0; v < 16; v++)
        x[0][v] *= stage.decays.L(strip.i(v), strip.j(v)) * stage.decays.dt[strip.j(v)];
    strip.write<T>(m_matrix, x[0]);
}

template <class T, int P, bool OUTPUTS>
DEVICE void helper_warp(const Args &a, const Head<T> &head, int chunks, Shared<T, P, OUTPUTS> &shared, int helper) {
    RawDt<T> raw(a, head, 0); // a chunk ahead of its use
    auto fill = [&](int chunk) {
        auto &stage = shared.stages[chunk % 2];
        copy_tile<HELPERS * WARP>(stage.x, head.x(a), head.first(chunk), head.end(), a.head_size);
        copy_tile<HELPERS * WARP>(stage.b, head.b(a), head.first(chunk), head.end(), a.state_size);
        if constexpr (OUTPUTS)
            copy_tile<HELPERS * WARP>(stage.c, head.c(a), head.first(chunk), head.end(), a.state_size);
        ptx::cp_async_commit();
        if (helper == DT_HELPER) {
            stage.decays.prepare(a, head, chunk, raw);
            raw = RawDt<T>(a, head, chunk + 1);
        }
    };
    fill(0);
    for (int chunk = 0; chunk < chunks; chunk++) {
        ptx::cp_async_wait<0>();
        chunk_barrier<BLOCK<P>>();
        if (chunk + 1 < chunks)
            fill(chunk + 1);
        if constexpr (OUTPUTS) {
#pragma unroll 1
            for (int strip = helper; helper != DT_HELPER && strip < Strip::COUNT; strip += DT_HELPER)
                compute_m_strip<T>(shared.m_matrix, shared.stages[chunk % 2], Strip(strip));
            chunk_barrier<BLOCK<P>>();
        }
    }
}

// Calls body(two floats in the cache, the index of the first) for this lane's part of a cached state.
template <class T, class Body> DEVICE void for_cached(const Args &a, const Head<T> &head, int channel, Body body) {
    float *cached = head.cached_state(a);
    if (!cached)
        return;
#pragma unroll
    for (int i = 0; i < STATE / 2; i += 2) {
        const int p = channel + lane_row() + 8 * row_of(i), n = lane_column() + column(i);
        if (p < a.head_size && n < a.state_size)
            body(*reinterpret_cast<float2 *>(cached + p * a.state_size + n), i);
    }
}

template <class T, int P>
DEVICE void state_warp_forward(const Args &a, const Head<T> &head, Shared<T, P, true> &shared, State<T> &R) {
    for_cached(a, head, R.channel, [&](const float2 pair, int i) { R.values[i] = pair.x, R.values[i + 1] = pair.y; });
    const Matrix<T> out = head.y(a, R.channel);
    for (int chunk = 0; chunk < head.chunks(); chunk++) {
        const auto &stage = shared.stages[chunk % 2];
        float y[ROW_TILES][8] = {};
        chunk_barrier<BLOCK<P>>();
        multiply_by_state(y, stage.c, [&](int n) { return R.rounded(n); });
        scale_tokens(y, stage.decays.e);
        R.update(stage.decays.lambda(), stage.decays.f_dt, stage.x, stage.b);
        chunk_barrier<BLOCK<P>>();
#pragma unroll
        for (int k = 0; k < ROW_TILES; k++) {
            const Fragment x = load_right(stage.x, 16 * k, R.channel), skipped = load_left(stage.x, 16 * k, R.channel);
#pragma unroll
            for (int row_tile = k; row_tile < ROW_TILES; row_tile++)
                mma_add<T>(y[row_tile], 0, load_left(&shared.m_matrix, 16 * row_tile, 16 * k), x);
#pragma unroll
            for (int i = 0; i < 8; i++)
                y[k][i] = fmaf(head.skip, skipped.at<T>(i), y[k][i]);
            store_rows(out, head.first(chunk) + 16 * k, head.end(), a.head_size - R.channel, y[k]);
        }
    }
    for_cached(a, head, R.channel, [&](float2 &pair, int i) { pair = float2{R.values[i], R.values[i + 1]}; });
}

// With heads of 64, two blocks fit on an SM and hide each other's latency.
template <class T, int P, bool OUTPUTS>
__global__ void __launch_bounds__(BLOCK<P>, P == 64 ? 2 : 1) mma_scan(const __grid_constant__ Args a, T *states) {
    auto &shared = *ptx::dynamic_smem<Shared<T, P, OUTPUTS>>();
    const auto head = Head<T>::of(a, blockIdx.x);
    const int warp = warp_number(), chunks = head.chunks() - !OUTPUTS;
    if (!chunks)
        return;
    if (warp < HELPERS)
        return helper_warp(a, head, chunks, shared, warp);
    State<T> R = {16 * (warp - HELPERS)};
    if constexpr (OUTPUTS) {
        state_warp_forward(a, head, shared, R);
    } else {
        for (int chunk = 0; chunk < chunks; chunk++) {
            const auto &stage = shared.stages[chunk % 2];
            chunk_barrier<BLOCK<P>>();
            R.update(stage.decays.lambda(), stage.decays.f_dt, stage.x, stage.b);
            store_rows<T>({head.prev_state(a, states, chunk + 1), a.state_size}, R.channel, a.head_size, a.state_size,
                          R.values);
        }
    }
}

template <bool OUTPUTS> int launch_scan(const char *name, const Args &a, void *states) {
    return with_tiled_head(a, [&](auto type, auto width) {
        using T = decltype(type);
        constexpr int bytes = sizeof(Shared<T, width, OUTPUTS>);
        static_assert(bytes <= MIN_SHARED_BYTES);
        return launch(name, mma_scan<T, width, OUTPUTS>, task_count(a), BLOCK<width>, bytes, a,
                      static_cast<T *>(states));
    });
}

} // namespace

int mma_forward(const Args &a) { return launch_scan<true>("scan", a, nullptr); }
int mma_chunk_states(const Args &a, void *chunk_states) { return launch_scan<false>("scan's states", a, chunk_states); }

} // namespace mamba
