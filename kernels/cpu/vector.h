/* SIMD vectors of this build's width, for the few loops whose registers have to be planned by hand. */
#pragma once
#include "cpu.h"

#if defined(__AVX512F__)
#define LANES 16
#define EACH_PAIR(f, at) \
    f(at), f((at) + 1), f((at) + 2), f((at) + 3), f((at) + 4), f((at) + 5), f((at) + 6), f((at) + 7)
#elif defined(__AVX2__)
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

/* Each round of zips moves one bit of the row's number into the lane's. */
MG_INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            const vec a = rows[i / 2], b = rows[i / 2 + LANES / 2];
            zipped[i] = i % 2 ? ZIP(a, b, LANES / 2) : ZIP(a, b, 0);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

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
