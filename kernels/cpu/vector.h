/* SIMD vectors of this build's width, for the few loops whose registers have to be planned by hand. */
#pragma once
#include "cpu.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define EACH_PAIR(f, at) \
    f(at), f((at) + 1), f((at) + 2), f((at) + 3), f((at) + 4), f((at) + 5), f((at) + 6), f((at) + 7)
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define EACH_PAIR(f, at) f(at), f((at) + 1), f((at) + 2), f((at) + 3)
#else
#define LANES 4
#define EACH_PAIR(f, at) f(at), f((at) + 1)
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
enum { REGISTERS = 32 };
#else
enum { REGISTERS = 16 };
#endif
enum { LINE_FLOATS = 16 }; /* the floats in a cache line */

#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));

MG_INLINE vec load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

MG_INLINE void store(void *to, vec x) { memcpy(to, &x, sizeof x); }
MG_INLINE vec splat(float x) { return x - (vec){0}; }

/* Interleaves the lanes of a and b, from lane `first` of each. */
#define BOTH(lane) (lane), (lane) + LANES
#ifdef __clang__
#define ZIP(a, b, first) __builtin_shufflevector(a, b, EACH_PAIR(BOTH, first))
#else
#define ZIP(a, b, first) __builtin_shuffle(a, b, (int __attribute__((vector_size(4 * LANES)))){EACH_PAIR(BOTH, first)})
#endif

/* Loads the transpose of a square block whose rows are `stride` floats apart. */
#if LANES == 8
/* Shuffles across the halves of an AVX register are slow, so the loads put each half in its place. */
MG_INLINE void load_transposed(const float *from, int64_t stride, vec rows[LANES]) {
    UNROLLED for (int64_t half = 0; half < LANES; half += 4) {
        __m256 x[4];
        UNROLLED for (int i = 0; i < 4; i++) x[i] =
            _mm256_loadu2_m128(from + (i + 4) * stride + half, from + i * stride + half);
        const __m256 low[2] = {_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpacklo_ps(x[2], x[3])},
                     high[2] = {_mm256_unpackhi_ps(x[0], x[1]), _mm256_unpackhi_ps(x[2], x[3])};
        rows[half] = _mm256_shuffle_ps(low[0], low[1], 0x44);
        rows[half + 1] = _mm256_shuffle_ps(low[0], low[1], 0xee);
        rows[half + 2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
        rows[half + 3] = _mm256_shuffle_ps(high[0], high[1], 0xee);
    }
}
#else
/* Each round of zips moves one bit of the row's number into the lane's. */
MG_INLINE void load_transposed(const float *from, int64_t stride, vec rows[LANES]) {
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = load(from + i * stride);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            const vec a = rows[i / 2], b = rows[i / 2 + LANES / 2];
            zipped[i] = i % 2 ? ZIP(a, b, LANES / 2) : ZIP(a, b, 0);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}
#endif

/* The sums of the lanes of four vectors. */
MG_INLINE void sum_lanes(const vec x[4], float sums[4]) {
    const vec even = ZIP(x[0], x[2], 0) + ZIP(x[0], x[2], LANES / 2),
              odd = ZIP(x[1], x[3], 0) + ZIP(x[1], x[3], LANES / 2);
    union {
        vec all;
        float __attribute__((vector_size(16))) quarters[LANES / 4];
    } mixed = {ZIP(even, odd, 0) + ZIP(even, odd, LANES / 2)};
    UNROLLED for (int i = 1; i < LANES / 4; i++) mixed.quarters[0] += mixed.quarters[i];
    memcpy(sums, &mixed.quarters[0], 4 * sizeof(float));
}

/* ---- Softmax ---- */

typedef int32_t lane_mask __attribute__((vector_size(4 * LANES))); /* all of a lane's bits, or none */
typedef uint32_t lane_bits __attribute__((vector_size(4 * LANES)));

MG_INLINE vec choose(lane_mask mask, vec yes, vec no) {
    return (vec)((mask & (lane_mask)yes) | (~mask & (lane_mask)no));
}

/* The lanes from `lo` to before `hi`. */
MG_INLINE lane_mask lanes_between(int lo, int hi) {
#define TWO_LANES(pair) 2 * (pair), 2 * (pair) + 1
    const lane_mask lanes = {EACH_PAIR(TWO_LANES, 0)};
    return (lanes >= lo) & (lanes < hi);
}

/* The larger of each two lanes; b if either is NaN. */
MG_INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* The largest lane, in every lane. */
MG_INLINE vec largest_lane(vec x) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) x = larger(ZIP(x, x, 0), ZIP(x, x, LANES / 2));
    return x;
}

/* mg_exp of up to four vectors, none above 88. They go through its steps side by side, because a single chain of
 * dependent operations leaves half of the FMA units idle. */
#define EACH_VECTOR(count) UNROLLED for (int i = 0; i < (count); i++)
MG_INLINE void exp_vectors(vec *x, int count) {
    static const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    const float rounder = 0x1.8p23f + 127; /* leaves 2^n's exponent in the low bits */
    vec power[4], series[4];
    EACH_VECTOR(count) {
        const vec bounded = larger(splat(-88.f), x[i]); /* there 2^n has an exponent of 0, and so is 0 */
        const vec shifted = bounded * 1.44269504f + rounder, n = shifted - rounder;
        power[i] = (vec)((lane_bits)shifted << 23);
        x[i] = bounded - n * 0.693145752f - n * 1.42860677e-6f;
        series[i] = splat(1 / 720.f);
    }
    UNROLLED for (int term = 0; term < 6; term++) EACH_VECTOR(count) series[i] = series[i] * x[i] + terms[term];
    EACH_VECTOR(count) x[i] = series[i] * power[i];
}
