/* The grouped GEMM's epilogues: the activation, times the row's weight. Each function and direction gets its own loop,
 * since a loop vectorizes only if they are compile-time constants. */
#include "experts.h"

#include "kernels/activation.h"

/* `x` is the activated half of `hidden`, and `other` the half that multiplies it. Returns the dot product. */
MG_INLINE float run_columns(mg_activation function, bool gated, bool backward, float weight, float *x, float *other,
                            float *c, int64_t n) {
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int64_t i = 0; i < n; i++) {
        const float value = mg_apply_activation(function, x[i]).value, factor = gated ? other[i] : 1;
        if (backward) {
            dot += c[i] * (value * factor);
            x[i] = weight * c[i] * factor * mg_apply_activation(function, x[i]).slope;
        }
        if (backward && gated)
            other[i] = weight * c[i] * value;
        c[i] = weight * (value * factor);
    }
    return dot;
}

MG_INLINE void run_row(mg_activation function, bool gated, const mg_grouped_gemm_args *a, int64_t row, float *hidden,
                       float *c) {
    const int64_t n = a->n;
    const float weight = a->rows.weight[row];
    float *x = a->gate == MG_GATE_SECOND ? hidden + n : hidden, *other = a->gate == MG_GATE_FIRST ? hidden + n : hidden;
    if (a->epilogue == MG_ACTIVATE) {
        run_columns(function, gated, false, weight, x, other, c, n);
        return;
    }
    float *dots = a->dots + row * mg_ceil_div(n, MG_DOT_COLS);
    for (int64_t i = 0; i < n; i += MG_DOT_COLS)
        *dots++ = run_columns(function, gated, true, weight, x + i, other + i, c + i, mg_min(MG_DOT_COLS, n - i));
}

#define CASE(function)                                   \
    case function:                                       \
        if (a->gate)                                     \
            run_row(function, true, a, row, hidden, c);  \
        else                                             \
            run_row(function, false, a, row, hidden, c); \
        break;

void grouped_epilogue(const mg_grouped_gemm_args *a, int64_t first, int64_t count, float *buffer) {
    const int64_t n = a->n, width = mg_hidden_cols(a);
    const bool backward = a->epilogue == MG_ACTIVATE_BACKWARD;
    for (int64_t row = first; a->epilogue != MG_STORE && row < first + count; row++) {
        void *stored_hidden = at(a->dtype, a->hidden, row * width), *stored_c = at(a->dtype, a->c, row * n);
        float *hidden = (float *)to_fp32(a->dtype, stored_hidden, width, buffer + n);
        float *c = backward ? (float *)to_fp32(a->dtype, stored_c, n, buffer) : staging(a->dtype, stored_c, buffer);
        switch (a->function) { MG_ACTIVATIONS(CASE) }
        from_fp32(a->dtype, stored_c, c, n);
        if (backward)
            from_fp32(a->dtype, stored_hidden, hidden, width);
    }
}
