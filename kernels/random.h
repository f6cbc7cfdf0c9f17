/* Counter-based random numbers, shared by every backend. Each is a pure function of a key and coordinates, so it does
 * not depend on which thread or rank computes it, and recomputation gets the same value. */
#pragma once
#include "common.h"

/* Derives a key from a key and a coordinate, through SplitMix64's output function. */
MG_INLINE uint64_t mg_fold_in(uint64_t key, uint64_t coordinate) {
    uint64_t x = key + (coordinate + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* Uniform in [0, 1). */
MG_INLINE float mg_uniform(uint64_t key, int64_t i) { return (float)(mg_fold_in(key, (uint64_t)i) >> 40) * 0x1p-24f; }

/* Standard normal, by the Box-Muller transform of two 24-bit draws. */
MG_INLINE float mg_normal(uint64_t key, int64_t i) {
    const uint64_t bits = mg_fold_in(key, (uint64_t)i);
    const float radius = (float)((bits >> 40) + 1) * 0x1p-24f, angle = (float)(bits & 0xffffff) * 0x1p-24f;
    return sqrtf(-2.f * logf(radius)) * cosf(6.2831853f * angle);
}

/* A threshold of 0 means no dropout. */
typedef struct {
    uint32_t threshold;         /* p * 2^32 */
    float scale;                /* 1 / (1 - p) */
    uint64_t key;               /* of seed, step, layer and site */
    const int64_t *coords;      /* each row's global sample << 32 | column; NULL: the row's number */
    bool legacy_mask;           /* attention hashes every score; for checkpoints that do not record their mask */
    const int32_t *key_columns; /* each attention key's column; NULL: the keys are the rows */
} mg_dropout;

/* The key of one row of one head; hidden dropout is head 0. */
MG_INLINE uint64_t mg_row_key(mg_dropout dropout, int64_t row, int head) {
    return mg_fold_in(mg_fold_in(dropout.key, (uint64_t)(dropout.coords ? dropout.coords[row] : row)), (uint64_t)head);
}

/* Two rounds of 32-bit multiplication, each of which mixes in half of the key. */
MG_INLINE uint32_t mg_hash32(uint64_t key, uint32_t coordinate) {
    uint32_t x = (uint32_t)key + coordinate * 0x9e3779b9u;
    x = (x ^ x >> 16) * 0x21f0aaadu;
    return (x ^ x >> 15 ^ (uint32_t)(key >> 32)) * 0x735a2d97u;
}

MG_INLINE bool mg_dropout_keeps(mg_dropout dropout, uint64_t row_key, uint32_t channel) {
    return mg_hash32(row_key, channel) >= dropout.threshold;
}

/* Hashing every attention score would be too slow. Attention dropout hashes each query to 64 bits (a, c) and each key's
 * column to 32 bits b, and draws a * b + c. As c is uniform, so is every draw, to all 32 bits. Queries are independent
 * of each other, and the draws of one query are as independent as the hashes b. */
MG_INLINE bool mg_keeps_product(mg_dropout dropout, uint64_t row_key, uint32_t column_key) {
    return (uint32_t)row_key * column_key + (uint32_t)(row_key >> 32) >= dropout.threshold;
}

MG_INLINE uint32_t mg_column_key(mg_dropout dropout, int64_t token) {
    const uint32_t column = (uint32_t)(dropout.key_columns ? dropout.key_columns[token] : dropout.coords[token]);
    return dropout.legacy_mask ? column : mg_hash32(dropout.key, column);
}

MG_INLINE bool mg_keeps_score(mg_dropout dropout, uint64_t row_key, uint32_t column_key) {
    return dropout.legacy_mask ? mg_dropout_keeps(dropout, row_key, column_key)
                               : mg_keeps_product(dropout, row_key, column_key);
}
