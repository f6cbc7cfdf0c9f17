// What the kernels of Mamba-2's chunked scan (SSD) share. A block runs one task: the chunks of one sequence, for one
// head. docs/kernels.md has the formulas, with the same letters.
#pragma once
#include "kernels/cuda/tiles.cuh"
#include "kernels/cuda/ordered_reduce.cuh"
#include "kernels/cuda/elementwise.cuh"

namespace mamba {

using Args = mg_scan_args;
constexpr int Q = 2 * WARP; // tokens in a chunk

inline int task_count(const Args &a) { return a.sequences.count * a.heads; }
// The size of the array of chunk states, which holds the initial state of every chunk but a sequence's first.
inline int64_t chunk_states_size(const Args &a) { return mg_ceil_div(a.tokens, Q) * mg_scan_inner(&a) * a.state_size; }

template <class T> struct Head {
    mg_sequence sequence;
    int task, number, group, in_group;
    float A, bias, skip;

    static DEVICE Head of(const Args &a, int task) {
        const int number = task % a.heads, per_group = a.heads / a.groups;
        return {a.sequences.list[task / a.heads],
                task,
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
    DEVICE mg_dt dt(const Args &a, T raw) const { return mg_softplus_dt(float(raw) + bias, a.dt_min, a.dt_max); }

    template <class S> DEVICE S *state_in(const Args &a, S *states, int slot) const {
        return states + (int64_t(slot) * a.heads + number) * a.head_size * a.state_size;
    }
    DEVICE float *cached_state(const Args &a) const {
        return a.states ? state_in(a, a.states, sequence.slot) : nullptr;
    }
    // The chunk's initial state. Chunks that have one start at least Q tokens apart, even in different sequences.
    template <class S> DEVICE S *prev_state(const Args &a, S *chunk_states, int chunk) const {
        return state_in(a, chunk_states, first(chunk) / Q);
    }
};

// A chunk's dt before the bias and the softplus. Lane l of a warp has tokens 2 l and 2 l + 1.
template <class T> struct RawDt {
    T values[2];

    DEVICE RawDt(const Args &a, const Head<T> &head, int chunk) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            values[i] = head.raw_dt(a, min(head.first(max(chunk, 0)) + 2 * lane() + i, head.end() - 1));
    }
};

// The exclusive prefix sum of x over the lanes, or with LATER the suffix sum. A lane's own x is never added and then
// subtracted: under fast decay the last token's term is by far the largest, and would swamp the others.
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

// A chunk's dt and decay factors. Past the sequence's end, dt is 0.
template <class Real> struct alignas(16) Decays {
    Real c[Q]; // the cumulative sum of dt * A, in base 2
    float dt[Q], slope[Q], e[Q], f[Q], f_dt[Q];

    DEVICE float lambda() const { return e[Q - 1]; }
    DEVICE float L(int i, int j) const { return j <= i ? ptx::ex2_approx(float(c[i] - c[j])) : 0; }

    // One whole warp calls it.
    template <class T> DEVICE void prepare(const Args &a, const Head<T> &head, int chunk, const RawDt<T> &raw) {
        const int k = 2 * lane();
        mg_dt dts[2];
        Real logs[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            dts[i] = head.first(chunk) + k + i < head.end() ? head.dt(a, raw.values[i]) : mg_dt{0, 0};
            logs[i] = dts[i].value * head.A * LOG2_E;
        }
        const Real before = sum_over_other_lanes(logs[0] + logs[1]);
        const Real sums[2] = {before + logs[0], before + logs[0] + logs[1]};
        const Real total = __shfl_sync(ALL_LANES, sums[1], WARP - 1);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float rest = ptx::ex2_approx(float(total - sums[i]));
            c[k + i] = sums[i], dt[k + i] = dts[i].value, slope[k + i] = dts[i].slope;
            e[k + i] = ptx::ex2_approx(float(sums[i])), f[k + i] = rest, f_dt[k + i] = rest * dts[i].value;
        }
    }
};

// ---- Backward ----

// The gradient of token k's log decay is the sum of `later` from k on, of dt * `earlier` before k, and the chunk's
// kappa. The gradient of its dt also has the term `direct`. `skip` is its contribution to D's gradient.
struct TokenTerms {
    float later, earlier, direct, skip;
};

// One warp computes d(raw dt) from each chunk's terms, and sums the gradients of the head's dt_bias, A_log and D.
struct DtGradients {
    float d_bias = 0, d_a_log = 0, d_skip = 0;

    template <class T, class Real>
    DEVICE void write(const Args &a, const Head<T> &head, int chunk, const Decays<Real> &decays,
                      const TokenTerms (&terms)[2], float kappa) {
        const int k = 2 * lane();
        const float q = decays.dt[k] * terms[0].earlier;
        const float others = sum_over_other_lanes<true>(terms[0].later + terms[1].later) +
                             sum_over_other_lanes(q + decays.dt[k + 1] * terms[1].earlier) + kappa;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int token = head.first(chunk) + k + i;
            const float da = head.A * (others + terms[1].later + (i ? q : terms[0].later));
            const float d_raw = (terms[i].direct + da) * decays.slope[k + i];
            if (token < head.end()) {
                static_cast<T *>(a.d_raw_dt)[token * a.stride + head.number] = T(d_raw);
                d_bias += d_raw, d_a_log += decays.dt[k + i] * da, d_skip += terms[i].skip;
            }
        }
    }

    // `partials` is [sequences, 3, heads].
    DEVICE void finish(const Args &a, int task, float *partials) const {
        const float sums[] = {warp_reduce(d_bias, Sum()), warp_reduce(d_a_log, Sum()), warp_reduce(d_skip, Sum())};
#pragma unroll
        for (int i = 0; i < 3; i++)
            if (lane() == i)
                partials[(int64_t(task / a.heads) * 3 + i) * a.heads + task % a.heads] = sums[i];
    }
};

// The fp32 accumulators of dB and dC, which the heads of a group share. A group is divided into splits of up to
// SPLIT_HEADS heads, each with its own accumulator. A head adds a chunk's dB and dC after the previous head of its
// split has, so the order is fixed and the accumulator is still in the L2 cache. Blocks fetch their tasks through an
// atomic counter. The task that a block waits for has a smaller number, so it is running or done: there is no deadlock.
struct BcAccumulator {
    // A split's last head starts SPLIT_HEADS - 1 chunks late, but smaller splits leave more to reduce. 8 is untuned.
    static constexpr int SPLIT_HEADS = 8, FRAGMENT = 16;
    int splits, width;              // splits in a group; the state size, rounded up to FRAGMENT
    float *bc;                      // [tokens, groups, splits, 2, width]
    float *head_partials;           // for DtGradients
    int *task_counter, *semaphores; // a task's semaphore counts the chunks that it has added

    // The offset of column n in a row. The four columns that a lane holds of a fragment are adjacent.
    static DEVICE constexpr int column_offset(int n) {
        return n / FRAGMENT * FRAGMENT + n % 8 / 2 * 4 + n / 8 % 2 * 2 + n % 2;
    }
    template <class T> static DEVICE bool is_first_in_split(const Head<T> &head) {
        return head.in_group % SPLIT_HEADS == 0;
    }

    // A row for each token: dB, or with `which` 1, dC.
    DEVICE Matrix<float> of(const Args &a, int group, int in_group, int which) const {
        return {bc + ((group * splits + in_group / SPLIT_HEADS) * 2 + which) * width,
                int64_t(a.groups) * splits * 2 * width};
    }

    // The whole block calls it. `head` is in shared memory, where it takes no registers between its uses.
    template <class T> DEVICE void fetch_task(const Args &a, Head<T> &head) const {
        if (threadIdx.x == 0)
            head = Head<T>::of(a, atomicAdd(task_counter, 1));
        __syncthreads();
    }
    // One thread calls signal and wait. A barrier must separate each call from the block's additions.
    template <class T> DEVICE void signal(const Args &a, const Head<T> &head, int done) const {
        if (const int next = head.in_group + 1; next % SPLIT_HEADS && next < a.heads / a.groups)
            store_release(semaphores + head.task, done);
    }
    template <class T> DEVICE void wait(const Head<T> &head, int done) const {
        if (!is_first_in_split(head))
            spin_until([&] { return load_acquire(semaphores + head.task - 1) > done; });
    }
};

int plain_forward(const Args &a);
int plain_backward(const Args &a, const BcAccumulator &accum);

// The tensor-core kernels need a 16-bit type, and head and state sizes that are multiples of 8, up to these limits.
constexpr int MAX_TILED_HEAD = 80, STATE = 128;
int mma_forward(const Args &a);
int mma_backward(const Args &a, const BcAccumulator &accum);
// Fills an array of chunk_states_size() elements of a's type.
int mma_chunk_states(const Args &a, void *chunk_states);

} // namespace mamba
