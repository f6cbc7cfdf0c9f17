/* The CPU's GEMM. Its microkernels multiply 32-bit words: one fp32 number, or, where the processor has fast bf16
 * instructions, two bf16 numbers that are adjacent along k. Other 16-bit operands are converted as they are read.
 *
 * An element of the result is summed along k in order, DEPTH words at a time, whichever tile it is in. So the tiling
 * may depend on the number of threads without changing the result. */
#pragma once
#include "kernels/cpu/vector.h"
#if LANES == 16
#include "x86.h"
#endif

/* The register tile is STRIP rows by PANEL columns: 24 of 32 registers, or 12 of 16. */
enum { STRIP = 6, VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES, DEPTH = 256 };

typedef float word __attribute__((may_alias, aligned(2)));

/* sum + a * b, lane by lane. */
MG_INLINE vec multiply_add(bool paired, vec a, vec b, vec sum) {
#if LANES == 16
    if (paired)
        return vdpbf16ps(a, b, sum);
#endif
    (void)paired;
    return sum + a * b;
}

/* ---- bf16.c ---- */

/* Without bf16 instructions, bf16 operands are converted to fp32. With AMX, the skinny GEMM uses the dot instruction.
 */
typedef enum { NO_BF16, BF16_DOT, BF16_AMX } bf16_instructions;
extern bf16_instructions chosen_bf16;

/* ---- gemm.c ---- */

/* The tiled GEMM on the calling thread, for a task that has this much workspace. */
int64_t thread_gemm_floats(mg_dtype out_dtype);
void thread_gemm_with(bf16_instructions bf16, const mg_gemm_args *a, float *workspace);
MG_INLINE void thread_gemm(const mg_gemm_args *a, float *workspace) { thread_gemm_with(chosen_bf16, a, workspace); }

/* ---- operand.c ---- */

/* A GEMM operand, seen as lines along k: the rows of op(a), or the columns of op(b). */
typedef struct {
    mg_dtype dtype;
    bool paired, along_k; /* paired: words are bf16 pairs; along_k: a line is contiguous in memory */
    const void *data;
    int64_t stride, lines, k;
} operand;

/* Word k of line i is data[i * line + k * step]. */
typedef struct {
    const word *data;
    int64_t line, step;
} words;

MG_INLINE int64_t word_count(const operand *x) { return x->paired ? (x->k + 1) / 2 : x->k; }
/* A block of x: up to `lines` lines from `line` on, and up to `depth` words from word `first` on. */
MG_INLINE operand part_of(const operand *x, int64_t line, int64_t lines, int64_t first, int64_t depth) {
    const int64_t per_word = x->paired ? 2 : 1, k = first * per_word;
    operand part = *x;
    const int64_t offset = x->along_k ? line * x->stride + k : k * x->stride + line;
    part.data = (const char *)x->data + offset * mg_dtype_size(x->dtype);
    part.lines = mg_min(lines, x->lines - line);
    part.k = mg_min(depth * per_word, x->k - k);
    return part;
}

/* Reads an operand that is contiguous along k, zero-padded to `depth` words: in place if possible, else in `buffer`. */
words read_lines(const operand *x, int64_t depth, float *buffer);
/* The same, also zero-padded to `lines` lines. */
words read_padded_lines(const operand *x, int64_t lines, int64_t depth, float *buffer);
/* pack_panels packs an operand as [panels][words][PANEL], zero-padded to a full vector of lines. A cache line between
 * two panels keeps them out of each other's cache sets. */
MG_INLINE int64_t panel_floats(int64_t depth) { return mg_round_up(depth, LANES) * PANEL + LINE_FLOATS; }
MG_INLINE int64_t packed_floats(int64_t lines, int64_t depth) {
    return mg_ceil_div(lines, PANEL) * panel_floats(depth);
}
void pack_spaced_panels(const operand *x, int64_t panel, float *to); /* with panels this many floats apart */
MG_INLINE void pack_panels(const operand *x, float *to) { pack_spaced_panels(x, panel_floats(word_count(x)), to); }
/* pack_strips packs an operand that is strided along k as [strips][DEPTH][STRIP_STEP]. It takes at most MAX_PACKED
 * lines. */
enum { STRIP_STEP = 8, STRIP_FLOATS = DEPTH * STRIP_STEP + LINE_FLOATS, MAX_PACKED = 256 };
void pack_strips(const operand *x, float *to);

/* ---- tile.c ---- */

/* Rows of memory to prefetch. */
typedef struct {
    const char *data;
    int64_t rows, bytes, stride;
} region;

/* The memory of an operand. */
MG_INLINE region region_of(const operand *x) {
    const int64_t size = mg_dtype_size(x->dtype);
    return (region){x->data, x->along_k ? x->lines : x->k, size * (x->along_k ? x->k : x->lines), size * x->stride};
}

MG_INLINE void prefetch(region x) {
    for (int64_t i = 0; i < x.rows; i++)
        for (int64_t byte = 0; byte < x.bytes; byte += 64)
            __builtin_prefetch(x.data + i * x.stride + byte, 0, 2);
}

/* c = alpha * a b + beta * addend, for up to STRIP rows. */
typedef struct {
    bool paired;
    int64_t rows, cols, depth;
    words a;
    const float *b; /* panels `b_panel` apart, rows `b_step` apart; each row is read in full vectors */
    int64_t b_panel, b_step;
    float alpha, beta;
    const float *addend; /* may be NULL, or c */
    float *c;
    int64_t ld_addend, ldc;
    region ahead; /* prefetched a little with each panel, so that the arithmetic hides the latency */
} strip_gemm_args;
void strip_gemm(const strip_gemm_args *p);

/* ---- skinny.c ---- */

/* A GEMM for which mg_is_skinny_gemm is true. */
int skinny_gemm(const mg_gemm_args *a, const operand *left, const operand *right);
