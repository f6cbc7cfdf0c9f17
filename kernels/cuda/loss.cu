// Cross-entropy. The forward kernel reads each logit once, with a block for each row. The backward kernel overwrites
// the logits with their gradient. The forward kernel can do that too, while the row is still in the L2 cache: a 16-bit
// logit then costs 4 bytes of memory traffic instead of 6.
#include <float.h>

#include "elementwise.cuh"

#include "kernels/softcap.h"

namespace {

constexpr int UNROLL = 4;
// An SM's registers hold one block of ROW_THREADS, or two half-sized blocks, which hide each other's latency. Rows of
// up to SHORT_ROW logits get two. Up to twice that length, the rows in flight on an H100 fill 35 of its 50 MB of L2.
constexpr int ROW_THREADS = 1024, SHORT_ROW = 1 << 16;

DEVICE bool is_finite(float x) { return fabsf(x) <= FLT_MAX; }

// What a logit counts as, and its slope.
template <bool CAPPED> struct Cap {
    float softcap;
    DEVICE mg_activated operator()(float x) const { return CAPPED ? mg_softcap(x, softcap) : mg_activated{x, 1.f}; }
};

// The sum of exp(x - row_max) over the values so far. row_max stays finite, so a logit of -inf adds 0 and not NaN.
struct OnlineSoftmax {
    float row_max = -FLT_MAX, sum = 0;

    template <class T, int N, bool CAPPED> DEVICE void add(const Pack<T, N> &logits, Cap<CAPPED> cap) {
        const float before = row_max;
        float x[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            x[i] = cap(logits[i]).value;
            row_max = fmaxf(row_max, x[i]);
        }
        sum *= mg_exp(before - row_max);
#pragma unroll
        for (int i = 0; i < N; i++)
            sum += mg_exp(x[i] - row_max);
    }
};

// Overwrites UNROLL packs of a row with their gradient. They start at column `first`, a block's width apart.
template <class T, int N, bool CAPPED>
DEVICE void write_gradient(T *logits, int first, int cols, int vocab_size, int label, float lse, float weight,
                           Cap<CAPPED> cap) {
    const int step = blockDim.x * N;
    Pack<T, N> x[UNROLL] = {};
#pragma unroll
    for (int k = 0; k < UNROLL; k++)
        if (first + k * step < cols)
            x[k] = load<T, N>(logits, first + k * step);
#pragma unroll
    for (int k = 0; k < UNROLL; k++) {
        const int column = first + k * step;
        float grad[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            const mg_activated logit = cap(x[k][i]);
            const float factor = CAPPED ? weight * logit.slope : weight;
            grad[i] = column + i < vocab_size ? factor * (mg_exp(logit.value - lse) - float(column + i == label)) : 0.f;
        }
        if (column < cols)
            store<T>(logits, column, grad);
    }
}

template <class T, int N, bool CAPPED> __global__ void __launch_bounds__(ROW_THREADS, 1) loss_forward(mg_loss_args a) {
    const Cap<CAPPED> cap = {a.softcap};
    const int64_t row = blockIdx.x;
    T *logits = static_cast<T *>(a.logits) + row * a.cols;
    const int vocab_size = int(a.vocab_size), vector_end = vocab_size / N * N, step = blockDim.x * N,
              label = a.labels[row];
    const bool has_label = threadIdx.x == 0 && label >= 0 && label < vocab_size;
    const float target_logit = has_label ? cap(float(logits[label])).value : 0.f;
    OnlineSoftmax softmax;
    for (int first = threadIdx.x * N; first < vector_end; first += UNROLL * step) {
        Pack<T, N> x[UNROLL] = {};
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            if (first + k * step < vector_end)
                x[k] = load<T, N>(logits, first + k * step);
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            if (first + k * step < vector_end)
                softmax.add(x[k], cap);
    }
    if (vector_end + int(threadIdx.x) < vocab_size)
        softmax.add(load<T, 1>(logits, vector_end + threadIdx.x), cap);
    const float row_max = block_reduce(softmax.row_max, Max()),
                sum = block_reduce(softmax.sum * mg_exp(softmax.row_max - row_max), Sum());
    const float lse = row_max + logf(sum);
    if (threadIdx.x == 0) {
        a.lse[row] = lse;
        a.target_logit[row] = target_logit;
    }
    if (!a.with_gradient)
        return;
    __syncthreads();
    const int cols = int(a.cols), tile = UNROLL * step;
    for (int first = (cols - 1) / tile * tile; first >= 0;
         first -= tile) // in reverse: the end is the likeliest to be cached
        write_gradient<T, N>(logits, first + threadIdx.x * N, cols, is_finite(lse) ? vocab_size : 0, label, lse, 1.f,
                             cap);
}

// A row is `tiles` blocks wide.
template <class T, int N, bool CAPPED>
__global__ void __launch_bounds__(THREADS) loss_backward(mg_loss_args a, unsigned tiles) {
    const int64_t row = blockIdx.x / tiles;
    const int first = (blockIdx.x % tiles * UNROLL * blockDim.x + threadIdx.x) * N;
    const float weight = a.weights[row];
    write_gradient<T, N>(static_cast<T *>(a.logits) + row * a.cols, first, int(a.cols),
                         weight == 0 ? 0 : int(a.vocab_size), a.labels[row], a.lse[row], weight,
                         Cap<CAPPED>{a.softcap});
}

template <int N> __global__ void __launch_bounds__(THREADS) scale_rows(mg_scale_rows_args a) {
    const int64_t at = global_thread() * N, row = at / a.cols;
    if (row >= a.rows)
        return;
    float values[N];
    load_floats(a.dtype, a.in, at, values);
    const float weight = a.weights[row], factor = is_finite(a.lse[row]) ? weight : NAN;
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] = weight == 0 ? 0.f : factor * values[i];
    store_floats(a.dtype, a.out, at, values);
}

template <class Body> int dispatch(const mg_loss_args &a, int max_threads, Body body) {
    if (mg_max(a.rows, a.cols) > 1 << 30)
        return core->fail(MG_EVALUE, "cross-entropy on CUDA takes up to 2^30 rows of up to 2^30 logits");
    return with_type_and_width(a.dtype, a.cols % PACK == 0 && aligned(a.logits), [&](auto type, auto width) {
        return body(type, width, threads_for(mg_ceil_div(a.cols, UNROLL * width), max_threads));
    });
}

} // namespace

int cuda_loss_forward(const mg_loss_args *a) {
    return dispatch(*a, a->cols <= SHORT_ROW ? ROW_THREADS / 2 : ROW_THREADS, [&](auto type, auto width, int threads) {
        using T = decltype(type);
        const auto kernel = a->softcap ? loss_forward<T, width, true> : loss_forward<T, width, false>;
        return launch("loss_forward", kernel, a->rows, threads, 0, *a);
    });
}

int cuda_loss_backward(const mg_loss_args *a) {
    return dispatch(*a, THREADS, [&](auto type, auto width, int threads) {
        const unsigned tiles = mg_ceil_div(a->cols, UNROLL * width * threads);
        using T = decltype(type);
        const auto kernel = a->softcap ? loss_backward<T, width, true> : loss_backward<T, width, false>;
        return launch("loss_backward", kernel, a->rows * tiles, threads, 0, *a, tiles);
    });
}

int cuda_scale_rows(const mg_scale_rows_args *a) {
    const int width = a->cols % PACK == 0 && aligned(a->in, a->out) ? PACK : 1;
    return launch("scale_rows", width == PACK ? scale_rows<PACK> : scale_rows<1>, blocks_for(a->rows * a->cols / width),
                  THREADS, 0, *a);
}
