#include "twister.h"

enum { WORDS = MG_TWISTER_WORDS, MIDDLE_OFFSET = 397 };

static uint32_t mix(uint32_t word) { return word ^ word >> 30; }

/* Steps through the state during seeding. Word 0 is skipped, and becomes a copy of the last word. */
static int next_index(uint32_t *state, int i) {
    if (i + 1 < WORDS)
        return i + 1;
    state[0] = state[WORDS - 1];
    return 1;
}

void mg_twister_from_key(mg_twister *g, const uint32_t *key, int words) {
    uint32_t *state = g->state;
    state[0] = 19650218;
    for (uint32_t i = 1; i < WORDS; i++)
        state[i] = 1812433253U * mix(state[i - 1]) + i;
    int i = 1;
    for (int round = 0; round < WORDS; round++, i = next_index(state, i))
        state[i] = (state[i] ^ mix(state[i - 1]) * 1664525U) + key[round % words] + (uint32_t)(round % words);
    for (int round = 1; round < WORDS; round++, i = next_index(state, i))
        state[i] = (state[i] ^ mix(state[i - 1]) * 1566083941U) - (uint32_t)i;
    state[0] = 0x80000000U;
    g->used = 0;
}

void mg_twister_from_seed(mg_twister *g, uint64_t seed) {
    mg_twister_from_key(g, (uint32_t[]){(uint32_t)seed, (uint32_t)(seed >> 32)}, seed >> 32 ? 2 : 1);
}

/* Twists one word at a time, since most generators here are dropped after a few draws. */
static uint32_t next(mg_twister *g) {
    const int i = g->used;
    g->used = (i + 1) % WORDS;
    const uint32_t joined = (g->state[i] & 0x80000000U) | (g->state[g->used] & 0x7fffffffU);
    uint32_t y = g->state[i] = g->state[(i + MIDDLE_OFFSET) % WORDS] ^ joined >> 1 ^ (joined & 1 ? 0x9908b0dfU : 0);
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680U;
    y ^= y << 15 & 0xefc60000U;
    return y ^ y >> 18;
}

static int bit_length(uint64_t n) { return 64 - __builtin_clzll(n); }

double mg_twister_uniform(mg_twister *g) {
    const uint64_t high = next(g) >> 5, low = next(g) >> 6;
    return (double)(high << 26 | low) * 0x1p-53;
}

int64_t mg_twister_below(mg_twister *g, int64_t n) {
    const int bits = bit_length((uint64_t)n);
    for (;;) {
        uint64_t value = next(g);
        value = bits <= 32 ? value >> (32 - bits) : value | (uint64_t)(next(g) >> (64 - bits)) << 32;
        if (value < (uint64_t)n)
            return (int64_t)value;
    }
}

uint32_t mg_twister_word(mg_twister *g) { return (uint32_t)mg_twister_below(g, (int64_t)1 << 32); }

int64_t mg_twister_numpy_below(mg_twister *g, int64_t n) {
    if (n == 1)
        return 0;
    const uint32_t mask = UINT32_MAX >> (32 - bit_length((uint64_t)n - 1));
    for (;;) {
        const int64_t value = next(g) & mask;
        if (value < n)
            return value;
    }
}
