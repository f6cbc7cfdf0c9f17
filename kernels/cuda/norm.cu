// Fused residual add, dropout and LayerNorm or RMSNorm. A block holds a row in registers, so each array passes through
// memory once: in 16 bits, 8 bytes an element in each direction. One kernel serves the fused call and both its halves,
// so they agree in every bit. Rows that are not multiples of 8, or are wider than 16,384, go through the same code with
// N = 1, which holds them in local memory.
#include "elementwise.cuh"
#include "fp8.cuh"

namespace {

template <int N> constexpr int PACKS_PER_THREAD = N == PACK ? 4 : 64; // packs of a row for each thread
template <int N> constexpr int MAX_THREADS = N == PACK ? 512 : 1024;
template <int N> constexpr int MAX_COLS = N *PACKS_PER_THREAD<N> *MAX_THREADS<N>;

// Calls body(slot, column) for each of this thread's packs.
template <int N, class Body> DEVICE void for_each_pack(int64_t cols, Body body) {
    if constexpr (N == PACK) {
#pragma unroll
        for (int slot = 0; slot < PACKS_PER_THREAD<N>; slot++)
            if (const int column = (slot * blockDim.x + threadIdx.x) * N; column < int(cols))
                body(slot, column);
    } else {
#pragma unroll 1
        for (int slot = 0, column = threadIdx.x; column < int(cols); slot++, column += blockDim.x)
            body(slot, column);
    }
}

template <class T, int N>
DEVICE void drop(const mg_dropout &dropout, uint64_t key, int column, const Pack<T, N> &x, float (&y)[N]) {
    unpack(x, y);
    if (!dropout.threshold)
        return;
#pragma unroll
    for (int i = 0; i < N; i++)
        y[i] = mg_dropout_keeps(dropout, key, column + i) ? y[i] * dropout.scale : 0.f;
}

template <class T, int N>
__global__ void __launch_bounds__(MAX_THREADS<N>) add_norm_forward(const __grid_constant__ mg_add_norm_args a) {
    const int64_t row = blockIdx.x, first = row * a.cols;
    const bool adds = a.branch && a.residual;
    Pack<T, N> x[PACKS_PER_THREAD<N>], residual[PACKS_PER_THREAD<N>];
    for_each_pack<N>(a.cols, [&](int slot, int column) {
        x[slot] = load<T, N>(a.branch ? a.branch : a.x, first + column);
        if (adds)
            residual[slot] = load<T, N>(a.residual, first + column);
    });
    if (a.branch) {
        const uint64_t key = a.dropout.threshold ? mg_row_key(a.dropout, row, 0) : 0;
        for_each_pack<N>(a.cols, [&](int slot, int column) {
            float sum[N];
            drop(a.dropout, key, column, x[slot], sum);
#pragma unroll
            for (int i = 0; i < N; i++)
                sum[i] = adds ? fmaf(a.alpha, residual[slot][i], sum[i]) : sum[i];
            store(a.x, first + column, x[slot] = pack<T>(sum));
        });
    }
    if (!a.weight)
        return;

    float mean = 0, squares = 0;
    if (a.mean) {
        for_each_pack<N>(a.cols, [&](int slot, int) {
#pragma unroll
            for (int i = 0; i < N; i++)
                mean += x[slot][i];
        });
        mean = block_reduce(mean, Sum()) / float(a.cols);
    }
    for_each_pack<N>(a.cols, [&](int slot, int) {
#pragma unroll
        for (int i = 0; i < N; i++)
            squares += (x[slot][i] - mean) * (x[slot][i] - mean);
    });
    const float rstd = rsqrtf(block_reduce(squares, Sum()) / float(a.cols) + a.eps);
    Amax<T> amax;
    for_each_pack<N>(a.cols, [&](int slot, int column) {
        const Pack<T, N> weight = load<T, N>(a.weight, column),
                         bias = a.bias ? load<T, N>(a.bias, column) : Pack<T, N>{};
        float y[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            y[i] = (x[slot][i] - mean) * rstd * (a.gain_offset + weight[i]) + bias[i];
        const Pack<T, N> stored = pack<T>(y);
        store(a.y, first + column, stored);
        amax.add(stored);
    });
    amax.record(a.amax);
    if (threadIdx.x == 0)
        a.rstd[row] = rstd;
    if (threadIdx.x == 0 && a.mean)
        a.mean[row] = mean;
}

// The address of the sums of a pack's columns. They are WARP floats apart, which avoids bank conflicts.
template <int N> DEVICE float *sums_of(float *sums, int cols, int list, int column) {
    if (N == 1)
        return sums + list * cols + column;
    return sums + list * int(mg_round_up(cols, WARP * N)) + column - threadIdx.x % WARP * (N - 1);
}

// Writes the gradients of the residual and the branch from the rounded dx. Adds the branch's to `branch_sums`, if
// given.
template <class T, int N>
DEVICE void residual_backward(const mg_add_norm_args &a, uint64_t key, int64_t first, int column, const Pack<T, N> &dx,
                              Amax<T> &amax, float *branch_sums = nullptr) {
    float grad[N];
    Pack<T, N> d_branch = dx;
    if (a.d_branch) {
        drop(a.dropout, key, column, dx, grad);
        store(a.d_branch, first + column, d_branch = pack<T>(grad));
    }
    amax.add(d_branch);
    if (branch_sums) {
#pragma unroll
        for (int i = 0; i < N; i++)
            branch_sums[i * WARP] += d_branch[i];
    }
    if (a.d_residual) {
#pragma unroll
        for (int i = 0; i < N; i++)
            grad[i] = a.alpha * dx[i];
        store<T>(a.d_residual, first + column, grad);
    }
}

// The kernel sums up to three lists of columns, in this order: the weight's, the bias's and the branch's gradient.
// Returns how many of the first two it sums.
MG_INLINE int parameter_lists(const mg_add_norm_args &a) { return !a.dy ? 0 : a.d_bias ? 2 : 1; }

template <int N> DEVICE float *branch_sums_of(const mg_add_norm_args &a, float *sums, int column) {
    return a.d_branch_sums ? sums_of<N>(sums, int(a.cols), parameter_lists(a), column) : nullptr;
}

// The backward pass of one row without a norm.
template <class T, int N>
DEVICE void add_backward_row(const mg_add_norm_args &a, int64_t row, float *sums, Amax<T> &amax) {
    const int64_t first = row * a.cols;
    Pack<T, N> dx[PACKS_PER_THREAD<N>];
    for_each_pack<N>(a.cols, [&](int slot, int column) { dx[slot] = load<T, N>(a.dx, first + column); });
    const uint64_t key = a.d_branch && a.dropout.threshold ? mg_row_key(a.dropout, row, 0) : 0;
    for_each_pack<N>(a.cols, [&](int slot, int column) {
        residual_backward(a, key, first, column, dx[slot], amax, branch_sums_of<N>(a, sums, column));
    });
}

template <class T, int N> DEVICE void backward_row(const mg_add_norm_args &a, int64_t row, float *sums, Amax<T> &amax) {
    const int64_t first = row * a.cols;
    const int cols = int(a.cols);
    Pack<T, N> x[PACKS_PER_THREAD<N>], dy[PACKS_PER_THREAD<N>], skip[PACKS_PER_THREAD<N>];
    for_each_pack<N>(cols, [&](int slot, int column) {
        x[slot] = load<T, N>(a.x, first + column);
        dy[slot] = load<T, N>(a.dy, first + column);
        if (sizeof(T) == 2 && a.dx_skip) // fp32 has no registers to spare for it yet
            skip[slot] = load<T, N>(a.dx_skip, first + column);
    });
    const float mean = a.mean ? a.mean[row] : 0.f, rstd = a.rstd[row];
    float total = 0, dot = 0;
    for_each_pack<N>(cols, [&](int slot, int column) {
        const Pack<T, N> weight = load<T, N>(a.weight, column);
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float normed = (x[slot][i] - mean) * rstd, scaled = dy[slot][i] * (a.gain_offset + weight[i]);
            total += scaled;
            dot += scaled * normed;
            sums_of<N>(sums, cols, 0, column)[i * WARP] += dy[slot][i] * normed;
            if (a.d_bias)
                sums_of<N>(sums, cols, 1, column)[i * WARP] += dy[slot][i];
        }
    });
    const float shift = a.mean ? block_reduce(total, Sum()) / float(cols) : 0.f;
    const float slope = block_reduce(dot, Sum()) / float(cols) * rstd;
    const uint64_t key = a.d_branch && a.dropout.threshold ? mg_row_key(a.dropout, row, 0) : 0;
    for_each_pack<N>(cols, [&](int slot, int column) {
        const Pack<T, N> weight = load<T, N>(a.weight, column);
        const Pack<T, N> added = !a.dx_skip       ? Pack<T, N>{}
                                 : sizeof(T) == 2 ? skip[slot]
                                                  : load<T, N>(a.dx_skip, first + column);
        float dx[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            dx[i] = rstd * (dy[slot][i] * (a.gain_offset + weight[i]) - shift - (x[slot][i] - mean) * slope) + added[i];
        const Pack<T, N> stored = pack<T>(dx);
        store(a.dx, first + column, stored);
        residual_backward(a, key, first, column, stored, amax, branch_sums_of<N>(a, sums, column));
    });
}

// A persistent kernel: each block takes every gridDim.x-th row. A thread sums the parameter gradients of its own
// columns in shared memory, and writes them to partials [gridDim.x, lists, cols].
template <class T, int N>
__global__ void __launch_bounds__(MAX_THREADS<N>, 1)
    add_norm_backward(const __grid_constant__ mg_add_norm_args a, int lists, float *partials) {
    const int cols = int(a.cols);
    partials += int64_t(blockIdx.x) * lists * cols;
    float *sums = N == PACK ? ptx::dynamic_smem<float>() : partials;
    for_each_pack<N>(cols, [&](int, int column) {
        for (int i = 0; i < lists * N; i++)
            sums_of<N>(sums, cols, i / N, column)[i % N * WARP] = 0;
    });
    Amax<T> amax;
    if (a.dy) {
        for (unsigned row = blockIdx.x; row < a.rows; row += gridDim.x)
            backward_row<T, N>(a, row, sums, amax);
    } else {
        for (unsigned row = blockIdx.x; row < a.rows; row += gridDim.x)
            add_backward_row<T, N>(a, row, sums, amax);
    }
    amax.record(a.amax);
    for (int list = 0; N == PACK && list < lists; list++) {
        for_each_pack<N>(cols, [&](int, int column) {
            float partial[N];
#pragma unroll
            for (int i = 0; i < N; i++)
                partial[i] = sums_of<N>(sums, cols, list, column)[i * WARP];
            store<float>(partials, list * cols + column, partial);
        });
    }
}

template <class T, int N> __global__ void add_backward(const __grid_constant__ mg_add_norm_args a) {
    const int64_t at = global_thread() * N, row = at / a.cols;
    Amax<T> amax;
    if (row < a.rows)
        residual_backward(a, mg_row_key(a.dropout, row, 0), row * a.cols, int(at % a.cols), load<T, N>(a.dx, at), amax);
    amax.record(a.amax);
}

template <class Body> int dispatch(const mg_add_norm_args &a, bool vectorized, Body body) {
    if (a.cols > MAX_COLS<1> || a.rows > INT32_MAX)
        return core->fail(MG_EVALUE,
                          "norm and dropout on CUDA take up to 2^31 rows of up to %d columns, not %lld of %lld",
                          MAX_COLS<1>, (long long)a.rows, (long long)a.cols);
    vectorized &= a.cols % PACK == 0 && a.cols <= MAX_COLS<PACK>;
    return with_type_and_width(a.dtype, vectorized, [&](auto type, auto width) {
        return body(type, width, threads_for(mg_ceil_div(a.cols, PACKS_PER_THREAD<PACK> * width), MAX_THREADS<width>));
    });
}

int backward_with_separate_sums(mg_add_norm_args a) {
    const mg_reduce_args sums = {MG_SUM,         a.dtype, MG_F32, 1, a.rows, a.cols, a.d_branch ? a.d_branch : a.dx,
                                 a.d_branch_sums};
    a.d_branch_sums = nullptr;
    return cuda_add_norm_backward(&a) < 0 ? -1 : cuda_reduce(&sums);
}

} // namespace

int cuda_add_norm_forward(const mg_add_norm_args *a) {
    const bool vectorized = aligned(a->residual, a->branch, a->x, a->y, a->weight, a->bias);
    return dispatch(*a, vectorized, [&](auto type, auto width, int threads) {
        return launch("add_norm_forward", add_norm_forward<decltype(type), width>, a->rows, threads, 0, *a);
    });
}

int cuda_add_norm_backward(const mg_add_norm_args *a) {
    const int64_t list_bytes = mg_round_up(a->cols, WARP * PACK) * sizeof(float);
    const auto fit = [&](int lists) { return lists * list_bytes + 1024 <= gpu.shared_bytes; };
    if (a->d_branch_sums && !fit(3)) // always 3, so that an unfused call sums as the fused call does
        return backward_with_separate_sums(*a);
    const int lists = parameter_lists(*a) + !!a->d_branch_sums;
    const bool vectorized =
        aligned(a->x, a->weight, a->dy, a->dx_skip, a->dx, a->d_residual, a->d_branch) && fit(lists);
    return dispatch(*a, vectorized, [&](auto type, auto width, int threads) {
        using T = decltype(type);
        if (!lists)
            return launch("add_backward", add_backward<T, width>, blocks_for(a->rows * a->cols / width), THREADS, 0,
                          *a);
        const int resident = gpu.sm_count * (MAX_THREADS<width> / threads);
        const int blocks = int(mg_min(mg_ceil_div(a->rows, 8), resident));
        float *values = workspace<float>(blocks * lists * a->cols);
        if (!values || launch("add_norm_backward", add_norm_backward<T, width>, blocks, threads,
                              width == PACK ? lists * list_bytes : 0, *a, lists, values) < 0)
            return -1;
        Partials partials = {values, blocks, lists, a->cols, {a->d_weight, a->d_bias}};
        partials.accumulated_lists = parameter_lists(*a);
        partials.totals[partials.accumulated_lists] = a->d_branch_sums;
        return reduce_partials(partials);
    });
}
