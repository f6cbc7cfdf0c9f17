// Activation functions, with or without a gate (GLU). In 16 bits an output costs 4 bytes forward and 8 backward, or 6
// and 12 with a gate, and 2 fewer backward if the output was cached. The backward pass can also sum the gradient's
// columns, which gives the bias gradient of the layer before.
#include "activation.cuh"
#include "elementwise.cuh"
#include "fp8.cuh"

namespace {

constexpr int UNROLL = 2;

// The inputs of one pack of outputs. After a backward `apply`, x and `other` hold their gradients.
template <class T, int N, bool BACKWARD> struct Item {
    Pack<T, N> x = {}, other = {}, dy = {};
    int64_t y_at, x_at;

    DEVICE static int64_t to_other(const mg_activation_args &a) { return a.gate == MG_GATE_FIRST ? a.cols : -a.cols; }

    // `row` is read only with a gate.
    DEVICE void fetch(const mg_activation_args &a, int64_t at, int64_t row) {
        y_at = at;
        x_at = a.gate ? at + (row + (a.gate == MG_GATE_SECOND)) * a.cols : at;
        x = load<T, N>(a.x, x_at);
        if (a.gate)
            other = load<T, N>(a.x, x_at + to_other(a));
        if (BACKWARD)
            dy = load<T, N>(a.y, at);
    }

    DEVICE void apply(const mg_activation_args &a, Amax<T> &amax) {
        const Activation<T, N> result = activation_of(a, x, other, dy);
        if (!BACKWARD || !a.skips_value)
            store(a.y, y_at, result.y);
        if (BACKWARD)
            store(a.x, x_at, x = result.dx);
        amax.add(BACKWARD ? x : result.y);
        if (BACKWARD && a.gate) {
            store(a.x, x_at + to_other(a), other = result.d_other);
            amax.add(other);
        }
    }
};

template <class T, int N, bool BACKWARD> __global__ void __launch_bounds__(THREADS) activation(mg_activation_args a) {
    const int64_t count = a.rows * a.cols;
    Item<T, N, BACKWARD> items[UNROLL];
    Amax<T> amax;
#pragma unroll
    for (int k = 0; k < UNROLL; k++)
        if (const int64_t at = item(k, UNROLL) * N; at < count)
            items[k].fetch(a, at, a.gate ? at / a.cols : 0);
#pragma unroll
    for (int k = 0; k < UNROLL; k++)
        if (item(k, UNROLL) * N < count)
            items[k].apply(a, amax);
    amax.record(a.amax);
}

// With this many rows in a block, writing and reducing its partial sums adds about 1% to its memory traffic.
constexpr int SUMMED_ROWS = 128;

// The backward pass with column sums. A block takes SUMMED_ROWS rows of WARP packs. `partials` is [row blocks, x's
// columns].
template <class T, int N>
__global__ void __launch_bounds__(THREADS, 2)
    activation_with_sums(mg_activation_args a, unsigned across, float *partials) {
    const int64_t part = blockIdx.x / across, column = (int64_t(blockIdx.x % across) * WARP + threadIdx.x) * N;
    const int64_t end = column < a.cols ? mg_min((part + 1) * SUMMED_ROWS, a.rows) : 0;
    float sums[N] = {}, other_sums[N] = {};
    Amax<T> amax;
    for (int64_t first = part * SUMMED_ROWS + threadIdx.y; first < end; first += UNROLL * SLICES) {
        Item<T, N, true> items[UNROLL];
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            if (const int64_t row = first + k * SLICES; row < end)
                items[k].fetch(a, row * a.cols + column, row);
#pragma unroll
        for (int k = 0; k < UNROLL; k++) {
            if (first + k * SLICES < end)
                items[k].apply(a, amax);
#pragma unroll
            for (int i = 0; i < N; i++) {
                sums[i] += items[k].x[i];
                other_sums[i] += items[k].other[i];
            }
        }
    }
    amax.record(a.amax);
    const int64_t at = ((a.gate ? 2 * part : part) + (a.gate == MG_GATE_SECOND)) * a.cols + column;
    reduce_slices<SLICES>(sums);
    if (threadIdx.y == 0 && end)
        store<float>(partials, at, sums);
    if (!a.gate)
        return;
    __syncthreads();
    reduce_slices<SLICES>(other_sums);
    if (threadIdx.y == 0 && end)
        store<float>(partials, at + Item<T, N, true>::to_other(a), other_sums);
}

template <class T, int N> int backward_with_sums(const mg_activation_args &a) {
    const int64_t parts = mg_ceil_div(a.rows, SUMMED_ROWS), width = a.gate ? 2 * a.cols : a.cols;
    const unsigned across = mg_ceil_div(a.cols, WARP * N);
    float *values = workspace<float>(parts * width);
    if (!values || launch("activation_with_sums", activation_with_sums<T, N>, parts * across, dim3(WARP, SLICES), 0, a,
                          across, values) < 0)
        return -1;
    Partials partials = {values, int(parts), 1, width, {a.dx_sums}};
    partials.accumulated_lists = 0;
    return reduce_partials(partials);
}

template <bool BACKWARD> int run(const mg_activation_args &a) {
    return with_type_and_width(a.dtype, a.cols % PACK == 0 && aligned(a.x, a.y), [&](auto type, auto width) {
        if (a.dx_sums)
            return backward_with_sums<decltype(type), width>(a);
        return launch("activation", activation<decltype(type), width, BACKWARD>,
                      blocks_for(a.rows * a.cols / width, UNROLL), THREADS, 0, a);
    });
}

} // namespace

int cuda_activation_forward(const mg_activation_args *a) { return run<false>(*a); }
int cuda_activation_backward(const mg_activation_args *a) { return run<true>(*a); }
