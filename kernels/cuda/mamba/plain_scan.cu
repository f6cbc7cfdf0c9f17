// The scan for any size and dtype, without tensor cores: each GEMM of a chunk is an fp32 loop over global memory.
#include "scan.cuh"

namespace mamba {
namespace {

using ChunkMatrix = float[Q][Q + 1];

template <class Term> DEVICE float sum_of(int first, int end, Term term) {
    float sum = 0;
    for (int i = first; i < end; i++)
        sum += term(i);
    return sum;
}

// Divides the calls body(row, column) among the block's threads.
template <class Body> DEVICE void for_each(int rows, int columns, Body body) {
    for (int i = threadIdx.x; i < rows * columns; i += THREADS)
        body(i / columns, i % columns);
}

// The same with a warp for each row, which sets totals[row] to the sum of what the calls return.
template <class Body> DEVICE void sum_rows(float *totals, int rows, int columns, Body body) {
    for (int row = threadIdx.x / WARP; row < rows; row += THREADS / WARP) {
        float sum = 0;
        for (int column = lane(); column < columns; column += WARP)
            sum += body(row, column);
        sum = warp_reduce(sum, Sum());
        if (lane() == 0)
            totals[row] = sum;
    }
}

template <class T> struct Rows {
    Matrix<T> matrix;
    int first;
    DEVICE T &at(int row, int column) const { return matrix[first + row][column]; }
    DEVICE float operator()(int row, int column) const { return float(at(row, column)); }
};

template <class T> struct Chunk {
    int rows, P, N;
    Rows<T> X, B, C, Y; // Y holds dY in the backward pass

    // The whole block calls it. It is also a barrier.
    DEVICE Chunk(const Args &a, const Head<T> &head, int number, Decays<double> &decays)
        : rows(min(Q, head.end() - head.first(number))), P(a.head_size),
          N(a.state_size), X{head.x(a), head.first(number)}, B{head.b(a), X.first}, C{head.c(a), X.first}, Y{head.y(a),
                                                                                                             X.first} {
        __syncthreads();
        if (threadIdx.x < WARP)
            decays.prepare(a, head, number, RawDt<T>(a, head, number));
        __syncthreads();
    }

    DEVICE float cb(int i, int j) const {
        return sum_of(0, N, [&](int n) { return C(i, n) * B(j, n); });
    }
    // An element of rows * state^T, and of rows * state. A state that is NULL is zero.
    DEVICE float over_state(const Rows<T> &left, int i, const float *state, int p) const {
        return sum_of(0, state ? N : 0, [&](int n) { return left(i, n) * state[p * N + n]; });
    }
    DEVICE float over_head(const Rows<T> &left, int i, const float *state, int n) const {
        return sum_of(0, state ? P : 0, [&](int p) { return left(i, p) * state[p * N + n]; });
    }
    // next = lambda * state + (weights left)^T right.
    DEVICE void update(float *next, float lambda, const float *state, const float *weights, const Rows<T> &left,
                       const Rows<T> &right) const {
        for_each(P, N, [&](int p, int n) {
            next[p * N + n] = (state ? lambda * state[p * N + n] : 0) +
                              sum_of(0, rows, [&](int j) { return weights[j] * left(j, p) * right(j, n); });
        });
    }
};

template <class T>
__global__ void __launch_bounds__(THREADS) plain_scan(const __grid_constant__ Args a, float *states, bool outputs) {
    __shared__ Decays<double> d;
    __shared__ ChunkMatrix m_matrix;
    const auto head = Head<T>::of(a, blockIdx.x);
    const float *R = head.cached_state(a);
    for (int number = 0; number < head.chunks(); number++) {
        const Chunk<T> c(a, head, number, d);
        if (outputs) {
            for_each(c.rows, c.rows,
                     [&](int i, int j) { m_matrix[i][j] = j > i ? 0 : c.cb(i, j) * d.L(i, j) * d.dt[j]; });
            __syncthreads();
            for_each(c.rows, c.P, [&](int i, int p) {
                const float within = sum_of(0, i + 1, [&](int j) { return m_matrix[i][j] * c.X(j, p); });
                c.Y.at(i, p) = T(within + d.e[i] * c.over_state(c.C, i, R, p) + head.skip * c.X(i, p));
            });
            __syncthreads();
        }
        float *next = number + 1 < head.chunks() ? head.prev_state(a, states, number + 1) : head.cached_state(a);
        if (next)
            c.update(next, d.lambda(), R, d.f_dt, c.X, c.B);
        R = next;
    }
}

struct Shared {
    Decays<double> decays;
    ChunkMatrix M, d_cb, W;
    float p[Q], earlier[Q], direct[Q], skip[Q];
};

template <class T> DEVICE void compute_chunk_matrices(const Chunk<T> &c, Shared &s) {
    for_each(Q, Q, [&](int i, int j) {
        const bool used = j <= i && i < c.rows;
        const float cb = used ? c.cb(i, j) : 0, L = s.decays.L(i, j);
        s.M[i][j] = cb * L;
        const float dot = sum_of(0, used ? c.P : 0, [&](int p) { return c.Y(i, p) * c.X(j, p); });
        if (i == j)
            s.skip[i] = dot;
        s.d_cb[i][j] = dot * L * s.decays.dt[j];
        s.W[i][j] = j < i ? s.d_cb[i][j] * cb : 0;
    });
}

// Z, the gradient of a chunk's initial state, overwrites that state in `states`.
template <class T>
__global__ void __launch_bounds__(THREADS)
    plain_gradients(const __grid_constant__ Args a, float *states, BcAccumulator accum) {
    Shared &s = *ptx::dynamic_smem<Shared>();
    const Decays<double> &d = s.decays;
    __shared__ Head<T> head;
    accum.fetch_task(a, head);
    auto add = [&](int which, int token, int n, float value) {
        float *sum = accum.of(a, head.group, head.in_group, which)[token] + BcAccumulator::column_offset(n);
        if (BcAccumulator::is_first_in_split(head))
            __stcg(sum, value);
        else
            atomicAdd(sum, value);
    };
    DtGradients dt_grads;
    const float *Z = nullptr;
    for (int done = 0; done < head.chunks(); done++) {
        const int number = head.chunks() - 1 - done, first = head.first(number);
        const Chunk<T> c(a, head, number, s.decays);
        float *R = number ? head.prev_state(a, states, number) : nullptr, kappa = 0;
        compute_chunk_matrices(c, s);
        if (threadIdx.x == 0)
            accum.wait(head, done);
        __syncthreads();
        sum_rows(s.p, c.rows, c.N, [&](int i, int n) {
            const float J = d.e[i] * c.over_head(c.Y, i, R, n), from_later = d.f_dt[i] * c.over_head(c.X, i, Z, n);
            add(0, first + i, n, from_later + sum_of(i, c.rows, [&](int k) { return s.d_cb[k][i] * c.C(k, n); }));
            add(1, first + i, n, J + sum_of(0, i + 1, [&](int j) { return s.d_cb[i][j] * c.B(j, n); }));
            return J * c.C(i, n);
        });
        sum_rows(s.earlier, c.rows, c.P, [&](int j, int p) { return d.f[j] * c.over_state(c.B, j, Z, p) * c.X(j, p); });
        for_each(R && Z ? c.P : 0, c.N, [&](int p, int n) { kappa += R[p * c.N + n] * Z[p * c.N + n]; });
        __syncthreads();
        if (threadIdx.x == 0)
            accum.signal(a, head, done + 1);
        sum_rows(s.direct, c.rows, c.P, [&](int j, int p) {
            const float x = c.X(j, p), dU = d.f[j] * c.over_state(c.B, j, Z, p) +
                                            sum_of(j, c.rows, [&](int i) { return s.M[i][j] * c.Y(i, p); });
            c.X.at(j, p) = T(d.dt[j] * dU + head.skip * c.Y(j, p));
            return dU * x;
        });
        if (R)
            c.update(R, d.lambda(), Z, d.e, c.Y, c.C);
        Z = R;
        kappa = d.lambda() * block_reduce(kappa, Sum());
        if (threadIdx.x >= WARP)
            continue;
        TokenTerms terms[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (const int k = 2 * lane() + i; k < c.rows)
                terms[i] = {s.p[k] + sum_of(0, c.rows, [&](int j) { return s.W[k][j] - s.W[j][k]; }), s.earlier[k],
                            s.direct[k], s.skip[k]};
        dt_grads.write(a, head, number, d, terms, kappa);
    }
    if (threadIdx.x < WARP)
        dt_grads.finish(a, head.task, accum.head_partials);
}

// Returns the chunks' states, or NULL with the error set.
float *run_forward(const Args &a, bool outputs) {
    float *states = workspace<float>(a.sequences.longest > Q ? chunk_states_size(a) : 1);
    const int status = !states ? -1 : with_type(a.dtype, [&](auto type) {
        return launch("plain scan", plain_scan<decltype(type)>, task_count(a), THREADS, 0, a, states, outputs);
    });
    return status < 0 ? nullptr : states;
}

} // namespace

int plain_forward(const Args &a) { return run_forward(a, true) ? 0 : -1; }

int plain_backward(const Args &a, const BcAccumulator &accum) {
    float *states = run_forward(a, false);
    return !states ? -1 : with_type(a.dtype, [&](auto type) {
        return launch("plain scan's gradients", plain_gradients<decltype(type)>, task_count(a), THREADS, sizeof(Shared),
                      a, states, accum);
    });
}

} // namespace mamba
