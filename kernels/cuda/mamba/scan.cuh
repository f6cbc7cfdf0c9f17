// What the scan's kernels share. A block makes one walk: over the chunks of one sequence, for one head.
// docs/kernels.md has the formulas, in these letters.
#pragma once
#include "kernels/cuda/tiles.cuh"
#include "kernels/cuda/ordered_reduce.cuh"
#include "kernels/cuda/elementwise.cuh"

namespace mamba {

using Args = mg_scan_args;
constexpr int Q = 2 * WARP; // tokens in a chunk

inline int walks_of(const Args &a) { return a.sequences.count * a.heads; }
// The elements of an array that holds the state entering every chunk but a sequence's first.
inline int64_t chunk_states_size(const Args &a) { return mg_ceil_div(a.tokens, Q) * mg_scan_inner(&a) * a.state_size; }

template <class T> struct Head {
    mg_sequence sequence;
    int walk, number, group, in_group;
    float A, bias, skip;

    static DEVICE Head of(const Args &a, int walk) {
        const int number = walk % a.heads, per_group = a.heads / a.groups;
        return {a.sequences.list[walk / a.heads],
                walk,
                number,
                number / per_group,
                number % per_group,
                -expf(a.a_log[number]),
                a.dt_bias[number],
                a.skip[number]};
    }

    static DEVICE Matrix<T> xbc(const Args &a, int64_t column) {
        return {static_cast<T *>(a.xbc) + column, mg_scan_width(&a)};
    }
    DEVICE Matrix<T> x(const Args &a, int channel = 0) const { return xbc(a, number * a.head_size + channel); }
    DEVICE Matrix<T> b(const Args &a) const { return xbc(a, mg_scan_inner(&a) + group * a.state_size); }
    DEVICE Matrix<T> c(const Args &a) const { return xbc(a, mg_scan_inner(&a) + (a.groups + group) * a.state_size); }
    DEVICE Matrix<T> y(const Args &a, int channel = 0) const {
        return {static_cast<T *>(a.y) + number * a.head_size + channel, mg_scan_inner(&a)};
    }

    DEVICE int chunks() const { return (sequence.length + Q - 1) / Q; }
    DEVICE int first(int chunk) const { return sequence.first + chunk * Q; }
    DEVICE int end() const { return sequence.first + sequence.length; }

    DEVICE T raw_dt(const Args &a, int token) const {
        return static_cast<const T *>(a.raw_dt)[token * a.stride + number];
    }
    DEVICE mg_dt step(const Args &a, T raw) const { return mg_softplus_dt(float(raw) + bias, a.dt_min, a.dt_max); }

    template <class S> DEVICE S *state_in(const Args &a, S *states, int slot) const {
        return states + (int64_t(slot) * a.heads + number) * a.head_size * a.state_size;
    }
    DEVICE float *cached_state(const Args &a) const {
        return a.states ? state_in(a, a.states, sequence.slot) : nullptr;
    }
    // Such chunks begin at least Q tokens apart, whichever their sequences.
    template <class S> DEVICE S *entering(const Args &a, S *chunk_states, int chunk) const {
        return state_in(a, chunk_states, first(chunk) / Q);
    }
};

// Where a warp works on a whole chunk, lane l has tokens 2 l and 2 l + 1.
template <class T> struct RawSteps {
    T values[2];

    DEVICE RawSteps(const Args &a, const Head<T> &head, int chunk) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            values[i] = head.raw_dt(a, min(head.first(max(chunk, 0)) + 2 * lane() + i, head.end() - 1));
    }
};

// The sum of x over the lanes before this one, or with LATER, after it. Its own x never enters, not even to be taken
// out again: under fast decay the last token's term is by far the largest, and would drown the others.
template <bool LATER = false, class Real> DEVICE Real sum_over_other_lanes(Real x) {
    auto from = [&](int distance) {
        const Real got = LATER ? __shfl_down_sync(ALL_LANES, x, distance) : __shfl_up_sync(ALL_LANES, x, distance);
        return (LATER ? WARP - 1 - lane() : lane()) >= distance ? got : 0;
    };
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
        x += from(distance);
    return from(1);
}

// A chunk's steps and decays. Past the sequence's end the step is 0.
template <class Real> struct alignas(16) Decays {
    Real c[Q]; // running sums of step * A, in base 2
    float step[Q], slope[Q], e[Q], f[Q], f_step[Q];

    DEVICE float lambda() const { return e[Q - 1]; }
    DEVICE float L(int i, int j) const { return j <= i ? ptx::ex2_approx(float(c[i] - c[j])) : 0; }

    // One whole warp calls it.
    template <class T> DEVICE void prepare(const Args &a, const Head<T> &head, int chunk, const RawSteps<T> &raw) {
        const int k = 2 * lane();
        mg_dt steps[2];
        Real logs[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            steps[i] = head.first(chunk) + k + i < head.end() ? head.step(a, raw.values[i]) : mg_dt{0, 0};
            logs[i] = steps[i].size * head.A * LOG2_E;
        }
        const Real before = sum_over_other_lanes(logs[0] + logs[1]);
        const Real sums[2] = {before + logs[0], before + logs[0] + logs[1]};
        const Real total = __shfl_sync(ALL_LANES, sums[1], WARP - 1);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float rest = ptx::ex2_approx(float(total - sums[i]));
            c[k + i] = sums[i], step[k + i] = steps[i].size, slope[k + i] = steps[i].slope;
            e[k + i] = ptx::ex2_approx(float(sums[i])), f[k + i] = rest, f_step[k + i] = rest * steps[i].size;
        }
    }
};

// ---- Backward ----

// The gradient of token k's log decay is the sum of `later` from k on, of step * `earlier` before k, and the chunk's
// kappa. Its step's gradient has `direct` too, and `skip` is its part of D's.
struct TokenTerms {
    float later, earlier, direct, skip;
};

// One warp turns each chunk's terms into the raw steps' gradient, and sums the head's own.
struct StepGradients {
    float d_bias = 0, d_a_log = 0, d_skip = 0;

    template <class T, class Real>
    DEVICE void write(const Args &a, const Head<T> &head, int chunk, const Decays<Real> &decays,
                      const TokenTerms (&terms)[2], float kappa) {
        const int k = 2 * lane();
        const float q = decays.step[k] * terms[0].earlier;
        const float others = sum_over_other_lanes<true>(terms[0].later + terms[1].later) +
                             sum_over_other_lanes(q + decays.step[k + 1] * terms[1].earlier) + kappa;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int token = head.first(chunk) + k + i;
            const float da = head.A * (others + terms[1].later + (i ? q : terms[0].later));
            const float d_raw = (terms[i].direct + da) * decays.slope[k + i];
            if (token < head.end()) {
                static_cast<T *>(a.d_raw_dt)[token * a.stride + head.number] = T(d_raw);
                d_bias += d_raw, d_a_log += decays.step[k + i] * da, d_skip += terms[i].skip;
            }
        }
    }

    // `shares` is [sequences, 3, heads].
    DEVICE void finish(const Args &a, int walk, float *shares) const {
        const float sums[] = {warp_reduce(d_bias, Sum()), warp_reduce(d_a_log, Sum()), warp_reduce(d_skip, Sum())};
#pragma unroll
        for (int i = 0; i < 3; i++)
            if (lane() == i)
                shares[(int64_t(walk / a.heads) * 3 + i) * a.heads + walk % a.heads] = sums[i];
    }
};

// The heads of a group share B and C. In runs of up to RUN heads, each adds its dB and dC for a chunk to fp32 sums once
// the head before it has, so the order is fixed and the sums are still in the cache. Blocks draw their walks from a
// ticket: the walk that one waits for has a smaller ticket, and so is running or done.
struct Sums {
    // A run's last head starts RUN - 1 chunks late; shorter runs leave more sums to join. Not tuned on a card.
    static constexpr int RUN = 8, SQUARE = 16;
    int runs, width;        // in a group; the state's size, in whole SQUAREs
    float *bc;              // [tokens, groups, runs, 2, width]
    float *of_heads;        // for StepGradients
    int *ticket, *progress; // progress counts each walk's finished chunks

    // Where column n lies in a row of sums: the four that a lane holds of a square are neighbours.
    static DEVICE constexpr int place(int n) { return n / SQUARE * SQUARE + n % 8 / 2 * 4 + n / 8 % 2 * 2 + n % 2; }
    template <class T> static DEVICE bool leads(const Head<T> &head) { return head.in_group % RUN == 0; }

    // A row for each token: dB, or with `which` 1, dC.
    DEVICE Matrix<float> of(const Args &a, int group, int in_group, int which) const {
        return {bc + ((group * runs + in_group / RUN) * 2 + which) * width, int64_t(a.groups) * runs * 2 * width};
    }

    // The whole block calls it. `head` is in shared memory, where it takes no registers between its uses.
    template <class T> DEVICE void draw_walk(const Args &a, Head<T> &head) const {
        if (threadIdx.x == 0)
            head = Head<T>::of(a, atomicAdd(ticket, 1));
        __syncthreads();
    }
    // One thread calls these two, with a barrier between them and the block's additions.
    template <class T> DEVICE void report(const Args &a, const Head<T> &head, int done) const {
        if (const int next = head.in_group + 1; next % RUN && next < a.heads / a.groups)
            store_release(progress + head.walk, done);
    }
    template <class T> DEVICE void wait_for_turn(const Head<T> &head, int done) const {
        if (!leads(head))
            poll([&] { return load_acquire(progress + head.walk - 1) > done; });
    }
};

int plain_forward(const Args &a);
int plain_backward(const Args &a, const Sums &sums);

// These need a 16-bit type, and heads and states of whole packs, up to these sizes.
constexpr int MAX_TILED_HEAD = 80, STATE = 128;
int mma_forward(const Args &a);
int mma_backward(const Args &a, const Sums &sums);
// Fills an array of chunk_states_size() elements of a's type.
int mma_chunk_states(const Args &a, void *chunk_states);

} // namespace mamba
