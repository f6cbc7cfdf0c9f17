// The scan's backward walk on tensor cores: from a sequence's last chunk to its first, with Z in the carriers.
//
//                Helpers                                    Carriers
//   1st barrier
//                0 to 5: a strip each of M, dGamma and W    V = f (B Z^T), q, kappa; Z rounded for the helpers
//                6: the last chunk's steps' gradient,
//                   then the next chunk's decays
//                7: the turn at the group's sums
//   2nd barrier
//                0 to 3: 32 columns each of dB              dU = V + M^T dY, dX; the next Z
//                4 to 7: the same of dC, and p
#include "mma_sums.cuh"

namespace mamba {
namespace {

constexpr int HELPERS = 8, STEP_HELPER = Strip::COUNT, TURN_HELPER = Strip::COUNT + 1, COLUMNS = 32;
template <int P> constexpr int BLOCK = (HELPERS + CARRIERS<P>)*WARP;

struct Params {
    Args a;
    Sums sums;
    void *states;
    int stages; // with one, copies do not overlap the products
};

// Each warp's part of a chunk's TokenTerms.
template <int P> struct Terms {
    float earlier[CARRIERS<P>][Q], direct[CARRIERS<P>][Q], p[STATE / COLUMNS][Q];
    float w_rows[2][Q], w_columns[BANDS][Q]; // by the strips' columns and rows
    float skip[Q], kappa[CARRIERS<P>];

    DEVICE TokenTerms of(int k) const {
        TokenTerms terms = {w_rows[0][k] + (k < 32 ? 0 : w_rows[1][k]), 0, 0, skip[k]};
#pragma unroll
        for (int i = 0; i < BANDS; i++)
            terms.later += p[i][k] - (i < 2 && k >= 32 ? 0 : w_columns[i][k]);
#pragma unroll
        for (int i = 0; i < CARRIERS<P>; i++)
            terms.earlier += earlier[i][k], terms.direct += direct[i][k];
        return terms;
    }
};

template <class T, int P> struct Stage {
    Row<T, P> x[Q], dy[Q];
    Row<T, STATE> b[Q], c[Q], r[P];
};

// The arrays go round by the number of chunks done.
template <class T, int P> struct Shared {
    Row<T, STATE> z[P];
    Row<T, Q> m[Q], d_gram[Q];
    Decays<float> decays[2];
    Terms<P> terms[2];
    Stage<T, P> stages[2]; // last, so that the second can be left out
};

template <int N> DEVICE float total(const float (&parts)[N]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        sum += parts[i];
    return sum;
}

// ---- Helpers ----

// W's diagonal holds no decay. It stays out of the sums, where under fast decay it would drown the rest.
template <class T, int P> DEVICE void mix(Shared<T, P> &shared, const Stage<T, P> &stage, int done, Strip strip) {
    const Decays<float> &decays = shared.decays[done % 2];
    Terms<P> &terms = shared.terms[done % 2];
    float m[1][16] = {}, d_gram[1][16] = {}, rows[2] = {}, columns[8] = {};
    multiply_transposed(m, stage.c + strip.row, stage.b + strip.first);
    multiply_transposed(d_gram, stage.dy + strip.row, stage.x + strip.first);
#pragma unroll
    for (int v = 0; v < 16; v++) {
        const float L = decays.L(strip.i(v), strip.j(v));
        if (strip.i(v) == strip.j(v))
            terms.skip[strip.i(v)] = d_gram[0][v];
        d_gram[0][v] *= L * decays.step[strip.j(v)];
        const float w = strip.j(v) < strip.i(v) ? d_gram[0][v] * m[0][v] : 0;
        m[0][v] *= L;
        rows[row_of(v)] += w, columns[v / 4 * 2 + v % 2] += w;
    }
    strip.write(shared.m, m[0]);
    strip.write(shared.d_gram, d_gram[0]);
    write_row_sums(terms.w_rows[strip.first / 32] + strip.row, rows);
    write_column_sums(terms.w_columns[strip.row / 16] + strip.first, columns);
}

// COLUMNS of dC = e (dY R) + dGamma B, or of dB = f step (X Z) + dGamma^T C.
template <bool OF_C, class T, int P>
DEVICE void group_gradient(float (&x)[BANDS][COLUMNS / 2], Shared<T, P> &shared, const Stage<T, P> &stage, int done,
                           int first) {
#pragma unroll
    for (int k = 0; k < P; k += 16) {
        const Row<T, STATE> *state = OF_C ? stage.r : shared.z;
        const Square b[2] = {right(state, k, first), right(state, k, first + 16)};
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            const Square a = left(OF_C ? stage.dy : stage.x, 16 * band, k);
            add_product<T>(x[band], 0, a, b[0]);
            add_product<T>(x[band], 16, a, b[1]);
        }
    }
    scale_tokens(x, OF_C ? shared.decays[done % 2].e : shared.decays[done % 2].f_step);
    if (OF_C)
        write_dots(shared.terms[done % 2].p[first / COLUMNS], x, stage.c, first);
#pragma unroll
    for (int k = 0; k < BANDS; k++) {
        const Row<T, STATE> *rows = OF_C ? stage.b : stage.c;
        const Square b[2] = {right(rows, 16 * k, first), right(rows, 16 * k, first + 16)};
#pragma unroll
        for (int band = OF_C ? k : 0; band < (OF_C ? BANDS : k + 1); band++) {
            const Square a =
                OF_C ? left(shared.d_gram, 16 * band, 16 * k) : left_transposed(shared.d_gram, 16 * k, 16 * band);
            add_product<T>(x[band], 0, a, b[0]);
            add_product<T>(x[band], 16, a, b[1]);
        }
    }
}

template <class T, int P> DEVICE void copy(const Params &params, const Head<T> &head, Stage<T, P> &stage, int chunk) {
    const Args &a = params.a;
    const Matrix<T> r = {head.entering(a, static_cast<T *>(params.states), chunk), a.state_size};
    copy_tile<HELPERS * WARP>(stage.x, head.x(a), head.first(chunk), head.end(), a.head_size);
    copy_tile<HELPERS * WARP>(stage.dy, head.y(a), head.first(chunk), head.end(), a.head_size);
    copy_tile<HELPERS * WARP>(stage.b, head.b(a), head.first(chunk), head.end(), a.state_size);
    copy_tile<HELPERS * WARP>(stage.c, head.c(a), head.first(chunk), head.end(), a.state_size);
    copy_tile<HELPERS * WARP>(stage.r, r, 0, chunk ? a.head_size : 0, a.state_size);
    ptx::cp_async_commit();
}

template <class T, int P>
DEVICE void help(const Params &params, Shared<T, P> &shared, const Head<T> &head, int helper) {
    const Args &a = params.a;
    const Sums &sums = params.sums;
    const int last = head.chunks() - 1, first = helper % 4 * COLUMNS;
    RawSteps<T> raw(a, head, last); // a chunk ahead of its use
    StepGradients steps;
    auto prepare = [&](int done) {
        shared.decays[done % 2].prepare(a, head, last - done, raw);
        raw = RawSteps<T>(a, head, last - done - 1);
    };
    copy(params, head, shared.stages[0], last);
    if (helper == STEP_HELPER)
        prepare(0);
    for (int done = 0;; done++) {
        const int chunk = last - done;
        const Stage<T, P> &stage = shared.stages[done & (params.stages - 1)];
        ptx::cp_async_wait<0>();
        meet<BLOCK<P>>();
        if (helper == TURN_HELPER && lane() == 0)
            sums.report(head, done);
        if (params.stages == 2 && chunk > 0)
            copy(params, head, shared.stages[(done + 1) % 2], chunk - 1);
        if (helper == STEP_HELPER && done) {
            const Terms<P> &terms = shared.terms[(done - 1) % 2];
            const Decays<float> &decays = shared.decays[(done - 1) % 2];
            steps.write(a, head, chunk + 1, decays, {terms.of(2 * lane()), terms.of(2 * lane() + 1)},
                        decays.lambda() * total(terms.kappa));
            __syncwarp();
        }
        if (chunk < 0)
            break;
        if (helper < Strip::COUNT)
            mix(shared, stage, done, Strip(helper));
        else if (helper == STEP_HELPER && chunk)
            prepare(done + 1);
        else if (helper == TURN_HELPER && lane() == 0)
            sums.wait_for_turn(head, done);
        __syncwarp();
        meet<BLOCK<P>>();

        float x[BANDS][COLUMNS / 2] = {};
        if (helper < 4)
            group_gradient<false>(x, shared, stage, done, first);
        else
            group_gradient<true>(x, shared, stage, done, first);
        Matrix<float> to = sums.of(a, head.group, head.in_group, helper / 4);
        to.data = to[head.first(chunk)] + first;
        if (Sums::leads(head))
            add_to_sums<true>(to, head.end() - head.first(chunk), sums.width - first, x);
        else
            add_to_sums<false>(to, head.end() - head.first(chunk), sums.width - first, x);
        if (params.stages == 1 && chunk) {
            meet<BLOCK<P>>();
            copy(params, head, shared.stages[0], chunk - 1);
        }
    }
    if (helper == STEP_HELPER)
        steps.finish(a, head.walk, sums.of_heads);
}

// ---- Carriers ----

// A carrier's columns of dU, for the chunk's tokens from FIRST on. A block for heads of 80 has a quarter fewer
// registers for each thread, and takes the tokens in two halves.
template <class T, int P, int FIRST> struct InputGradient {
    static constexpr int TOKENS = P == 64 ? Q : Q / 2;
    Shared<T, P> &shared;
    const Stage<T, P> &stage;
    int done, channel;
    float dU[TOKENS / 16][8] = {};

    template <class Part> DEVICE void from_later_chunks(Part of_z) {
        read_out(dU, stage.b + FIRST, of_z);
        scale_tokens(dU, shared.decays[done % 2].f + FIRST);
        write_dots(shared.terms[done % 2].earlier[channel / 16] + FIRST, dU, stage.x + FIRST, channel);
    }

    // Adds M^T dY, and writes dX = step dU + D dY over x.
    DEVICE void finish(const Args &a, const Head<T> &head, int chunk) {
#pragma unroll
        for (int k = FIRST; k < Q; k += 16) {
            const Square dy = right(stage.dy, k, channel);
#pragma unroll
            for (int j = 0; j < TOKENS; j += 16)
                if (FIRST + j <= k)
                    add_product<T>(dU[j / 16], 0, left_transposed(shared.m, k, FIRST + j), dy);
        }
        write_dots(shared.terms[done % 2].direct[channel / 16] + FIRST, dU, stage.x + FIRST, channel);
        scale_tokens(dU, shared.decays[done % 2].step + FIRST);
#pragma unroll
        for (int j = 0; j < TOKENS; j += 16) {
            const Square dy = left(stage.dy, FIRST + j, channel);
#pragma unroll
            for (int i = 0; i < 8; i++)
                dU[j / 16][i] = fmaf(head.skip, dy.at<T>(i), dU[j / 16][i]);
            store_rows(head.x(a, channel), head.first(chunk) + FIRST + j, head.end(), a.head_size - channel,
                       dU[j / 16]);
        }
    }
};

template <class T, int P>
DEVICE void carry(const Params &params, Shared<T, P> &shared, const Head<T> &head, int carrier) {
    State<T> Z = {16 * carrier};
    for (int done = 0, chunk = head.chunks() - 1;; done++, chunk--) {
        const Stage<T, P> &stage = shared.stages[done & (params.stages - 1)];
        const Decays<float> &decays = shared.decays[done % 2];
        InputGradient<T, P, 0> gradient = {shared, stage, done, Z.channel};
        float kappa = 0;
        meet<BLOCK<P>>();
        gradient.from_later_chunks([&](int n) {
            const Square part = Z.rounded(n), r = left(stage.r, Z.channel, n);
            put(shared.z, Z.channel, n, part);
#pragma unroll
            for (int i = 0; i < 8; i++)
                kappa = fmaf(Z.values[n / 2 + i], r.at<T>(i), kappa);
            return part;
        });
        kappa = warp_reduce(kappa, Sum());
        if (lane() == 0)
            shared.terms[done % 2].kappa[carrier] = kappa;
        meet<BLOCK<P>>();

        gradient.finish(params.a, head, chunk);
        if constexpr (constexpr int FIRST = InputGradient<T, P, 0>::TOKENS; FIRST < Q) {
            InputGradient<T, P, FIRST> rest = {shared, stage, done, Z.channel};
            rest.from_later_chunks([&](int n) { return left(shared.z, Z.channel, n); });
            rest.finish(params.a, head, chunk);
        }
        if (!chunk)
            break;
        Z.carry(decays.lambda(), decays.e, stage.dy, stage.c);
        if (params.stages == 1)
            meet<BLOCK<P>>();
    }
    meet<BLOCK<P>>();
}

template <class T, int P>
__global__ void __launch_bounds__(BLOCK<P>, 1) mma_scan_gradients(const __grid_constant__ Params params) {
    auto &shared = *ptx::dynamic_smem<Shared<T, P>>();
    const Head<T> &head = params.sums.draw_walk<T>(params.a);
    const int warp = warp_number();
    if (warp < HELPERS)
        help(params, shared, head, warp);
    else
        carry(params, shared, head, warp - HELPERS);
}

} // namespace

int mma_backward(const Args &a, const Sums &sums) {
    return with_tiled_head(a, [&](auto type, auto width) {
        using T = decltype(type);
        constexpr int both = sizeof(Shared<T, width>), one = both - sizeof(Stage<T, width>);
        const int room = card.shared_bytes - 1024; // static shared memory, up to the dynamic part's alignment
        if (one > room)
            return NO_ROOM;
        const Params params = {a, sums, scratch<T>(chunk_states_size(a)), both > room ? 1 : 2};
        if (!params.states || (a.sequences.longest > Q && mma_chunk_states(a, params.states) < 0))
            return -1;
        return launch("scan's gradients", mma_scan_gradients<T, width>, walks_of(a), BLOCK<width>,
                      both > room ? one : both, params);
    });
}

} // namespace mamba
