/* The formulas behind mg_map_args and mg_reduce_args, shared by every backend. */
#pragma once
#include "kernels.h"

MG_INLINE float mg_apply_float(mg_map_op op, float a, float b, float c) {
    // clang-format off
    switch (op) {
    case MG_COPY: return a;
    case MG_NEG: return -a;
    case MG_ABS: return fabsf(a);
    case MG_EXP: return expf(a);
    case MG_LOG: return logf(a);
    case MG_SQRT: return sqrtf(a);
    case MG_TANH: return tanhf(a);
    case MG_SIGMOID: return 1.f / (1.f + expf(-a));
    case MG_ERF: return erff(a);
    case MG_SIN: return sinf(a);
    case MG_COS: return cosf(a);
    case MG_ADD: return a + b;
    case MG_SUB: return a - b;
    case MG_MUL: return a * b;
    case MG_DIV: return a / b;
    case MG_POW: return powf(a, b);
    case MG_FLOOR_DIV: return floorf(a / b);
    case MG_MOD: return a - b * floorf(a / b);
    case MG_MINIMUM: return a < b || a != a ? a : b;
    case MG_MAXIMUM: return a > b || a != a ? a : b;
    case MG_EQ: return (float)(a == b);
    case MG_NE: return (float)(a != b);
    case MG_LT: return (float)(a < b);
    case MG_LE: return (float)(a <= b);
    case MG_AND: return (float)(a != 0 && b != 0);
    case MG_OR: return (float)(a != 0 || b != 0);
    case MG_WHERE: return a != 0 ? b : c;
    }
    // clang-format on
    return 0;
}

/* Overflow wraps, division rounds down as Python's does, and a divisor of 0 gives 0. */
MG_INLINE int64_t mg_apply_integer(mg_map_op op, int64_t a, int64_t b, int64_t c) {
    const uint64_t ua = (uint64_t)a, ub = (uint64_t)b;
    // clang-format off
    switch (op) {
    case MG_NEG: return (int64_t)(0 - ua);
    case MG_ABS: return a < 0 ? (int64_t)(0 - ua) : a;
    case MG_ADD: return (int64_t)(ua + ub);
    case MG_SUB: return (int64_t)(ua - ub);
    case MG_MUL: return (int64_t)(ua * ub);
    case MG_FLOOR_DIV: return b == 0 || b == -1 ? (int64_t)(ua * ub) : a / b - (a % b != 0 && (a < 0) != (b < 0));
    case MG_MOD: return b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
    case MG_MINIMUM: return mg_min(a, b);
    case MG_MAXIMUM: return mg_max(a, b);
    case MG_EQ: return a == b;
    case MG_NE: return a != b;
    case MG_LT: return a < b;
    case MG_LE: return a <= b;
    case MG_AND: return a && b;
    case MG_OR: return a || b;
    case MG_WHERE: return a ? b : c;
    default: return a;
    }
    // clang-format on
}

MG_INLINE int64_t mg_load_integer(mg_dtype dtype, const void *data, int64_t i) {
    return dtype == MG_I64    ? ((const int64_t *)data)[i]
           : dtype == MG_I32  ? ((const int32_t *)data)[i]
           : dtype == MG_BOOL ? ((const uint8_t *)data)[i] != 0
                              : ((const uint8_t *)data)[i];
}

MG_INLINE void mg_store_integer(mg_dtype dtype, void *data, int64_t i, int64_t value) {
    if (dtype == MG_I64)
        ((int64_t *)data)[i] = value;
    else if (dtype == MG_I32)
        ((int32_t *)data)[i] = (int32_t)value;
    else
        ((uint8_t *)data)[i] = dtype == MG_BOOL ? value != 0 : (uint8_t)value;
}

/* Truncates. NaN and values out of range give 0. */
MG_INLINE int64_t mg_to_integer(double x) { return fabs(x) < 0x1p63 ? (int64_t)x : 0; }

/* Whether x replaces the best value so far in MG_MAX, MG_MIN or MG_ARGMAX. */
MG_INLINE bool mg_beats(mg_reduce_op op, float x, float best) {
    return best == best && (x != x || (op == MG_MIN ? x < best : x > best));
}
