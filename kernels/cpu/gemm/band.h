/* One thread's work on a tile of a GEMM's result. It makes passes over k, DEPTH words each. A sweep packs one pass of
 * up to MAX_COLS columns of b, which stay in the L2 cache, and multiplies the tile's bands of rows by them. A unit of
 * work is one band in one sweep. Units are numbered band by band within a sweep, and sweeps by columns within a pass.
 */
#pragma once
#include "gemm.h"

enum { BAND_STRIPS = 8, BAND = BAND_STRIPS * STRIP, BAND_FLOATS = BAND_STRIPS * STRIP_FLOATS, MAX_COLS = MAX_PACKED };
/* A wide tile has several sweeps in each pass. It has at most this many bands, and keeps them packed through a pass. */
enum { WIDE_BANDS = 6 };

/* A 16-bit result is summed in the fp32 `accumulator`. If k takes several passes, that holds all the tile's rows, and
 * else one strip. */
typedef struct {
    const mg_gemm_args *args;
    operand left, right;
    void *out;
    const float *bias;
    float *panels, *strips, *accumulator;
    int64_t bands, passes, sweeps_per_pass;
    int64_t packed_sweep, packed_pass[WIDE_BANDS]; /* what `panels` and each band of `strips` hold, counted from 1 */
} tile;

MG_INLINE int64_t unit_count(const tile *t) { return t->bands * t->passes * t->sweeps_per_pass; }
/* Packs the columns of b that a unit needs, unless they are packed already. */
void begin_sweep(tile *t, int64_t unit);
void run_unit(tile *t, int64_t unit);
