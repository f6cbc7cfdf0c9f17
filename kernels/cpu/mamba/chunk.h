/* The scan (Mamba-2's SSD) works on chunks of Q tokens, as GEMMs. For one head, with R the state that enters the chunk:
 *     L[i][j] = decay[j + 1] ... decay[i] for j <= i,   e[i] = decay[0] ... decay[i],   f[j] = L[last][j]
 *     U = dt X,   M = L * (C B^T), element by element
 *     Y = M U + e (C R^T) + D X,   R' = e[last] R + (f U)^T B
 * P is the head size and N the state size. A vector before a matrix scales its rows. A task takes several heads of
 * one group, which share C B^T. */
#pragma once
#include "kernels/cpu/cpu.h"

#include "kernels/cpu/vector.h"

enum { Q = 64 };

typedef struct {
    const mg_scan_args *args;
    int64_t P, N, first, rows;          /* the chunk is the tokens [first, first + rows) */
    float *B, *C, *dB, *dC, *J;         /* [Q, N] */
    float *X, *U, *Y, *dU, *scaled;     /* [Q, P]; Y holds dY in the backward pass */
    float *CB, *dCB, *L, *M, *head_dCB; /* [Q, Q]; head_dCB is one head's part of dCB */
    float *states;                      /* the rest of the task's memory */
    /* These belong to the current head. The arrays have an entry for each token. */
    float A, dt[Q], dt_slope[Q], decay[Q], e[Q], f[Q];
} chunk;

MG_INLINE int64_t tile_floats(const mg_scan_args *a) { return 5 * (int64_t)Q * (a->state_size + a->head_size + Q); }
MG_INLINE int64_t state_floats(const mg_scan_args *a) { return (int64_t)a->head_size * a->state_size; }
MG_INLINE int64_t chunks_in(mg_sequence s) { return mg_ceil_div(s.length, Q); }

MG_INLINE void *xbc_at(const mg_scan_args *a, int64_t token, int64_t column) {
    return at(a->dtype, a->xbc, token * mg_scan_width(a) + column);
}

MG_INLINE void *y_at(const mg_scan_args *a, int64_t token, int head) {
    return at(a->dtype, a->y, (token * a->heads + head) * a->head_size);
}

/* Vectorized by hand, with four accumulators: an `omp simd reduction` costs a sixth of the backward pass. */
MG_INLINE float dot(const float *x, const float *y, int64_t n) {
    enum { STEP = 4 * LANES };
    vec sums[4] = {0};
    int64_t i = 0;
    for (; i + STEP <= n; i += STEP)
        UNROLLED for (int64_t k = 0; k < 4; k++) sums[k] += load(x + i + k * LANES) * load(y + i + k * LANES);
    for (; i + LANES <= n; i += LANES)
        sums[0] += load(x + i) * load(y + i);
    vec all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) all =
        ZIP(all, all, 0) + ZIP(all, all, LANES / 2);
    float sum = all[0];
    for (; i < n; i++)
        sum += x[i] * y[i];
    return sum;
}

/* The largest divisor of a group's number of heads that is at most `limit`. */
int heads_per_task(const mg_scan_args *a, int64_t limit);
mg_dt dt_at(const mg_scan_args *a, int64_t token, int head);

chunk init_chunk(const mg_scan_args *a, float *memory);
void move_to_chunk(chunk *c, mg_sequence s, int64_t number);
/* Loads the chunk's rows of a tensor as fp32. `from` points to the first. */
void load_rows(const chunk *c, float *to, const void *from, int64_t stride, int64_t width);
/* Loads the B of a head's group, or with `which` 1, its C. */
void load_b_or_c(const chunk *c, int head, int which);
/* Loads both, and computes C B^T. */
void load_group(const chunk *c, int head);
/* Sets A, dt, dt_slope, decay, e and f. */
void load_decays(chunk *c, int head);
/* Sets those, X and U. */
void load_head(chunk *c, int head);
/* Sets L and M. */
void compute_l_and_m(const chunk *c);

/* to = factors * from, row by row, for [rows, P] tiles. */
void scale_rows(const chunk *c, float *to, const float *factors, const float *from);
/* out = x y^T on and below the diagonal. Above it, out is finite but unspecified. */
void multiply_to_triangle(const chunk *c, float *out, const float *x, const float *y, int64_t width);
/* out = lower x + beta out, or with the transpose of `lower`, which holds zeros above its diagonal. */
void multiply_by_triangle(const chunk *c, float *out, bool transposed, const float *lower, const float *x,
                          int64_t width, float beta);
/* Advances R to the state at the chunk's end. If `is_zero`, R is uninitialized and counts as zero. Needs B and U. */
void advance_state(const chunk *c, float *R, bool is_zero);
