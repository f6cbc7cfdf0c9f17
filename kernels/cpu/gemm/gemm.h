/* The CPU's GEMM. Its microkernels multiply 32-bit words: one fp32 number, or, where the processor has a bf16 dot
 * instruction, two bf16 numbers that are adjacent along k. Other 16-bit operands are converted as they are read.
 *
 * An element of the result is summed along k in order, DEPTH words at a time, whichever tile it is in. So the tiling
 * may depend on the number of threads without changing the result. */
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

/* ---- gemm.c ---- */

/* The tiled GEMM on the calling thread, for a task that has this much workspace. */
int64_t thread_gemm_floats(mg_dtype out_dtype);
void thread_gemm(const mg_gemm_args *a, float *workspace);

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
operand part_of(const operand *x, int64_t line, int64_t lines, int64_t first, int64_t depth);
/* Reads an operand that is contiguous along k, zero-padded to `depth` words: in place if possible, else in `buffer`. */
words read_lines(const operand *x, int64_t depth, float *buffer);
/* pack_panels packs an operand as [panels][words][PANEL], zero-padded to a full vector of lines. A cache line between
 * two panels keeps them out of each other's cache sets. */
MG_INLINE int64_t panel_floats(int64_t depth) { return mg_round_up(depth, LANES) * PANEL + LINE_FLOATS; }
MG_INLINE int64_t packed_floats(int64_t lines, int64_t depth) {
    return mg_ceil_div(lines, PANEL) * panel_floats(depth);
}
void pack_panels(const operand *x, float *to);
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
