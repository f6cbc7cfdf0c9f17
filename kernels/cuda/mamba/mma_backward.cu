// The scan's backward walk on tensor cores: from a sequence's last chunk to its first, with Z in the carriers.
//
//                Helpers                                    Carriers
//   1st barrier
//                0 to 5: a strip each of M, dGamma and W    V = f (B Z^T), q, kappa; Z rounded for the helpers
//                6: the next chunk's decays
//                7: the steps' gradient of the chunk before
//   2nd barrier
//                0 to 3: 32 columns each of dB              dU = V + M^T dY, dX; the next Z
//                4 to 7: the same of dC, and p
#include "mma.cuh"

namespace mamba {
namespace {

constexpr int HELPERS = 8, DECAY_HELPER = Strip::COUNT, STEP_HELPER = Strip::COUNT + 1, COLUMNS = 32;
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
    float kappa[CARRIERS<P>];

    DEVICE TokenTerms of(int k) const {
        TokenTerms terms = {w_rows[0][k] + (k < 32 ? 0 : w_rows[1][k])};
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
    Decays<float> decays[3];
    Terms<P> terms[2];
    float d_skip[CARRIERS<P>];
    Stage<T, P> stages[2]; // last, so that the second can be left out
};

template <int N> DEVICE float total(const float (&parts)[N]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        sum += parts[i];
    return sum;
}

// Adds up the lanes' sums for a warp's 16 rows.
DEVICE void write_row_sums(float *to, const float (&sums)[2]) {
    const bool second = lane() % 2;
    float sum = (second ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, second ? sums[0] : sums[1], 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    if (lane() % 4 < 2)
        to[lane_row() + 8 * second] = sum;
}

// The same for 32 columns. Each exchange halves the sums that a lane has left.
DEVICE void write_column_sums(float *to, float (&sums)[8]) {
#pragma unroll
    for (int left = 4; left; left /= 2) {
        const bool upper = lane_row() & left;
#pragma unroll
        for (int i = 0; i < left; i++)
            sums[i] = (upper ? sums[i + left] : sums[i]) +
                      __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[i + left], 4 * left);
    }
    to[lane_row() / 2 * 8 + lane_column() + lane_row() % 2] = sums[0];
}

// to[token] = the dot product of its row of x with its row of `tile`, from column `first` on.
template <class T, int D, int R>
DEVICE void write_dots(float *to, const float (&x)[BANDS][R], const Row<T, D> *tile, int first) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        float sums[2] = {};
#pragma unroll
        for (int n = 0; n < 2 * R; n += 16) {
            const Square other = left(tile, 16 * band, first + n);
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[row_of(i)] = fmaf(x[band][n / 2 + i], other.at<T>(i), sums[row_of(i)]);
        }
        write_row_sums(to + 16 * band, sums);
    }
}

// ---- Helpers ----

// W's diagonal holds no decay. It stays out of the sums, where under fast decay it would drown the rest.
template <class T, int P> DEVICE void mix(Shared<T, P> &shared, const Stage<T, P> &stage, int done, Strip strip) {
    const Decays<float> &decays = shared.decays[done % 3];
    float m[1][16] = {}, d_gram[1][16] = {}, rows[2] = {}, columns[8] = {};
    multiply_transposed(m, stage.c + strip.row, stage.b + strip.first);
    multiply_transposed(d_gram, stage.dy + strip.row, stage.x + strip.first);
#pragma unroll
    for (int v = 0; v < 16; v++) {
        const float L = decays.L(strip.i(v), strip.j(v));
        d_gram[0][v] *= L * decays.step[strip.j(v)];
        const float w = strip.j(v) < strip.i(v) ? d_gram[0][v] * m[0][v] : 0;
        m[0][v] *= L;
        rows[row_of(v)] += w, columns[v / 4 * 2 + v % 2] += w;
    }
    strip.write(shared.m, m[0]);
    strip.write(shared.d_gram, d_gram[0]);
    write_row_sums(shared.terms[done % 2].w_rows[strip.first / 32] + strip.row, rows);
    write_column_sums(shared.terms[done % 2].w_columns[strip.row / 16] + strip.first, columns);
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
    scale_tokens(x, OF_C ? shared.decays[done % 3].e : shared.decays[done % 3].f_step);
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

// No other block touches these sums until this one has reported: the atomic only saves waiting for a load.
DEVICE void add_four(float *to, float4 four) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    atomicAdd(reinterpret_cast<float4 *>(to), four);
#else
    atomicAdd(to, four.x), atomicAdd(to + 1, four.y), atomicAdd(to + 2, four.z), atomicAdd(to + 3, four.w);
#endif
}

// `to` begins at the chunk's first token and at x's first column.
template <bool LEADS>
DEVICE void add_to_sums(Matrix<float> to, int rows, int columns, const float (&x)[BANDS][COLUMNS / 2]) {
#pragma unroll
    for (int row = 0; row < Q; row += 8) {
#pragma unroll
        for (int n = 0; n < COLUMNS; n += 16) {
            const float *values = x[row / 16] + n / 2 + row / 8 % 2 * 2;
            const float4 four = {values[0], values[1], values[4], values[5]};
            float *sum = to[row + lane_row()] + n + Sums::place(lane_column());
            if (row + lane_row() >= rows || n >= columns)
                continue;
            if (LEADS)
                *reinterpret_cast<float4 *>(sum) = four;
            else
                add_four(sum, four);
        }
    }
}

template <class T, int P> DEVICE void copy(const Params &params, const Head<T> &head, Stage<T, P> &stage, int chunk) {
    const Args &a = params.a;
    const Matrix<T> r = {head.entering(a, static_cast<T *>(params.states), chunk), a.state_size};
    copy_tile<HELPERS * WARP>(stage.x, head.x, head.first(chunk), head.end(), a.head_size);
    copy_tile<HELPERS * WARP>(stage.dy, head.y, head.first(chunk), head.end(), a.head_size);
    copy_tile<HELPERS * WARP>(stage.b, head.b, head.first(chunk), head.end(), a.state_size);
    copy_tile<HELPERS * WARP>(stage.c, head.c, head.first(chunk), head.end(), a.state_size);
    copy_tile<HELPERS * WARP>(stage.r, r, 0, chunk ? a.head_size : 0, a.state_size);
    ptx::cp_async_commit();
}

template <class T, int P> DEVICE void help(const Params &params, Shared<T, P> &shared, int walk, int helper) {
    const Args &a = params.a;
    const Sums &sums = params.sums;
    const Head<T> head(a, walk);
    const int last = head.chunks() - 1, first = helper % 4 * COLUMNS;
    RawSteps<T> raw(a, head, last); // a chunk ahead of its use
    StepGradients steps;
    auto prepare = [&](int done) {
        if (helper == DECAY_HELPER && done <= last) {
            shared.decays[done % 3].prepare(a, head, last - done, raw);
            raw = RawSteps<T>(a, head, last - done - 1);
        }
    };
    copy(params, head, shared.stages[0], last);
    prepare(0);
    for (int done = 0;; done++) {
        const int chunk = last - done;
        const Stage<T, P> &stage = shared.stages[done & (params.stages - 1)];
        ptx::cp_async_wait<0>();
        meet();
        if (helper == DECAY_HELPER && lane() == 0)
            sums.report(walk, done);
        if (helper == STEP_HELPER && done) {
            const Terms<P> &terms = shared.terms[(done - 1) % 2];
            const Decays<float> &decays = shared.decays[(done - 1) % 3];
            steps.write(a, head, chunk + 1, decays, {terms.of(2 * lane()), terms.of(2 * lane() + 1)},
                        decays.lambda() * total(terms.kappa));
        }
        if (chunk < 0)
            break;
        if (params.stages == 2 && chunk)
            copy(params, head, shared.stages[(done + 1) % 2], chunk - 1);
        prepare(done + 1);
        if (helper < Strip::COUNT)
            mix(shared, stage, done, Strip(helper));
        if (helper == STEP_HELPER && lane() == 0)
            sums.wait_for_turn(a, walk, done);
        __syncwarp();
        meet();

        float x[BANDS][COLUMNS / 2] = {};
        if (helper < 4)
            group_gradient<false>(x, shared, stage, done, first);
        else
            group_gradient<true>(x, shared, stage, done, first);
        Matrix<float> to = sums.of(a, head.number, helper / 4);
        to.data = to[head.first(chunk)] + first;
        if (Sums::leads(a, walk))
            add_to_sums<true>(to, head.end() - head.first(chunk), sums.width - first, x);
        else
            add_to_sums<false>(to, head.end() - head.first(chunk), sums.width - first, x);
        if (params.stages == 1 && chunk) {
            meet();
            copy(params, head, shared.stages[0], chunk - 1);
        }
    }
    if (helper == STEP_HELPER)
        steps.finish(a, walk, total(shared.d_skip), sums.of_heads);
}

// ---- Carriers ----

// Writes dX = step dU + D dY over x, and returns the lane's part of dD.
template <class T, int P>
DEVICE float write_dx(const Args &a, const Head<T> &head, int chunk, const Stage<T, P> &stage, const float (&step)[Q],
                      int channel, float (&dU)[BANDS][8]) {
    float d_skip = 0;
    scale_tokens(dU, step);
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        const Square x = left(stage.x, 16 * band, channel), dy = left(stage.dy, 16 * band, channel);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            d_skip = fmaf(x.at<T>(i), dy.at<T>(i), d_skip);
            dU[band][i] = fmaf(head.skip, dy.at<T>(i), dU[band][i]);
        }
        store_rows<T>({head.x.data + channel, head.x.pitch}, head.first(chunk) + 16 * band, head.end(),
                      a.head_size - channel, dU[band]);
    }
    return d_skip;
}

template <class T, int P> DEVICE void carry(const Params &params, Shared<T, P> &shared, int walk, int carrier) {
    const Head<T> head(params.a, walk);
    State<T> Z = {16 * carrier};
    float d_skip = 0;
    for (int done = 0, chunk = head.chunks() - 1; chunk >= 0; done++, chunk--) {
        const Stage<T, P> &stage = shared.stages[done & (params.stages - 1)];
        const Decays<float> &decays = shared.decays[done % 3];
        Terms<P> &terms = shared.terms[done % 2];
        float dU[BANDS][8] = {}, kappa = 0;
        meet();
        Z.read_out(dU, stage.b, [&](int n, const Square &part) {
            put(shared.z, Z.channel, n, part);
            const Square r = left(stage.r, Z.channel, n);
#pragma unroll
            for (int i = 0; i < 8; i++)
                kappa = fmaf(Z.values[n / 2 + i], r.at<T>(i), kappa);
        });
        kappa = warp_reduce(kappa, Sum());
        if (lane() == 0)
            terms.kappa[carrier] = kappa;
        scale_tokens(dU, decays.f);
        write_dots(terms.earlier[carrier], dU, stage.x, Z.channel);
        meet();

#pragma unroll
        for (int k = 0; k < BANDS; k++) {
            const Square dy = right(stage.dy, 16 * k, Z.channel);
#pragma unroll
            for (int band = 0; band <= k; band++)
                add_product<T>(dU[band], 0, left_transposed(shared.m, 16 * k, 16 * band), dy);
        }
        write_dots(terms.direct[carrier], dU, stage.x, Z.channel);
        d_skip += write_dx(params.a, head, chunk, stage, decays.step, Z.channel, dU);
        if (!chunk)
            break;
        Z.carry(decays.lambda(), decays.e, stage.dy, stage.c);
        if (params.stages == 1)
            meet();
    }
    d_skip = warp_reduce(d_skip, Sum());
    if (lane() == 0)
        shared.d_skip[carrier] = d_skip;
    meet();
}

template <class T, int P>
__global__ void __launch_bounds__(BLOCK<P>, 1) mma_scan_gradients(const __grid_constant__ Params params) {
    auto &shared = *ptx::dynamic_smem<Shared<T, P>>();
    const int walk = params.sums.draw_walk(), warp = warp_number();
    if (warp < HELPERS)
        help(params, shared, walk, warp);
    else
        carry(params, shared, walk, warp - HELPERS);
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
