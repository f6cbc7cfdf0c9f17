/* Matrix products: tiles of the result, each one call of a single-threaded BLAS. 16-bit operands are widened a slab
 * at a time. A row's bits depend on the call that it is part of, hence tiles chosen by the shape alone. */
#include "cpu.h"

/* The three entry points of scipy-openblas32 that we use; its header is not part of an install. */
void scipy_cblas_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const float *a, int lda,
                       const float *b, int ldb, float beta, float *c, int ldc);
void scipy_openblas_set_num_threads(int threads);
char *scipy_openblas_get_corename(void);
enum { ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112 };

enum { MAX_SIDE = 1024, MIN_SIDE = 64, ENOUGH_TILES = 4, MIN_TILE_WORK = 1 << 21, SLAB = 256 };

void multiply(bool trans_a, bool trans_b, int64_t m, int64_t n, int64_t k, float alpha, const float *a, int64_t lda,
              const float *b, int64_t ldb, float beta, float *c, int64_t ldc) {
    scipy_cblas_sgemm(ROW_MAJOR, trans_a ? TRANSPOSED : AS_IT_IS, trans_b ? TRANSPOSED : AS_IT_IS, (int)m, (int)n,
                      (int)k, alpha, a, (int)lda, b, (int)ldb, beta, c, (int)ldc);
}

const char *open_blas(void) {
    scipy_openblas_set_num_threads(1);
    return scipy_openblas_get_corename();
}

typedef struct {
    const mg_gemm_args *args;
    int64_t rows, cols, down, across; /* a tile's size, and how many tiles there are each way */
} tiling;

/* The BLAS packs both operands for each tile, so tiles are as large and as square as still feeds the threads. */
static tiling choose_tiles(const mg_gemm_args *a) {
    int64_t down = mg_ceil_div(a->m, MAX_SIDE), across = mg_ceil_div(a->n, MAX_SIDE);
    while (a->batch * down * across < ENOUGH_TILES || (a->batch * down * across % 2 && down * across < 16)) {
        const int64_t rows = a->m / down, cols = a->n / across;
        if (mg_max(rows, cols) < 2 * (int64_t)MIN_SIDE || rows * cols * a->k < 2 * (int64_t)MIN_TILE_WORK)
            break;
        *(rows >= cols ? &down : &across) *= 2;
    }
    const int64_t rows = mg_round_up(mg_ceil_div(a->m, down), 16), cols = mg_round_up(mg_ceil_div(a->n, across), 16);
    return (tiling){a, rows, cols, mg_ceil_div(a->m, rows), mg_ceil_div(a->n, cols)};
}

static void multiply_slabs(const mg_gemm_args *a, const void *left, const void *right, int64_t m, int64_t n, float beta,
                           float *c, int64_t ldc, float *scratch) {
    float *x = scratch, *y = x + m * SLAB;
    for (int64_t first = 0; first < a->k; first += SLAB) {
        const int64_t k = mg_min(SLAB, a->k - first), x_cols = a->trans_a ? m : k, y_cols = a->trans_b ? k : n;
        load_tile(a->dtype, x, at(a->dtype, left, a->trans_a ? first * a->lda : first), a->lda, m * k / x_cols, x_cols);
        load_tile(a->dtype, y, at(a->dtype, right, a->trans_b ? first : first * a->ldb), a->ldb, n * k / y_cols,
                  y_cols);
        multiply(a->trans_a, a->trans_b, m, n, k, a->alpha, x, x_cols, y, y_cols, first ? 1 : beta, c, ldc);
    }
}

static void tile_task(const void *context, int64_t task, float *scratch) {
    const tiling *t = context;
    const mg_gemm_args *a = t->args;
    const int64_t batch = task / (t->down * t->across), row = task / t->across % t->down * t->rows,
                  col = task % t->across * t->cols;
    const int64_t m = mg_min(t->rows, a->m - row), n = mg_min(t->cols, a->n - col);
    const void *left = at(a->dtype, a->a, batch * a->batch_a + (a->trans_a ? row : row * a->lda));
    const void *right = at(a->dtype, a->b, batch * a->batch_b + (a->trans_b ? col * a->ldb : col));
    void *out = at(a->out_dtype, a->c, batch * a->batch_c + row * a->ldc + col);
    const bool direct = a->out_dtype == MG_F32;
    float *c = direct ? out : scratch + (m + n) * SLAB;
    const int64_t ldc = direct ? a->ldc : n;
    if (a->accumulate && !direct)
        load_tile(a->out_dtype, c, out, a->ldc, m, n);
    const float *bias = a->bias ? widen(a->dtype, at(a->dtype, a->bias, col), n, scratch) : NULL;
    for (int64_t i = 0; bias && i < m; i++) {
        if (a->accumulate)
            add_rows(c + i * ldc, bias, 1, 0, n);
        else
            narrow(MG_F32, c + i * ldc, bias, n);
    }
    const float beta = bias || a->accumulate ? 1.f : 0.f;
    if (a->dtype == MG_F32)
        multiply(a->trans_a, a->trans_b, m, n, a->k, a->alpha, left, a->lda, right, a->ldb, beta, c, ldc);
    else
        multiply_slabs(a, left, right, m, n, beta, c, ldc, scratch);
    if (!direct)
        store_tile(a->out_dtype, out, a->ldc, c, m, n);
}

int cpu_gemm(const mg_gemm_args *a) {
    const tiling t = choose_tiles(a);
    const int64_t scratch = a->dtype == MG_F32 ? 0 : (t.rows + t.cols) * SLAB + t.rows * t.cols;
    return parallel_for(a->batch * t.down * t.across, scratch, tile_task, &t);
}
