/* The Mersenne Twister MT19937, with the draws of CPython's `random` and NumPy's RandomState, so that samples equal
 * GLM-130B's bit for bit. */
#pragma once
#include <stdint.h>

enum { MG_TWISTER_WORDS = 624 };
typedef struct {
    uint32_t state[MG_TWISTER_WORDS];
    int used;
} mg_twister;

void mg_twister_from_key(mg_twister *g, const uint32_t *key, int words);
/* random.Random(seed) */
void mg_twister_from_seed(mg_twister *g, uint64_t seed);

/* Random.random() */
double mg_twister_uniform(mg_twister *g);
/* Random.randrange(n), for n >= 1 */
int64_t mg_twister_below(mg_twister *g, int64_t n);
/* Random.randrange(2**32) */
uint32_t mg_twister_word(mg_twister *g);
/* RandomState.randint(n), for 1 <= n <= 2^32 */
int64_t mg_twister_numpy_below(mg_twister *g, int64_t n);
