/* Activation functions, gated or not. Each gets its own loops, since a loop vectorizes only if the function is a
 * compile-time constant. */
#include "fp8.h"

#include "kernels/activation.h"
#include "kernels/fp8_activation.h"

typedef struct {
    const mg_activation_args *args;
    bool backward;
} activation_job;

/* One row: `x` is the activated half, and `other` the half that multiplies it, or NULL. */
MG_INLINE void run_row(mg_activation function, bool backward, float *x, float *other, float *y, int64_t n) {
    if (!backward && !other) {
#pragma omp simd
        for (int64_t i = 0; i < n; i++)
            y[i] = mg_apply_activation(function, x[i]).value;
    } else if (!backward) {
#pragma omp simd
        for (int64_t i = 0; i < n; i++)
            y[i] = mg_apply_activation(function, x[i]).value * other[i];
    } else if (!other) {
#pragma GCC ivdep
        for (int64_t i = 0; i < n; i++) {
            const mg_activated f = mg_apply_activation(function, x[i]);
            x[i] = y[i] * f.slope;
            y[i] = f.value;
        }
    } else {
#pragma GCC ivdep
        for (int64_t i = 0; i < n; i++) {
            const mg_activated f = mg_apply_activation(function, x[i]);
            const float dy = y[i], factor = other[i];
            x[i] = dy * factor * f.slope;
            other[i] = dy * f.value;
            y[i] = f.value * factor;
        }
    }
}

#define CASE(function)                                               \
    case function:                                                   \
        run_row(function, job->backward, activated, other, y, cols); \
        break;

static void activation_task(const void *context, int64_t task, float *buffer) {
    const activation_job *job = context;
    const mg_activation_args *a = job->args;
    const int64_t cols = a->cols, width = a->gate ? 2 * cols : cols, rows = rows_per_task(cols);
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        void *stored_x = at(a->dtype, a->x, row * width), *stored_y = at(a->dtype, a->y, row * cols);
        float *x = (float *)to_fp32(a->dtype, stored_x, width, buffer);
        float *y = job->backward ? (float *)to_fp32(a->dtype, stored_y, cols, buffer + width)
                                 : staging(a->dtype, stored_y, buffer + width);
        float *activated = a->gate == MG_GATE_SECOND ? x + cols : x;
        float *other = a->gate == MG_GATE_FIRST ? x + cols : a->gate ? x : NULL;
        switch (a->function) {
            CASE(MG_GELU)
            CASE(MG_GELU_TANH)
            CASE(MG_SILU)
            CASE(MG_RELU)
            CASE(MG_SQUARED_RELU)
            CASE(MG_IDENTITY)
        }
        from_fp32(a->dtype, stored_y, y, cols);
        if (job->backward)
            from_fp32(a->dtype, stored_x, x, width);
        record_amax(a->amax, a->dtype, job->backward ? stored_x : stored_y, job->backward ? width : cols);
    }
}

static int run(const mg_activation_args *a, bool backward) {
    const activation_job job = {a, backward};
    return parallel_for(mg_ceil_div(a->rows, rows_per_task(a->cols)), 3 * a->cols, activation_task, &job);
}

int cpu_activation_forward(const mg_activation_args *a) { return run(a, false); }
int cpu_activation_backward(const mg_activation_args *a) { return run(a, true); }

static const mg_kernels separate = {.map = cpu_map,
                                    .fp8_cast = cpu_fp8_cast,
                                    .fp8_dequantize = cpu_fp8_dequantize,
                                    .activation_forward = cpu_activation_forward,
                                    .activation_backward = cpu_activation_backward};

int cpu_fp8_activation_forward(const mg_fp8_activation_args *a) {
    return mg_unfused_fp8_activation_forward(core, &separate, a);
}
int cpu_fp8_activation_backward(const mg_fp8_activation_args *a) {
    return mg_unfused_fp8_activation_backward(core, &separate, a);
}
