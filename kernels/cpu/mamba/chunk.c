/* The operations on a chunk that the scan's forward and backward passes share. */
#include "chunk.h"

#include "kernels/cpu/gemm/gemm.h"

/* A smaller decay counts as 0, which keeps its products clear of subnormal numbers and their slow arithmetic. */
static const float NEGLIGIBLE = 1e-20f;

int heads_per_task(const mg_scan_args *a, int64_t limit) {
    int heads = (int)mg_max(limit, 1);
    while (a->heads / a->groups % heads)
        heads--;
    return heads;
}

mg_dt dt_at(const mg_scan_args *a, int64_t token, int head) {
    float buffer;
    const float raw = *to_fp32(a->dtype, at(a->dtype, a->raw_dt, token * a->stride + head), 1, &buffer);
    return mg_softplus_dt(raw + a->dt_bias[head], a->dt_min, a->dt_max);
}

chunk init_chunk(const mg_scan_args *a, float *memory) {
    chunk c = {a, a->head_size, a->state_size};
    float **tiles[3][5] = {{&c.B, &c.C, &c.dB, &c.dC, &c.J},
                           {&c.X, &c.U, &c.Y, &c.dU, &c.scaled},
                           {&c.CB, &c.head_dCB, &c.dCB, &c.L, &c.M}};
    const int64_t widths[] = {c.N, c.P, Q};
    for (int kind = 0; kind < 3; kind++)
        for (int i = 0; i < 5; i++, memory += Q * widths[kind])
            *tiles[kind][i] = memory;
    c.states = memory;
    memset(c.CB, 0, (size_t)(c.dCB - c.CB) * sizeof(float)); /* the two that multiply_to_triangle writes */
    return c;
}

void move_to_chunk(chunk *c, mg_sequence s, int64_t number) {
    c->first = s.first + number * Q;
    c->rows = mg_min(Q, s.length - number * Q);
}

/* The rows are too short and far apart for the hardware prefetcher. */
void load_rows(const chunk *c, float *to, const void *from, int64_t stride, int64_t width) {
    enum { AHEAD = 8 };
    const mg_dtype dtype = c->args->dtype;
    for (int64_t i = -AHEAD; i < c->rows; i++) {
        for (int64_t byte = 0; i + AHEAD < c->rows && byte < width * mg_dtype_size(dtype); byte += 64)
            __builtin_prefetch((char *)at(dtype, from, (i + AHEAD) * stride) + byte);
        if (i >= 0)
            load_tile(dtype, to + i * width, at(dtype, from, i * stride), 0, 1, width);
    }
}

void load_b_or_c(const chunk *c, int head, int which) {
    const mg_scan_args *a = c->args;
    load_rows(c, which ? c->C : c->B, xbc_at(a, c->first, mg_scan_column(a, head, which)), mg_scan_width(a), c->N);
}

void load_group(const chunk *c, int head) {
    load_b_or_c(c, head, 0);
    load_b_or_c(c, head, 1);
    multiply_to_triangle(c, c->CB, c->C, c->B, c->N);
}

MG_INLINE float decayed(float x, float decay) { return x * decay < NEGLIGIBLE ? 0 : x * decay; }

/* Decays are running products, not exponentials of running sums: no difference of large numbers is ever taken. */
void load_decays(chunk *c, int head) {
    c->A = -expf(c->args->a_log[head]);
    for (int64_t i = 0; i < c->rows; i++) {
        const mg_dt dt = dt_at(c->args, c->first + i, head);
        c->dt[i] = dt.value;
        c->dt_slope[i] = dt.slope;
        c->decay[i] = decayed(1, expf(dt.value * c->A));
        c->e[i] = decayed(i ? c->e[i - 1] : 1, c->decay[i]);
    }
    for (int64_t j = c->rows - 1; j >= 0; j--)
        c->f[j] = j == c->rows - 1 ? 1 : decayed(c->f[j + 1], c->decay[j + 1]);
}

void load_head(chunk *c, int head) {
    load_decays(c, head);
    load_rows(c, c->X, xbc_at(c->args, c->first, head * c->P), mg_scan_width(c->args), c->P);
    scale_rows(c, c->U, c->dt, c->X);
}

void compute_l_and_m(const chunk *c) {
    static const float zeros[Q];
    for (int i = 0; i < c->rows; i++) {
        float *L = c->L + (int64_t)i * Q, *M = c->M + (int64_t)i * Q;
        const float decay = c->decay[i], *above = i ? L - Q : zeros, *CB = c->CB + (int64_t)i * Q;
#pragma omp simd
        for (int j = 0; j < Q; j++) {
            L[j] = j == i ? 1 : decayed(above[j], decay);
            M[j] = L[j] * CB[j];
        }
    }
}

void scale_rows(const chunk *c, float *to, const float *factors, const float *from) {
    const int64_t P = c->P;
    for (int64_t i = 0; i < c->rows; i++) {
        const float factor = factors[i];
#pragma omp simd
        for (int64_t p = i * P; p < (i + 1) * P; p++)
            to[p] = factor * from[p];
    }
}

/* Two vectors of columns are the fewest that keep the FMA units busy. */
void multiply_to_triangle(const chunk *c, float *out, const float *x, const float *y, int64_t width) {
    enum { COLUMNS = 2 * LANES };
    for (int64_t j = 0; j < c->rows; j += COLUMNS)
        serial_gemm(false, true, c->rows - j, mg_min(COLUMNS, c->rows - j), width, 1, x + j * width, width,
                    y + j * width, width, 0, out + j * Q + j, Q);
}

void multiply_by_triangle(const chunk *c, float *out, bool transposed, const float *lower, const float *x,
                          int64_t width, float beta) {
    enum { ROWS = 2 * STRIP };
    for (int64_t i = 0; i < c->rows; i += ROWS) {
        const int64_t rows = mg_min(ROWS, c->rows - i), first = transposed ? i : 0;
        serial_gemm(transposed, false, rows, width, transposed ? c->rows - i : i + rows, 1, lower + i * Q + first, Q,
                    x + first * width, width, beta, out + i * width, width);
    }
}

void advance_state(const chunk *c, float *R, bool is_zero) {
    scale_rows(c, c->scaled, c->f, c->U);
    serial_gemm(true, false, c->P, c->N, c->rows, 1, c->scaled, c->P, c->B, c->N, is_zero ? 0 : c->e[c->rows - 1], R,
                c->N);
}
