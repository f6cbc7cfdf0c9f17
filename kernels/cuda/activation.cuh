// An activation function and its gradient, on one pack.
#pragma once
#include "common.cuh"

#include "kernels/activation.h"

template <mg_activation FUNCTION, class T, int N> DEVICE void apply(const Pack<T, N> &x, mg_activated (&f)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        f[i] = mg_apply_activation(FUNCTION, x[i]);
}

// The choice is made once for each pack, so that one kernel serves all the functions. A switch would become an indirect
// jump, which the checks of the Hopper kernels' machine code cannot follow.
template <class T, int N> DEVICE void activate(mg_activation function, const Pack<T, N> &x, mg_activated (&f)[N]) {
    static_assert(MG_GELU_TANH == 1 && MG_SILU == 2 && MG_RELU == 3 && MG_IDENTITY == 5);
    if (function <= MG_GELU_TANH)
        function == MG_GELU ? apply<MG_GELU>(x, f) : apply<MG_GELU_TANH>(x, f);
    else if (function <= MG_RELU)
        function == MG_SILU ? apply<MG_SILU>(x, f) : apply<MG_RELU>(x, f);
    else
        function == MG_SQUARED_RELU ? apply<MG_SQUARED_RELU>(x, f) : apply<MG_IDENTITY>(x, f);
}

template <class T, int N> struct Activation { Pack<T, N> y, dx, d_other; };

// x is the activated half, and `other` the half that multiplies it, if there is a gate.
template <class T, int N>
DEVICE Activation<T, N> activation_of(const mg_activation_args &a, const Pack<T, N> &x, const Pack<T, N> &other,
                                      const Pack<T, N> &dy) {
    mg_activated f[N];
    activate(a.function, x, f);
    float y[N], dx[N], d_other[N];
#pragma unroll
    for (int i = 0; i < N; i++) {
        const float factor = a.gate ? other[i] : 1.f;
        y[i] = f[i].value * factor;
        dx[i] = dy[i] * factor * f[i].slope;
        d_other[i] = dy[i] * f[i].value;
    }
    return {pack<T>(y), pack<T>(dx), pack<T>(d_other)};
}
