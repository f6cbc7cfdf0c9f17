/* The activation functions and their derivatives, shared by every backend. The including file first defines its own
 * fast mg_exp(x) and mg_reciprocal(x). */
#pragma once
#include "kernels.h"

#ifdef __CUDACC__
#define MG_FORMULA static __device__ __forceinline__
#else
#define MG_FORMULA MG_INLINE
#endif

typedef struct {
    float value, slope; /* f(x) and f'(x) */
} mg_activated;

MG_FORMULA float mg_sigmoid(float x) { return mg_reciprocal(1.f + mg_exp(-x)); }

MG_FORMULA mg_activated mg_apply_activation(mg_activation function, float x) {
    mg_activated y = {x, 1.f};
    if (function == MG_GELU) {
        /* The normal tail by Abramowitz and Stegun 26.2.17 (error under 7.5e-8): it shares its exponential with the
         * slope, and vectorizes, which erff does not. */
        const float density = 0.39894228f * mg_exp(-0.5f * x * x), t = mg_reciprocal(1.f + 0.2316419f * fabsf(x));
        const float tail =
            density * t *
            (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
        const float cdf = x < 0 ? tail : 1.f - tail;
        y.value = x * cdf;
        y.slope = cdf + x * density;
    } else if (function == MG_GELU_TANH) {
        /* (1 + tanh(u)) / 2 is the sigmoid of 2u. */
        const float s = mg_sigmoid(1.59576912f * x * (1.f + 0.044715f * x * x));
        y.value = x * s;
        y.slope = s + y.value * (1.f - s) * 1.59576912f * (1.f + 0.134145f * x * x);
    } else if (function == MG_SILU) {
        const float s = mg_sigmoid(x);
        y.value = x * s;
        y.slope = s + y.value * (1.f - s);
    } else if (function == MG_RELU) {
        y.value = x <= 0 ? 0.f : x;
        y.slope = x <= 0 ? 0.f : 1.f;
    } else if (function == MG_SQUARED_RELU) {
        y.value = x <= 0 ? 0.f : x * x;
        y.slope = x <= 0 ? 0.f : 2.f * x;
    }
    return y;
}
