/* Chooses the instructions of bf16 GEMMs. The choice changes the rounding, so it follows from the processor's features
 * and never from a timing. */
#include <stdlib.h>

#include "gemm.h"

bf16_instructions chosen_bf16;

#if LANES == 16
/* Whether AMX gives the fp32 path's result in every layout, on small integers, whose sums are exact. No side is a
 * multiple of a tile register's. */
static bool amx_agrees(void) {
    enum { M = 21, N = 70, K = 67, LD = 72, ELEMENTS = LD * LD };
    const size_t floats = 3 * (size_t)ELEMENTS + (size_t)thread_gemm_floats(MG_F32);
    float *expected = aligned_alloc(64, floats * sizeof(float));
    if (!expected)
        return false;
    float *found = expected + ELEMENTS, *workspace = found + 2 * (int64_t)ELEMENTS;
    uint16_t *operands = (uint16_t *)(found + ELEMENTS);
    for (int i = 0; i < 2 * ELEMENTS; i++)
        operands[i] = (uint16_t)(to_bits((float)(i * i % 17 - 8)) >> 16);
    bool agrees = true;
    for (int layout = 0; layout < 4; layout++) {
        mg_gemm_args a = {MG_BF16,
                          MG_F32,
                          M,
                          N,
                          K,
                          1,
                          operands,
                          operands + ELEMENTS,
                          NULL,
                          expected,
                          LD,
                          LD,
                          N,
                          .trans_a = layout & 1,
                          .trans_b = layout & 2,
                          .alpha = 1};
        thread_gemm_with(NO_BF16, &a, workspace);
        a.c = found;
        thread_gemm_with(BF16_AMX, &a, workspace);
        for (int i = 0; i < M * N; i++)
            agrees &= found[i] == expected[i];
    }
    free(expected);
    return agrees;
}

/* On AMD's Zen 4, vdpbf16ps was measured at twice the speed of fp32. On Intel's Sapphire Rapids, the published results
 * of cpufp put it at half the speed of fp32, and AMX at 16 times. */
const char *choose_bf16_instructions(void) {
    if (has_vdpbf16ps() && is_amd()) {
        chosen_bf16 = BF16_DOT;
        return " and bf16 instructions";
    }
    if (!has_vdpbf16ps() || !request_amx())
        return "";
    chosen_bf16 = amx_agrees() ? BF16_AMX : NO_BF16;
    return chosen_bf16 ? " and AMX" : " (AMX failed its check, and is not used)";
}
#else
const char *choose_bf16_instructions(void) { return ""; }
#endif
