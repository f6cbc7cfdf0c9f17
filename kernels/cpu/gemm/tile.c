/* The microkernel, which holds a tile of the result in registers. It is instantiated for each tile size. */
#include "gemm.h"

/* What an instance of the microkernel knows of its operands. Members that are constants become part of its code. */
typedef struct {
    bool paired;
    int64_t line, step, b_step;
} layout;

/* multiply_add into the sum's own register. Left to itself, GCC moves sums between registers and spills them. */
MG_INLINE vec accumulate(bool paired, vec a, vec b, vec sum) {
#if LANES == 8
    (void)paired;
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return multiply_add(paired, a, b, sum);
#endif
}

MG_INLINE void multiply_tile(const strip_gemm_args *p, const float *b, int64_t col, layout l, int rows, int vectors) {
    vec sum[STRIP][VECTORS] = {0};
    const word *a = p->a.data;
    const int64_t ldc = p->ldc;
    float *c = p->c + col;
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors * LANES; j += LINE_FLOATS)
        __builtin_prefetch(c + i * ldc + j, 1);
#pragma GCC unroll 4
    for (int64_t k = p->depth; k > 0; k--, a += l.step, b += l.b_step) {
        vec right[VECTORS];
        UNROLLED for (int64_t j = 0; j < vectors; j++) right[j] = load(b + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) {
            const vec left = splat(a[i * l.line]);
            UNROLLED for (int j = 0; j < vectors; j++) sum[i][j] = accumulate(l.paired, left, right[j], sum[i][j]);
        }
    }
    const vec alpha = splat(p->alpha), beta = splat(p->beta);
    if (p->addend) {
        const float *addend = p->addend + col;
        const int64_t ld_addend = p->ld_addend;
        UNROLLED for (int i = 0; i < rows; i++, c += ldc, addend += ld_addend)
            UNROLLED for (int64_t j = 0; j < vectors; j++)
                store(c + j * LANES, accumulate(false, beta, load(addend + j * LANES), alpha * sum[i][j]));
    } else {
        UNROLLED for (int i = 0; i < rows; i++, c += ldc) UNROLLED for (int64_t j = 0; j < vectors; j++)
            store(c + j * LANES, alpha * sum[i][j]);
    }
}

/* ---- Tiles of any size ---- */

#define SIZE(rows, vectors)                             \
    case (rows)*8 + (vectors):                          \
        if ((vectors) <= VECTORS)                       \
            multiply_tile(p, b, col, l, rows, vectors); \
        break;
#define SIZES(rows) SIZE(rows, 1) SIZE(rows, 2) SIZE(rows, 3) SIZE(rows, 4)

MG_INLINE void multiply_sized(const strip_gemm_args *p, const float *b, int64_t col, bool paired, int64_t vectors) {
    const layout l = {paired, p->a.line, p->a.step, p->b_step};
    switch (p->rows * 8 + vectors) { SIZES(1) SIZES(2) SIZES(3) SIZES(4) SIZES(5) SIZES(6) default : break; }
}

static void multiply_panel(const strip_gemm_args *p, const float *b, int64_t col, int64_t vectors) {
    if (LANES == 16 && p->paired)
        multiply_sized(p, b, col, true, vectors);
    else
        multiply_sized(p, b, col, false, vectors);
}

/* Columns that do not fill their last vector go through a buffer. */
static void multiply_edge(const strip_gemm_args *p, const float *b, int64_t col) {
    float buffer[STRIP * PANEL] = {0};
    const int64_t cols = p->cols - col;
    strip_gemm_args edge = *p;
    edge.c = buffer;
    edge.ldc = edge.ld_addend = PANEL;
    edge.addend = p->addend ? buffer : NULL;
    for (int64_t i = 0; p->addend && i < p->rows; i++)
        memcpy(buffer + i * PANEL, p->addend + i * p->ld_addend + col, (size_t)cols * sizeof(float));
    multiply_panel(&edge, b, 0, mg_ceil_div(cols, LANES));
    for (int64_t i = 0; i < p->rows; i++)
        memcpy(p->c + i * p->ldc + col, buffer + i * PANEL, (size_t)cols * sizeof(float));
}

/* ---- Full tiles of a packed b, where nearly all the time goes ---- */

MG_INLINE void multiply_full_tiles(const strip_gemm_args *p, layout l) {
    const float *b = p->b;
    const char *row = p->ahead.data;
    int64_t byte = 0, lines = p->ahead.rows * mg_ceil_div(p->ahead.bytes, 64);
    const int64_t lines_per_tile = lines ? mg_ceil_div(lines, p->cols / PANEL) : 0;
    for (int64_t col = 0; col + PANEL <= p->cols; col += PANEL, b += p->b_panel) {
        for (const int64_t rest = mg_max(lines - lines_per_tile, 0); lines > rest; lines--) {
            __builtin_prefetch(row + byte, 0, 2);
            if ((byte += 64) >= p->ahead.bytes)
                byte = 0, row += p->ahead.stride;
        }
        multiply_tile(p, b, col, l, STRIP, VECTORS);
    }
}

MG_INLINE void multiply_full(const strip_gemm_args *p, bool paired) {
    if (p->a.step == 1)
        multiply_full_tiles(p, (layout){paired, p->a.line, 1, PANEL});
    else if (p->a.step == STRIP_STEP)
        multiply_full_tiles(p, (layout){paired, 1, STRIP_STEP, PANEL});
    else
        multiply_full_tiles(p, (layout){paired, 1, p->a.step, PANEL});
}

void strip_gemm(const strip_gemm_args *p) {
    int64_t col = 0;
    if (p->rows == STRIP && p->cols >= PANEL && p->b_step == PANEL && (p->a.step == 1 || p->a.line == 1)) {
        if (LANES == 16 && p->paired)
            multiply_full(p, true);
        else
            multiply_full(p, false);
        col = p->cols / PANEL * PANEL;
    }
    for (const float *b = p->b + col / PANEL * p->b_panel; col < p->cols; col += PANEL, b += p->b_panel) {
        const int64_t cols = mg_min(PANEL, p->cols - col);
        if (cols % LANES)
            multiply_edge(p, b, col);
        else
            multiply_panel(p, b, col, cols / LANES);
    }
}

/* The callers' operands are in the cache already, so b is packed only if it is transposed or does not fill its last
 * vector. */
void serial_gemm(bool trans_a, bool trans_b, int64_t m, int64_t n, int64_t k, float alpha, const float *a, int64_t lda,
                 const float *b, int64_t ldb, float beta, float *c, int64_t ldc) {
    _Alignas(64) float panel[DEPTH * PANEL];
    const operand right = {MG_F32, false, trans_b, b, ldb, n, k};
    const words left = {a, trans_a ? 1 : lda, trans_a ? lda : 1};
    for (int64_t col = 0; col < n; col += PANEL) {
        for (int64_t first = 0; first < mg_max(k, 1); first += DEPTH) {
            const operand part = part_of(&right, col, PANEL, first, DEPTH);
            const bool packs = trans_b || part.lines % LANES;
            if (packs)
                pack_panels(&part, panel);
            strip_gemm_args p = {.cols = part.lines,
                                 .depth = part.k,
                                 .a = left,
                                 .b = packs ? panel : part.data,
                                 .b_step = packs ? PANEL : ldb,
                                 .alpha = alpha,
                                 .beta = first ? 1 : beta,
                                 .ld_addend = ldc,
                                 .ldc = ldc};
            for (int64_t row = 0; row < m; row += STRIP) {
                p.rows = mg_min(STRIP, m - row);
                p.a.data = left.data + row * left.line + first * left.step;
                p.c = c + row * ldc + col;
                p.addend = p.beta == 0 ? NULL : p.c;
                strip_gemm(&p);
            }
        }
    }
}
