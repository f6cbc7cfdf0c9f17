// The scan's forward walk on tensor cores. It reads x, B, C and the steps once and writes y: no state reaches memory.
// In a chunk the helpers build M while the carriers read their state out and advance it; the carriers then add M U.
// Without OUTPUTS the same walk writes only the state that enters each chunk, for the backward pass.
#include "mma.cuh"

namespace mamba {
namespace {

constexpr int HELPERS = 4, STEP_HELPER = HELPERS - 1;
template <int P> constexpr int BLOCK = (HELPERS + CARRIERS<P>)*WARP;

template <class T, int P, bool OUTPUTS> struct Shared {
    struct Stage {
        Row<T, P> x[Q];
        Row<T, STATE> b[Q], c[OUTPUTS ? Q : 1];
        Decays<float> decays;
    } stages[2];
    std::conditional_t<OUTPUTS, Triangle, char> mixing; // M, with each column times its step
};

template <class T, class Stage> DEVICE void mix(Triangle &mixing, const Stage &stage, Strip strip) {
    float x[1][16] = {};
    multiply_transposed(x, stage.c + strip.row, stage.b + strip.first);
#pragma unroll
    for (int v = 0; v < 16; v++)
        x[0][v] *= stage.decays.L(strip.i(v), strip.j(v)) * stage.decays.step[strip.j(v)];
    strip.write<T>(mixing, x[0]);
}

template <class T, int P, bool OUTPUTS>
DEVICE void help(const Args &a, const Head<T> &head, int chunks, Shared<T, P, OUTPUTS> &shared, int helper) {
    RawSteps<T> raw(a, head, 0); // a chunk ahead of its use
    auto fill = [&](int chunk) {
        auto &stage = shared.stages[chunk % 2];
        copy_tile<HELPERS * WARP>(stage.x, head.x(a), head.first(chunk), head.end(), a.head_size);
        copy_tile<HELPERS * WARP>(stage.b, head.b(a), head.first(chunk), head.end(), a.state_size);
        if constexpr (OUTPUTS)
            copy_tile<HELPERS * WARP>(stage.c, head.c(a), head.first(chunk), head.end(), a.state_size);
        ptx::cp_async_commit();
        if (helper == STEP_HELPER) {
            stage.decays.prepare(a, head, chunk, raw);
            raw = RawSteps<T>(a, head, chunk + 1);
        }
    };
    fill(0);
    for (int chunk = 0; chunk < chunks; chunk++) {
        ptx::cp_async_wait<0>();
        meet<BLOCK<P>>();
        if (chunk + 1 < chunks)
            fill(chunk + 1);
        if constexpr (OUTPUTS) {
#pragma unroll 1
            for (int strip = helper; helper != STEP_HELPER && strip < Strip::COUNT; strip += STEP_HELPER)
                mix<T>(shared.mixing, shared.stages[chunk % 2], Strip(strip));
            meet<BLOCK<P>>();
        }
    }
}

// Calls body(pair in the cache, its first value's number) for this lane's part of a cached state.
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
DEVICE void carry_outputs(const Args &a, const Head<T> &head, Shared<T, P, true> &shared, State<T> &R) {
    for_cached(a, head, R.channel, [&](const float2 pair, int i) { R.values[i] = pair.x, R.values[i + 1] = pair.y; });
    const Matrix<T> out = head.y(a, R.channel);
    for (int chunk = 0; chunk < head.chunks(); chunk++) {
        const auto &stage = shared.stages[chunk % 2];
        float y[BANDS][8] = {};
        meet<BLOCK<P>>();
        read_out(y, stage.c, [&](int n) { return R.rounded(n); });
        scale_tokens(y, stage.decays.e);
        R.carry(stage.decays.lambda(), stage.decays.f_step, stage.x, stage.b);
        meet<BLOCK<P>>();
#pragma unroll
        for (int k = 0; k < BANDS; k++) {
            const Square x = right(stage.x, 16 * k, R.channel), skipped = left(stage.x, 16 * k, R.channel);
#pragma unroll
            for (int band = k; band < BANDS; band++)
                add_product<T>(y[band], 0, left(&shared.mixing, 16 * band, 16 * k), x);
#pragma unroll
            for (int i = 0; i < 8; i++)
                y[k][i] = fmaf(head.skip, skipped.at<T>(i), y[k][i]);
            store_rows(out, head.first(chunk) + 16 * k, head.end(), a.head_size - R.channel, y[k]);
        }
    }
    for_cached(a, head, R.channel, [&](float2 &pair, int i) { pair = float2{R.values[i], R.values[i + 1]}; });
}

// Two blocks of heads of 64 fit on a multiprocessor, and cover each other's waits.
template <class T, int P, bool OUTPUTS>
__global__ void __launch_bounds__(BLOCK<P>, P == 64 ? 2 : 1) mma_scan(const __grid_constant__ Args a, T *states) {
    auto &shared = *ptx::dynamic_smem<Shared<T, P, OUTPUTS>>();
    const auto head = Head<T>::of(a, blockIdx.x);
    const int warp = warp_number(), chunks = head.chunks() - !OUTPUTS;
    if (!chunks)
        return;
    if (warp < HELPERS)
        return help(a, head, chunks, shared, warp);
    State<T> R = {16 * (warp - HELPERS)};
    if constexpr (OUTPUTS) {
        carry_outputs(a, head, shared, R);
    } else {
        for (int chunk = 0; chunk < chunks; chunk++) {
            const auto &stage = shared.stages[chunk % 2];
            meet<BLOCK<P>>();
            R.carry(stage.decays.lambda(), stage.decays.f_step, stage.x, stage.b);
            store_rows<T>({head.entering(a, states, chunk + 1), a.state_size}, R.channel, a.head_size, a.state_size,
                          R.values);
        }
    }
}

template <bool OUTPUTS> int walk(const char *name, const Args &a, void *states) {
    return with_tiled_head(a, [&](auto type, auto width) {
        using T = decltype(type);
        constexpr int bytes = sizeof(Shared<T, width, OUTPUTS>);
        static_assert(bytes <= LEAST_SHARED_BYTES);
        return launch(name, mma_scan<T, width, OUTPUTS>, walks_of(a), BLOCK<width>, bytes, a, static_cast<T *>(states));
    });
}

} // namespace

int mma_forward(const Args &a) { return walk<true>("scan", a, nullptr); }
int mma_chunk_states(const Args &a, void *chunk_states) { return walk<false>("scan's states", a, chunk_states); }

} // namespace mamba
