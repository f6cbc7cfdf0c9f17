/* The CPU backend. These sources are compiled once for each SIMD level, into a library each. Kernels are plain loops
 * over fp32 rows for the compiler to vectorize; 16-bit rows are converted as they are read. */
#pragma once
#include <string.h>

#include "kernels/kernels.h"

extern const mg_core_api *core;

/* ---- pool.c ---- */

typedef void task_fn(const void *context, int64_t task, float *workspace);
/* Runs tasks 0 to count - 1 on the thread pool, each with a private workspace of `workspace_floats`. Kernels order
 * their sums by shape alone, so results do not depend on the number of threads. */
int parallel_for(int64_t count, int64_t workspace_floats, task_fn *run, const void *context);
int thread_count(void);

/* A task has about this many elements: some 10 microseconds of work, against 1 to dispatch it. */
enum { TASK_ELEMENTS = 1 << 14 };
MG_INLINE int64_t rows_per_task(int64_t cols) { return mg_ceil_div(TASK_ELEMENTS, cols); }

/* ---- convert.c ---- */

/* Returns n values as fp32: the source itself if it is fp32, else `buffer`. */
const float *to_fp32(mg_dtype dtype, const void *from, int64_t n, float *buffer);
/* Returns where to compute fp32 values for `to`: `to` itself if it is fp32, else `buffer`. Then call from_fp32. */
MG_INLINE float *staging(mg_dtype dtype, void *to, float *buffer) { return dtype == MG_F32 ? to : buffer; }
void from_fp32(mg_dtype dtype, void *to, const float *from, int64_t n);
/* These convert a strided [rows, cols] to contiguous fp32, and back. */
void load_tile(mg_dtype dtype, float *to, const void *from, int64_t stride, int64_t rows, int64_t cols);
void store_tile(mg_dtype dtype, void *to, int64_t stride, const float *from, int64_t rows, int64_t cols);

MG_INLINE void *at(mg_dtype dtype, const void *base, int64_t element) {
    return base ? (char *)base + element * mg_dtype_size(dtype) : NULL;
}

/* ---- gemm/ ---- */

/* c[m, n] = alpha * op(a) op(b) + beta * c on the calling thread. */
__attribute__((nonnull)) void serial_gemm(bool trans_a, bool trans_b, int64_t m, int64_t n, int64_t k, float alpha,
                                          const float *a, int64_t lda, const float *b, int64_t ldb, float beta,
                                          float *c, int64_t ldc);
/* Called once, before any GEMM. Returns the end of the device's description. */
const char *choose_bf16_instructions(void);

/* ---- reduce.c ---- */

/* total[cols] += each of `count` rows that are `stride` apart, in order. */
void add_rows(float *total, const float *rows, int64_t count, int64_t stride, int64_t cols);

/* ---- Scalar functions that vectorize ---- */

MG_INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

MG_INLINE uint32_t to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

/* exp(x) as 2^n exp(r) with |r| <= ln(2) / 2, by Taylor's series to r^6: within 2e-7. Gives 0 below -87, and stops
 * growing at 88. Adding 1.5 * 2^23 rounds n and leaves it in the low bits. */
MG_INLINE float mg_exp(float x) {
    const float bounded = x > 88.f ? 88.f : x, shifted = bounded * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const float r = bounded - n * 0.693145752f - n * 1.42860677e-6f;
    const float series =
        1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -87.f ? 0.f : series * from_bits((to_bits(shifted) + 127) << 23);
}

/* The largest of n floats, or -inf; a NaN may or may not win. With the magnitude bits of the negative ones flipped,
 * floats order as integers do, and an integer maximum vectorizes. */
MG_INLINE float max_of(const float *x, int64_t n) {
    int32_t top = INT32_MIN + 0x7fffff;
    for (int64_t i = 0; i < n; i++) {
        const int32_t bits = (int32_t)to_bits(x[i]), ordered = bits ^ (bits >> 31 & INT32_MAX);
        top = ordered > top ? ordered : top;
    }
    return from_bits((uint32_t)(top ^ (top >> 31 & INT32_MAX)));
}

MG_INLINE float mg_reciprocal(float x) { return 1.f / x; }

/* ---- The kernels ---- */

#define DECLARE_CPU_KERNEL(name, args) MG_DECLARE_KERNEL(cpu_##name, args)
MG_PORTABLE_KERNELS(DECLARE_CPU_KERNEL)
