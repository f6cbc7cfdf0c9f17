// Cross-entropy. Forward reads each logit once, with a block for each row; backward turns logits into their gradient.
#include <float.h>

#include "elementwise.cuh"

namespace {

constexpr int EACH = 4;

// The sum of exp(x - top) over the values seen so far. `top` stays finite, so a logit of -inf adds 0 and not NaN.
struct Exponentials {
    float top = -FLT_MAX, sum = 0;

    template <class T, int N> DEVICE void add(const Pack<T, N> &x) {
        const float before = top;
#pragma unroll
        for (int i = 0; i < N; i++)
            top = fmaxf(top, x[i]);
        sum *= mg_exp(before - top);
#pragma unroll
        for (int i = 0; i < N; i++)
            sum += mg_exp(x[i] - top);
    }
};

template <class T, int N> __global__ void __launch_bounds__(THREADS) loss_forward(mg_loss_args a) {
    const int64_t row = blockIdx.x;
    const T *logits = static_cast<const T *>(a.logits) + row * a.cols;
    const int64_t whole = a.classes / N * N, step = blockDim.x * N;
    Exponentials seen;
    for (int64_t first = threadIdx.x * N; first < whole; first += EACH * step) {
        Pack<T, N> x[EACH] = {};
#pragma unroll
        for (int k = 0; k < EACH; k++)
            if (first + k * step < whole)
                x[k] = load<T, N>(logits, first + k * step);
#pragma unroll
        for (int k = 0; k < EACH; k++)
            if (first + k * step < whole)
                seen.add(x[k]);
    }
    if (whole + threadIdx.x < a.classes)
        seen.add(load<T, 1>(logits, whole + threadIdx.x));
    const float top = block_reduce(seen.top, Max()), sum = block_reduce(seen.sum * mg_exp(seen.top - top), Sum());
    if (threadIdx.x == 0) {
        const int label = a.labels[row];
        a.lse[row] = top + logf(sum);
        a.picked[row] = label >= 0 && label < a.classes ? float(logits[label]) : 0.f;
    }
}

// A row is `tiles` blocks wide.
template <class T, int N> __global__ void __launch_bounds__(THREADS) loss_backward(mg_loss_args a, unsigned tiles) {
    const int64_t row = blockIdx.x / tiles;
    T *logits = static_cast<T *>(a.logits) + row * a.cols;
    const int cols = int(a.cols), step = blockDim.x * N, first = blockIdx.x % tiles * EACH * step + threadIdx.x * N;
    Pack<T, N> x[EACH] = {};
#pragma unroll
    for (int k = 0; k < EACH; k++)
        if (first + k * step < cols)
            x[k] = load<T, N>(logits, first + k * step);
    const float weight = a.weights[row], lse = a.lse[row];
    const int label = a.labels[row], classes = weight == 0 ? 0 : int(a.classes);
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        const int column = first + k * step;
        float grad[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            grad[i] = column + i < classes ? weight * (mg_exp(x[k][i] - lse) - float(column + i == label)) : 0.f;
        if (column < cols)
            store<T>(logits, column, grad);
    }
}

template <class Body> int dispatch(const mg_loss_args &a, Body body) {
    if (mg_max(a.rows, a.cols) > 1 << 30)
        return host->fail(MG_EVALUE, "cross-entropy on CUDA takes up to 2^30 rows and classes");
    return with_type_and_width(a.dtype, a.cols % PACK == 0 && aligned(a.logits), [&](auto type, auto width) {
        return body(type, width, threads_for(mg_ceil_div(a.cols, EACH * width)));
    });
}

} // namespace

int cuda_loss_forward(const mg_loss_args *a) {
    return dispatch(*a, [&](auto type, auto width, int threads) {
        return launch("loss_forward", loss_forward<decltype(type), width>, a->rows, threads, 0, *a);
    });
}

int cuda_loss_backward(const mg_loss_args *a) {
    return dispatch(*a, [&](auto type, auto width, int threads) {
        const unsigned tiles = mg_ceil_div(a->cols, EACH * width * threads);
        return launch("loss_backward", loss_backward<decltype(type), width>, a->rows * tiles, threads, 0, *a, tiles);
    });
}
