/* Random numbers as pure functions of a key and coordinates, shared by every back end. Nothing here has state, so a
 * value does not depend on which thread, rank or rerun asks for it. */
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define MG_INLINE static __host__ __device__ __forceinline__
#else
#define MG_INLINE static inline __attribute__((always_inline, unused))
#endif

/* Derives a key from a key and a coordinate, through SplitMix64's output function. */
MG_INLINE uint64_t mg_fold(uint64_t key, uint64_t coordinate) {
    uint64_t x = key + (coordinate + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* In [0, 1). */
MG_INLINE float mg_uniform(uint64_t key, int64_t i) { return (float)(mg_fold(key, (uint64_t)i) >> 40) * 0x1p-24f; }

/* Box and Muller's transform of two 24-bit draws. */
MG_INLINE float mg_normal(uint64_t key, int64_t i) {
    const uint64_t bits = mg_fold(key, (uint64_t)i);
    const float radius = (float)((bits >> 40) + 1) * 0x1p-24f, turn = (float)(bits & 0xffffff) * 0x1p-24f;
    return sqrtf(-2.f * logf(radius)) * cosf(6.2831853f * turn);
}

/* A threshold of 0 means no dropout. */
typedef struct {
    uint32_t threshold;   /* p * 2^32 */
    float scale;          /* 1 / (1 - p) */
    uint64_t key;         /* of seed, step, layer and site */
    const int64_t *place; /* each row's global sample << 32 | column; NULL: the row's number */
} mg_dropout;

/* The key of one row of one head; hidden dropout is head 0. */
MG_INLINE uint64_t mg_row_key(mg_dropout dropout, int64_t row, int head) {
    return mg_fold(mg_fold(dropout.key, (uint64_t)(dropout.place ? dropout.place[row] : row)), (uint64_t)head);
}

/* Two 32-bit multiplications an element, each after taking in half of the key: cheap enough for attention's scores. */
MG_INLINE bool mg_keeps(mg_dropout dropout, uint64_t row_key, uint32_t channel) {
    uint32_t x = (uint32_t)row_key + channel * 0x9e3779b9u;
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15 ^ (uint32_t)(row_key >> 32)) * 0x735a2d97u;
    return x >= dropout.threshold;
}
