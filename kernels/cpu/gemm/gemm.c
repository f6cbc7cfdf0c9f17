/* The tiled GEMM. A task computes one tile of the result. For each DEPTH of k it packs its columns of b, which stay in
 * the L2 cache, and multiplies them by one strip of a at a time, which stays in L1. Rows of a are read in place. */
#include "gemm.h"

enum { MAX_ROWS = 1026, MIN_ROWS = 96, MAX_COLS = MAX_PACKED, MIN_TILE_WORK = 1 << 20 };
enum { PACKED_STRIPS = 16, PACKED_ROWS = PACKED_STRIPS * STRIP };

typedef struct {
    const mg_gemm_args *args;
    operand left, right;
    int64_t rows, cols, down, across; /* a tile's size, and how many tiles there are each way */
} tiling;

/* On AMD's Zen 4 the bf16 dot instruction was measured at twice the speed of fp32. Intel's fast bf16 is in other
 * instructions. */
bool has_bf16_dot(void) {
#ifdef __AVX512F__
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
    return false;
#endif
}

/* Tall tiles amortize the packing of b, but each thread should get a few tiles, and all the same number. */
static void choose_tiles(tiling *t, int64_t threads) {
    const mg_gemm_args *a = t->args;
    int64_t down = mg_ceil_div(a->m, MAX_ROWS), across = mg_ceil_div(a->n, MAX_COLS);
    while (threads > 1) {
        const int64_t count = a->batch * down * across, work = a->m / down * (a->n / across) * a->k;
        if (count >= (count % threads ? 8 : 2) * threads || work < 2 * (int64_t)MIN_TILE_WORK)
            break;
        if (a->m / (down + 1) >= MIN_ROWS)
            down++;
        else if (count % threads && a->n / across >= 2 * (int64_t)PANEL)
            across *= 2;
        else
            break;
    }
    t->rows = mg_round_up(mg_ceil_div(a->m, down), STRIP);
    t->cols = mg_round_up(mg_ceil_div(a->n, across), PANEL);
    t->down = mg_ceil_div(a->m, t->rows);
    t->across = mg_ceil_div(a->n, t->cols);
}

/* One task. A 16-bit result is summed in the fp32 `accumulator`, which holds all of the tile's rows if k takes several
 * passes, and else one strip. */
typedef struct {
    const mg_gemm_args *args;
    operand left, right;
    void *out;
    const float *bias;
    float *panels, *strips, *accumulator;
} tile;

static int64_t accumulator_floats(const tiling *t) {
    return t->args->out_dtype == MG_F32 ? 0 : (word_count(&t->left) > DEPTH ? t->rows : STRIP) * t->cols;
}

static words read_strip(const tile *t, int64_t row, int64_t first, int64_t depth) {
    if (t->left.along_k) {
        const operand strip = part_of(&t->left, row, STRIP, first, depth);
        return read_lines(&strip, depth, t->strips);
    }
    if (row % PACKED_ROWS == 0) {
        const operand strips = part_of(&t->left, row, PACKED_ROWS, first, depth);
        pack_strips(&strips, t->strips);
    }
    return (words){t->strips + row % PACKED_ROWS / STRIP * STRIP_FLOATS, 1, STRIP_STEP};
}

/* The strip after the one at `row`, if strips are read in place. Prefetching it gains 2 to 4% on Zen 3. */
static region next_strip(const tile *t, int64_t row, int64_t first) {
    if (!t->left.along_k || row + STRIP >= t->left.lines)
        return (region){0};
    const operand next = part_of(&t->left, row + STRIP, STRIP, first, DEPTH);
    const int64_t size = mg_dtype_size(next.dtype);
    return (region){next.data, next.lines, size * next.k, size * next.stride};
}

/* Sets the addend of the first pass over k: the bias, and the old result if the GEMM accumulates. */
static void begin_strip(const tile *t, strip_gemm_args *p, const void *out) {
    const mg_gemm_args *a = t->args;
    if (!a->accumulate) {
        p->addend = t->bias;
        p->ld_addend = 0;
        return;
    }
    if (t->accumulator)
        load_tile(a->out_dtype, p->c, out, a->ldc, p->rows, p->cols);
    for (int64_t i = 0; t->bias && i < p->rows; i++)
        add_rows(p->c + i * p->ldc, t->bias, 1, 0, p->cols);
}

static void multiply_pass(const tile *t, int64_t first) {
    const mg_gemm_args *a = t->args;
    const operand right = part_of(&t->right, 0, t->right.lines, first, DEPTH);
    const bool is_last = first + DEPTH >= word_count(&t->right);
    strip_gemm_args p = {right.paired,
                         .cols = right.lines,
                         .depth = word_count(&right),
                         .b = t->panels,
                         .b_panel = panel_floats(word_count(&right)),
                         .b_step = PANEL,
                         .alpha = a->alpha,
                         .beta = 1,
                         .ldc = t->accumulator ? right.lines : a->ldc};
    pack_panels(&right, t->panels);
    for (int64_t row = 0; row < t->left.lines; row += STRIP) {
        void *out = at(a->out_dtype, t->out, row * a->ldc);
        p.rows = mg_min(STRIP, t->left.lines - row);
        p.a = read_strip(t, row, first, p.depth);
        p.ahead = next_strip(t, row, first);
        p.addend = p.c = t->accumulator ? t->accumulator + (is_last && !first ? 0 : row * p.ldc) : out;
        p.ld_addend = p.ldc;
        if (!first)
            begin_strip(t, &p, out);
        strip_gemm(&p);
        if (t->accumulator && is_last)
            store_tile(a->out_dtype, out, a->ldc, p.c, p.rows, p.cols);
    }
}

static void tile_task(const void *context, int64_t task, float *workspace) {
    const tiling *all = context;
    const mg_gemm_args *a = all->args;
    const int64_t batch = task / (all->down * all->across), row = task / all->across % all->down * all->rows,
                  col = task % all->across * all->cols;
    tile t = {a,
              part_of(&all->left, row, all->rows, 0, a->k),
              part_of(&all->right, col, all->cols, 0, a->k),
              at(a->out_dtype, a->c, batch * a->batch_c + row * a->ldc + col),
              .panels = workspace,
              .strips = workspace + packed_floats(all->cols, DEPTH)};
    t.left.data = at(a->dtype, t.left.data, batch * a->batch_a);
    t.right.data = at(a->dtype, t.right.data, batch * a->batch_b);
    t.accumulator = accumulator_floats(all) ? t.strips + (int64_t)PACKED_STRIPS * STRIP_FLOATS : NULL;
    float bias[MAX_COLS];
    t.bias = a->bias ? to_fp32(a->dtype, at(a->dtype, a->bias, col), t.right.lines, bias) : NULL;
    for (int64_t first = 0; first < word_count(&t.left); first += DEPTH)
        multiply_pass(&t, first);
}

static tiling tiling_of(const mg_gemm_args *a, int64_t threads) {
    const bool paired = a->dtype == MG_BF16 && has_bf16_dot();
    tiling t = {a,
                {a->dtype, paired, !a->trans_a, a->a, a->lda, a->m, a->k},
                {a->dtype, paired, a->trans_b, a->b, a->ldb, a->n, a->k}};
    choose_tiles(&t, threads);
    return t;
}

static int64_t packing_floats(int64_t cols) {
    return packed_floats(cols, DEPTH) + (int64_t)PACKED_STRIPS * STRIP_FLOATS;
}

int cpu_gemm(const mg_gemm_args *a) {
    const tiling t = tiling_of(a, thread_count());
    if (mg_is_skinny_gemm(a))
        return skinny_gemm(a, &t.left, &t.right);
    return parallel_for(a->batch * t.down * t.across, packing_floats(t.cols) + accumulator_floats(&t), tile_task, &t);
}

int64_t thread_gemm_floats(mg_dtype out_dtype) {
    return mg_round_up(packing_floats(MAX_COLS) + (out_dtype == MG_F32 ? 0 : MAX_ROWS * MAX_COLS), LINE_FLOATS);
}

void thread_gemm(const mg_gemm_args *a, float *workspace) {
    const tiling t = tiling_of(a, 1);
    for (int64_t task = 0; task < a->batch * t.down * t.across; task++)
        tile_task(&t, task, workspace);
}
