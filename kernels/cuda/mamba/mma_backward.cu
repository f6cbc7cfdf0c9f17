// The scan's backward pass on tensor cores. It goes from a sequence's last chunk to its first, with Z in the state
// warps.
//
//                  Helpers                                    State warps
//     1st barrier
//                  0 to 5: a strip each of M, dCB and W       V = f (B Z^T), q, kappa; Z rounded for the helpers
//                  6: the previous iteration's d(dt),
//                     then the next chunk's decays
//     2nd barrier
//                  0 to 3: 32 columns each of dB              dU = V + M^T dY, dX; the next Z
//                  4 to 7: the same of dC, and p
//
// One more warp waits for and signals the semaphores of BcAccumulator. It joins neither barrier, so no GEMM waits for
// its accesses to global memory. A helper waits for it only when its dB or dC is ready to be added.
//
// Where shared memory is short (COMPACT), the rounded Z overwrites R after the 2nd barrier, once dC has read R.
#include "mma_epilogue.cuh"

namespace mamba {
namespace {

constexpr int HELPERS = 8, DT_HELPER = Strip::COUNT, COLUMNS = 32;
template <int P> constexpr int WORKERS = (HELPERS + STATE_WARPS<P>)*WARP;
template <int P> constexpr int BLOCK = WORKERS<P> + WARP;

// Named barriers at which one side arrives without waiting. Each helper has its own MAY_ADD barrier.
enum Barrier { R_IS_READ = 2, Z_IS_WRITTEN, HAS_ADDED, MAY_ADD };
template <int P> constexpr int Z_THREADS = (HELPERS / 2 + STATE_WARPS<P>)*WARP;
constexpr int ADDED_THREADS = (HELPERS + 1) * WARP, MAY_ADD_THREADS = 2 * WARP;

struct Params {
    Args a;
    BcAccumulator accum;
    void *states;
    int stages; // with one, copies do not overlap the GEMMs
};

// Each warp's part of a chunk's TokenTerms. They are read before the next chunk's 2nd barrier, so only those that are
// written before that barrier need two copies.
template <int P> struct Terms {
    struct Early {
        float earlier[STATE_WARPS<P>][Q];
        float w_rows[2][Q], w_columns[ROW_TILES][Q]; // by the strips' columns and rows
        float skip[Q], kappa[STATE_WARPS<P>];
    } early[2];
    float direct[STATE_WARPS<P>][Q], p[STATE / COLUMNS][Q];

    DEVICE TokenTerms of(int done, int k) const {
        const Early &e = early[done % 2];
        TokenTerms terms = {e.w_rows[0][k] + (k < 32 ? 0 : e.w_rows[1][k]), 0, 0, e.skip[k]};
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++)
            terms.later += p[i][k] - (i < 2 && k >= 32 ? 0 : e.w_columns[i][k]);
#pragma unroll
        for (int i = 0; i < STATE_WARPS<P>; i++)
            terms.earlier += e.earlier[i][k], terms.direct += direct[i][k];
        return terms;
    }
};

template <class T, int P> struct Stage {
    Row<T, P> x[Q], dy[Q];
    Row<T, STATE> b[Q], c[Q], r[P];
};

// The double buffers are indexed by the number of chunks done. COMPACT stores Z over R. All layouts give the same bits.
template <class T, int P, bool COMPACT> struct Shared {
    Head<T> head;
    LowerTriangle m, d_cb;
    Decays<float> decays[2];
    Terms<P> terms;
    std::conditional_t<COMPACT, char, Row<T, STATE>[P]> own_z;
    Stage<T, P> stages[2]; // last, so that a COMPACT block can leave the second out

    static constexpr int bytes(int stages) { return sizeof(Shared) - (2 - stages) * sizeof(Stage<T, P>); }
    static DEVICE bool has_two_stages(const Params &params) { return !COMPACT || params.stages == 2; }
    DEVICE Stage<T, P> &stage(const Params &params, int done) { return stages[done & has_two_stages(params)]; }
    DEVICE Row<T, STATE> *z(Stage<T, P> &stage) {
        if constexpr (COMPACT)
            return stage.r;
        else
            return own_z;
    }
};

template <int N> DEVICE float total(const float (&parts)[N]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        sum += parts[i];
    return sum;
}

// ---- Helpers ----

// W's diagonal does not depend on the decay. It is left out of the sums, where under fast decay it would swamp the
// rest.
template <class T, int P, bool COMPACT>
DEVICE void compute_m_strip(Shared<T, P, COMPACT> &shared, const Stage<T, P> &stage, int done, Strip strip) {
    const Decays<float> &decays = shared.decays[done % 2];
    auto &terms = shared.terms.early[done % 2];
    float m[1][16] = {}, d_cb[1][16] = {}, rows[2] = {}, columns[8] = {};
    warp_gemm_nt(m, stage.c + strip.row, stage.b + strip.first);
    warp_gemm_nt(d_cb, stage.dy + strip.row, stage.x + strip.first);
#pragma unroll
    for (int v = 0; v < 16; v++) {
        const float L = decays.L(strip.i(v), strip.j(v));
        if (strip.i(v) == strip.j(v))
            terms.skip[strip.i(v)] = d_cb[0][v];
        d_cb[0][v] *= L * decays.dt[strip.j(v)];
        const float w = strip.j(v) < strip.i(v) ? d_cb[0][v] * m[0][v] : 0;
        m[0][v] *= L;
        rows[row_of(v)] += w, columns[v / 4 * 2 + v % 2] += w;
    }
    strip.write<T>(shared.m, m[0]);
    strip.write<T>(shared.d_cb, d_cb[0]);
    write_row_sums(terms.w_rows[strip.first / 32] + strip.row, rows);
    write_column_sums(terms.w_columns[strip.row / 16] + strip.first, columns);
}

// Computes COLUMNS columns of dC = e (dY R) + dCB B, or of dB = f dt (X Z) + dCB^T C.
template <bool OF_C, class T, int P, bool COMPACT>
DEVICE void compute_bc_gradient(float (&x)[ROW_TILES][COLUMNS / 2], Shared<T, P, COMPACT> &shared, Stage<T, P> &stage,
                                int done, int first) {
    const Row<T, STATE> *state = OF_C ? stage.r : shared.z(stage);
    if (!OF_C && COMPACT)
        ptx::barrier_sync(Z_IS_WRITTEN, Z_THREADS<P>);
#pragma unroll(COMPACT ? 1 : P / 16) // unrolled, the COMPACT kernel spills
    for (int k = 0; k < P; k += 16) {
        const Fragment b[2] = {load_right(state, k, first), load_right(state, k, first + 16)};
#pragma unroll
        for (int row_tile = 0; row_tile < ROW_TILES; row_tile++) {
            const Fragment a = load_left(OF_C ? stage.dy : stage.x, 16 * row_tile, k);
            mma_add<T>(x[row_tile], 0, a, b[0]);
            mma_add<T>(x[row_tile], 16, a, b[1]);
        }
    }
    if (OF_C && COMPACT)
        ptx::barrier_arrive(R_IS_READ, Z_THREADS<P>);
    scale_tokens(x, OF_C ? shared.decays[done % 2].e : shared.decays[done % 2].f_dt);
    if (OF_C)
        write_dots(shared.terms.p[first / COLUMNS], x, stage.c, first);
#pragma unroll
    for (int k = 0; k < ROW_TILES; k++) {
        const Row<T, STATE> *rows = OF_C ? stage.b : stage.c;
        const Fragment b[2] = {load_right(rows, 16 * k, first), load_right(rows, 16 * k, first + 16)};
#pragma unroll
        for (int row_tile = OF_C ? k : 0; row_tile < (OF_C ? ROW_TILES : k + 1); row_tile++) {
            const Fragment a = OF_C ? load_left(&shared.d_cb, 16 * row_tile, 16 * k)
                                    : load_left_transposed(&shared.d_cb, 16 * k, 16 * row_tile);
            mma_add<T>(x[row_tile], 0, a, b[0]);
            mma_add<T>(x[row_tile], 16, a, b[1]);
        }
    }
}

template <class T, int P> DEVICE void copy(const Params &params, const Head<T> &head, Stage<T, P> &stage, int chunk) {
    const Args &a = params.a;
    const Matrix<T> r = {head.prev_state(a, static_cast<T *>(params.states), chunk), a.state_size};
    copy_tile<HELPERS * WARP>(stage.x, head.x(a), head.first(chunk), head.end(), a.head_size);
    copy_tile<HELPERS * WARP>(stage.dy, head.y(a), head.first(chunk), head.end(), a.head_size);
    copy_tile<HELPERS * WARP>(stage.b, head.b(a), head.first(chunk), head.end(), a.state_size);
    copy_tile<HELPERS * WARP>(stage.c, head.c(a), head.first(chunk), head.end(), a.state_size);
    copy_tile<HELPERS * WARP>(stage.r, r, 0, chunk ? a.head_size : 0, a.state_size);
    ptx::cp_async_commit();
}

template <class T, int P, bool COMPACT>
DEVICE void helper_warp(const Params &params, Shared<T, P, COMPACT> &shared, const Head<T> &head, int helper) {
    const Args &a = params.a;
    const BcAccumulator &accum = params.accum;
    const int last = head.chunks() - 1, first = helper % 4 * COLUMNS;
    RawDt<T> raw(a, head, last); // a chunk ahead of its use
    DtGradients dt_grads;
    auto prepare = [&](int done) {
        shared.decays[done % 2].prepare(a, head, last - done, raw);
        raw = RawDt<T>(a, head, last - done - 1);
    };
    copy(params, head, shared.stages[0], last);
    if (helper == DT_HELPER)
        prepare(0);
    for (int done = 0;; done++) {
        const int chunk = last - done;
        Stage<T, P> &stage = shared.stage(params, done);
        ptx::cp_async_wait<0>();
        chunk_barrier<WORKERS<P>>();
        if (shared.has_two_stages(params) && chunk > 0)
            copy(params, head, shared.stages[(done + 1) % 2], chunk - 1);
        if (helper == DT_HELPER && done) {
            const Terms<P> &terms = shared.terms;
            const Decays<float> &decays = shared.decays[(done - 1) % 2];
            dt_grads.write(a, head, chunk + 1, decays,
                           {terms.of(done - 1, 2 * lane()), terms.of(done - 1, 2 * lane() + 1)},
                           decays.lambda() * total(terms.early[(done - 1) % 2].kappa));
            __syncwarp();
        }
        if (chunk < 0)
            break;
        if (helper < Strip::COUNT)
            compute_m_strip(shared, stage, done, Strip(helper));
        else if (helper == DT_HELPER && chunk)
            prepare(done + 1);
        chunk_barrier<WORKERS<P>>();

        float x[ROW_TILES][COLUMNS / 2] = {};
        if (helper < 4)
            compute_bc_gradient<false>(x, shared, stage, done, first);
        else
            compute_bc_gradient<true>(x, shared, stage, done, first);
        Matrix<float> to = accum.of(a, head.group, head.in_group, helper / 4);
        to.data = to[head.first(chunk)] + first;
        ptx::barrier_sync(MAY_ADD + helper, MAY_ADD_THREADS);
        if (BcAccumulator::is_first_in_split(head))
            accumulate_bc<true>(to, head.end() - head.first(chunk), accum.width - first, x);
        else
            accumulate_bc<false>(to, head.end() - head.first(chunk), accum.width - first, x);
        ptx::barrier_arrive(HAS_ADDED, ADDED_THREADS);
        if (!shared.has_two_stages(params) && chunk) {
            chunk_barrier<WORKERS<P>>();
            copy(params, head, shared.stages[0], chunk - 1);
        }
    }
    if (helper == DT_HELPER)
        dt_grads.finish(a, head.task, accum.head_partials);
}

template <class T> DEVICE void semaphore_warp(const Params &params, const Head<T> &head) {
    for (int done = 0; done < head.chunks(); done++) {
        if (lane() == 0)
            params.accum.wait(head, done);
        __syncwarp();
#pragma unroll
        for (int helper = 0; helper < HELPERS; helper++)
            ptx::barrier_arrive(MAY_ADD + helper, MAY_ADD_THREADS);
        ptx::barrier_sync(HAS_ADDED, ADDED_THREADS);
        if (lane() == 0)
            params.accum.signal(params.a, head, done + 1);
    }
}

// ---- State warps ----

// A state warp's columns of dU, for half of the chunk's tokens, from FIRST on. Working in halves keeps a thread within
// the 128 registers that a block of more than 12 warps allows.
template <class T, int P, bool COMPACT, int FIRST> struct InputGradient {
    static constexpr int TOKENS = Q / 2;
    Shared<T, P, COMPACT> &shared;
    const Stage<T, P> &stage;
    int done, channel;
    float dU[TOKENS / 16][8] = {};

    template <class Part> DEVICE void from_later_chunks(Part of_z) {
        multiply_by_state(dU, stage.b + FIRST, of_z);
        scale_tokens(dU, shared.decays[done % 2].f + FIRST);
        write_dots(shared.terms.early[done % 2].earlier[channel / 16] + FIRST, dU, stage.x + FIRST, channel);
    }

    // Adds M^T dY, and overwrites x with dX = dt dU + D dY.
    DEVICE void finish(const Args &a, const Head<T> &head, int chunk) {
#pragma unroll
        for (int k = FIRST; k < Q; k += 16) {
            const Fragment dy = load_right(stage.dy, k, channel);
#pragma unroll
            for (int j = 0; j < TOKENS; j += 16)
                if (FIRST + j <= k)
                    mma_add<T>(dU[j / 16], 0, load_left_transposed(&shared.m, k, FIRST + j), dy);
        }
        write_dots(shared.terms.direct[channel / 16] + FIRST, dU, stage.x + FIRST, channel);
        scale_tokens(dU, shared.decays[done % 2].dt + FIRST);
#pragma unroll
        for (int j = 0; j < TOKENS; j += 16) {
            const Fragment dy = load_left(stage.dy, FIRST + j, channel);
#pragma unroll
            for (int i = 0; i < 8; i++)
                dU[j / 16][i] = fmaf(head.skip, dy.at<T>(i), dU[j / 16][i]);
            store_rows(head.x(a, channel), head.first(chunk) + FIRST + j, head.end(), a.head_size - channel,
                       dU[j / 16]);
        }
    }
};

template <class T, int P, bool COMPACT>
DEVICE void state_warp_backward(const Params &params, Shared<T, P, COMPACT> &shared, const Head<T> &head,
                                int state_warp) {
    State<T> Z = {16 * state_warp};
    for (int done = 0, chunk = head.chunks() - 1;; done++, chunk--) {
        Stage<T, P> &stage = shared.stage(params, done);
        const Decays<float> &decays = shared.decays[done % 2];
        InputGradient<T, P, COMPACT, 0> gradient = {shared, stage, done, Z.channel};
        Row<T, STATE> *z = shared.z(stage);
        float kappa = 0;
        chunk_barrier<WORKERS<P>>();
        gradient.from_later_chunks([&](int n) {
            const Fragment part = Z.rounded(n), r = load_left(stage.r, Z.channel, n);
            if (!COMPACT)
                store_fragment(z, Z.channel, n, part);
#pragma unroll
            for (int i = 0; i < 8; i++)
                kappa = fmaf(Z.values[n / 2 + i], r.at<T>(i), kappa);
            return part;
        });
        kappa = warp_reduce(kappa, Sum());
        if (lane() == 0)
            shared.terms.early[done % 2].kappa[state_warp] = kappa;
        chunk_barrier<WORKERS<P>>();

        gradient.finish(params.a, head, chunk);
        if (COMPACT) {
            ptx::barrier_sync(R_IS_READ, Z_THREADS<P>);
#pragma unroll
            for (int n = 0; n < STATE; n += 16)
                store_fragment(z, Z.channel, n, Z.rounded(n));
            ptx::barrier_arrive(Z_IS_WRITTEN, Z_THREADS<P>);
            __syncwarp();
        }
        InputGradient<T, P, COMPACT, Q / 2> rest = {shared, stage, done, Z.channel};
        rest.from_later_chunks([&](int n) { return load_left(z, Z.channel, n); });
        rest.finish(params.a, head, chunk);
        if (!chunk)
            break;
        constexpr int UNROLL = COMPACT ? 1 : UPDATE_UNROLL; // unrolled, the COMPACT kernel spills
        Z.template update<UNROLL>(decays.lambda(), decays.e, stage.dy, stage.c);
        if (!shared.has_two_stages(params))
            chunk_barrier<WORKERS<P>>();
    }
    chunk_barrier<WORKERS<P>>();
}

template <class T, int P, bool COMPACT>
__global__ void __launch_bounds__(BLOCK<P>, 1) mma_scan_gradients(const __grid_constant__ Params params) {
    auto &shared = *ptx::dynamic_smem<Shared<T, P, COMPACT>>();
    const Head<T> &head = shared.head;
    params.accum.fetch_task(params.a, shared.head);
    const int warp = warp_number();
    if (warp < HELPERS)
        helper_warp(params, shared, head, warp);
    else if (warp < HELPERS + STATE_WARPS<P>)
        state_warp_backward(params, shared, head, warp - HELPERS);
    else
        semaphore_warp(params, head);
}

} // namespace

int mma_backward(const Args &a, const BcAccumulator &accum) {
    return with_tiled_head(a, [&](auto type, auto width) {
        using T = decltype(type);
        using Regular = Shared<T, width, false>;
        using Compact = Shared<T, width, true>;
        static_assert(Compact::bytes(1) <= MIN_SHARED_BYTES);
        const int stages = Compact::bytes(2) <= gpu.shared_bytes ? 2 : 1;
        const Params params = {a, accum, workspace<T>(chunk_states_size(a)), stages};
        if (!params.states || (a.sequences.longest > Q && mma_chunk_states(a, params.states) < 0))
            return -1;
        const bool compact = Regular::bytes(2) > gpu.shared_bytes;
        return launch("scan's gradients",
                      compact ? mma_scan_gradients<T, width, true> : mma_scan_gradients<T, width, false>, task_count(a),
                      BLOCK<width>, compact ? Compact::bytes(stages) : Regular::bytes(2), params);
    });
}

} // namespace mamba
