/* Matrix products. The kernels multiply 32-bit words: one fp32 number, or, where the processor multiplies pairs of
 * bf16, two neighbours along k. Other 16-bit operands are widened as they are read.
 *
 * An element of the result is summed along k in order, DEPTH words at a time, whichever tile it falls in. So tiles may
 * follow the number of threads, and change no bit. */
#pragma once
#include "kernels/cpu/vector.h"

/* The register tile is STRIP rows by PANEL columns: 24 of 32 registers, or 12 of 16. */
enum { STRIP = 6, VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES, DEPTH = 256 };

typedef float word __attribute__((may_alias, aligned(2)));

/* sum + a * b, lane by lane. */
MG_INLINE vec multiply_add(bool paired, vec a, vec b, vec sum) {
#ifdef __AVX512F__
    if (paired) { /* in assembly, so that the rest of the library runs on processors without it */
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    (void)paired;
    return sum + a * b;
}

/* ---- operand.c ---- */

/* Either factor, as lines that run along k: the rows of op(a), or the columns of op(b). */
typedef struct {
    mg_dtype dtype;
    bool paired, along_k; /* along_k: a line's elements are neighbours in memory */
    const void *data;
    int64_t stride, lines, k;
} operand;

/* Word k of line i is data[i * line + k * step]. */
typedef struct {
    const word *data;
    int64_t line, step;
} words;

MG_INLINE int64_t word_count(const operand *x) { return x->paired ? (x->k + 1) / 2 : x->k; }
/* Up to `lines` lines from `line` on, and up to `depth` words from word `first` on. */
operand part_of(const operand *x, int64_t line, int64_t lines, int64_t first, int64_t depth);
/* An operand that lies along k, with zeros up to `depth` words: in place if it can be, else in `buffer`. */
words read_lines(const operand *x, int64_t depth, float *buffer);
/* As [panels][words][PANEL], with zeros up to a whole vector of lines. A cache line between two panels keeps
 * them out of each other's cache sets. */
MG_INLINE int64_t panel_floats(int64_t depth) { return mg_round_up(depth, LANES) * PANEL + LINE_FLOATS; }
MG_INLINE int64_t packed_floats(int64_t lines, int64_t depth) {
    return mg_ceil_div(lines, PANEL) * panel_floats(depth);
}
void pack_panels(const operand *x, float *to);
/* An operand that lies across k, as [strips][DEPTH][STRIP_STEP]. At most MAX_PACKED lines. */
enum { STRIP_STEP = 8, STRIP_FLOATS = DEPTH * STRIP_STEP + LINE_FLOATS, MAX_PACKED = 256 };
void pack_strips(const operand *x, float *to);

/* ---- tile.c ---- */

/* Rows of memory that will be read next. */
typedef struct {
    const char *data;
    int64_t rows, bytes, stride;
} region;

/* c = alpha * a b + beta * addend, for up to STRIP rows. */
typedef struct {
    bool paired;
    int64_t rows, cols, depth;
    words a;
    const float *b; /* panels `b_panel` apart, with rows `b_step` apart, which may be read up to a whole vector */
    int64_t b_panel, b_step;
    float alpha, beta;
    const float *addend; /* may be NULL, or c */
    float *c;
    int64_t ld_addend, ldc;
    region ahead; /* fetched a little with each panel, so that the arithmetic hides the wait */
} strip_gemm_args;
void strip_gemm(const strip_gemm_args *p);

/* ---- skinny.c ---- */

/* A product of which mg_is_skinny_gemm holds. */
int skinny_gemm(const mg_gemm_args *a, const operand *left, const operand *right);
