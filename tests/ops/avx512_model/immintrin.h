/* Stands in for the compiler's header: the one AVX-512 intrinsic that the CPU backend uses, in plain C. */
#pragma once

typedef float __m512 __attribute__((vector_size(64)));

static inline __m512 _mm512_max_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++)
        b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}
