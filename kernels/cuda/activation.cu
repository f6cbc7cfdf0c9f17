// Activations, gated or not. In 16 bits an output costs 4 bytes forward and 8 backward, or 6 and 12 with a gate.
#include "elementwise.cuh"

#include "kernels/activation.h"

namespace {

constexpr int EACH = 2;

template <mg_activation FUNCTION, class T, int N> DEVICE void apply(const Pack<T, N> &x, mg_activated (&f)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        f[i] = mg_activate(FUNCTION, x[i]);
}

// The function is chosen once a pack, so that one kernel serves them all.
template <class T, int N> DEVICE void activate(mg_activation function, const Pack<T, N> &x, mg_activated (&f)[N]) {
    // clang-format off
    switch (function) {
    case MG_GELU: return apply<MG_GELU>(x, f);
    case MG_GELU_TANH: return apply<MG_GELU_TANH>(x, f);
    case MG_SILU: return apply<MG_SILU>(x, f);
    case MG_RELU: return apply<MG_RELU>(x, f);
    case MG_SQUARED_RELU: return apply<MG_SQUARED_RELU>(x, f);
    default: return apply<MG_IDENTITY>(x, f);
    }
    // clang-format on
}

template <class T, int N, bool BACKWARD> __global__ void __launch_bounds__(THREADS) activation(mg_activation_args a) {
    const int64_t count = a.rows * a.cols, to_other = a.gate == MG_GATE_FIRST ? a.cols : -a.cols;
    Pack<T, N> x[EACH] = {}, other[EACH] = {}, dy[EACH] = {};
    int64_t x_at[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        const int64_t at = item(k, EACH) * N;
        x_at[k] = a.gate ? at + (at / a.cols + (a.gate == MG_GATE_SECOND)) * a.cols : at;
        if (at < count)
            x[k] = load<T, N>(a.x, x_at[k]);
        if (at < count && a.gate)
            other[k] = load<T, N>(a.x, x_at[k] + to_other);
        if (at < count && BACKWARD)
            dy[k] = load<T, N>(a.y, at);
    }
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        if (item(k, EACH) * N >= count)
            return;
        mg_activated f[N];
        activate(a.function, x[k], f);
        float y[N], dx[N], d_other[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float factor = a.gate ? other[k][i] : 1.f;
            y[i] = f[i].value * factor;
            dx[i] = dy[k][i] * factor * f[i].slope;
            d_other[i] = dy[k][i] * f[i].value;
        }
        store<T>(a.y, item(k, EACH) * N, y);
        if (BACKWARD)
            store<T>(a.x, x_at[k], dx);
        if (BACKWARD && a.gate)
            store<T>(a.x, x_at[k] + to_other, d_other);
    }
}

template <bool BACKWARD> int run(const mg_activation_args &a) {
    return with_type_and_width(a.dtype, a.cols % PACK == 0 && aligned(a.x, a.y), [&](auto type, auto width) {
        return launch("activation", activation<decltype(type), width, BACKWARD>,
                      blocks_for(a.rows * a.cols / width, EACH), THREADS, 0, a);
    });
}

} // namespace

int cuda_activation_forward(const mg_activation_args *a) { return run<false>(*a); }
int cuda_activation_backward(const mg_activation_args *a) { return run<true>(*a); }
