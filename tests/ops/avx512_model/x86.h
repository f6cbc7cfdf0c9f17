/* Stands in for kernels/cpu/gemm/x86.h: the bf16 instructions in plain C, after Intel's manual. It aborts where a
 * processor would fault. MODEL_PROCESSOR is "amd", "intel", or "faulty" for an Intel whose AMX gives wrong sums. */
#pragma once
#include <stdlib.h>

#include "kernels/cpu/vector.h"

static inline bool is_processor(const char *name) {
    const char *chosen = getenv("MODEL_PROCESSOR");
    return chosen && strcmp(chosen, name) == 0;
}
static inline bool is_amd(void) { return is_processor("amd"); }
static inline bool has_vdpbf16ps(void) { return true; }
static inline bool request_amx(void) { return !is_amd(); }

/* Both instructions take subnormals as zeros, and flush subnormal results. */
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
static inline float add_product(float a, float b, int half, float sum) {
    const float x = from_bits(to_bits(a) >> 16 * half << 16), y = from_bits(to_bits(b) >> 16 * half << 16);
    return flushed(flushed(x) * flushed(y) + sum);
}

__attribute__((noinline, unused)) static vec vdpbf16ps(vec a, vec b, vec sum) {
    for (int i = 0; i < LANES; i++)
        sum[i] = add_product(a[i], b[i], 0, add_product(a[i], b[i], 1, sum[i]));
    return sum;
}

static inline vec vcvtne2ps2bf16(vec low, vec high) {
    float values[2 * LANES];
    for (int i = 0; i < LANES; i++)
        values[i] = flushed(low[i]), values[LANES + i] = flushed(high[i]);
    from_fp32(MG_BF16, &low, values, 2 * LANES);
    return low;
}

static inline vec load_bf16(const uint16_t *from) {
    lane_bits bits;
    for (int i = 0; i < LANES; i++)
        bits[i] = (uint32_t)from[i] << 16;
    return (vec)bits;
}

static inline vec interleave_halves(const uint16_t *low, const uint16_t *high) {
    lane_bits words;
    for (int i = 0; i < LANES; i++)
        words[i] = low[i] | (uint32_t)high[i] << 16;
    return (vec)words;
}

typedef struct {
    int rows, words; /* 0 until it is configured */
    float data[16][16];
} tile_register;
__attribute__((unused)) static _Thread_local tile_register tmm[8];

static inline void require(bool condition) {
    if (!condition)
        abort();
}

static inline void LDTILECFG(const void *config) {
    const uint8_t *bytes = config;
    require(bytes[0] == 1);
    for (int i = 1; i < 64; i++)
        require(!bytes[i] || (i >= 16 && i < 32 && i % 2 == 0) || (i >= 48 && i < 56));
    for (int i = 0; i < 8; i++) {
        require(bytes[16 + 2 * i] <= 64 && bytes[16 + 2 * i] % 4 == 0 && bytes[48 + i] <= 16);
        tmm[i] = (tile_register){bytes[48 + i], bytes[16 + 2 * i] / 4};
    }
}

static inline tile_register *configured(int tile) {
    require(tmm[tile].rows && tmm[tile].words);
    return tmm + tile;
}

static inline void TILERELEASE(void) { memset(tmm, 0, sizeof tmm); }
static inline void TILEZERO(int tile) { memset(configured(tile)->data, 0, sizeof tmm->data); }

static inline void TILELOADD(int tile, const void *from, int64_t stride) {
    for (int i = 0; i < configured(tile)->rows; i++)
        memcpy(tmm[tile].data[i], (const char *)from + i * stride, 4 * (size_t)tmm[tile].words);
}

#define TILELOADDT1 TILELOADD

static inline void TILESTORED(int tile, void *to, int64_t stride) {
    for (int i = 0; i < configured(tile)->rows; i++)
        memcpy((char *)to + i * stride, tmm[tile].data[i], 4 * (size_t)tmm[tile].words);
}

/* The even and the odd elements are summed apart, and then added to the destination. */
static inline void TDPBF16PS(int sum, int left, int right) {
    tile_register *c = configured(sum);
    const tile_register *a = configured(left), *b = configured(right);
    require(c != a && c != b && a != b && c->rows == a->rows && c->words == b->words && a->words == b->rows);
    const float fault = is_processor("faulty");
    for (int m = 0; m < c->rows; m++) {
        float halves[2][16] = {0};
        for (int k = 0; k < a->words; k++)
            for (int half = 0; half < 2; half++)
                for (int n = 0; n < c->words; n++)
                    halves[half][n] = add_product(a->data[m][k], b->data[k][n], half, halves[half][n]);
        for (int n = 0; n < c->words; n++)
            c->data[m][n] = flushed(c->data[m][n] + flushed(halves[0][n] + halves[1][n])) + fault;
    }
}
