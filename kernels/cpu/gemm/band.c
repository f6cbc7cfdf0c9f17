/* Multiplies a band of a by the packed columns of b, one strip at a time, which stays in the L1 cache. Rows of a are
 * read in place. A transposed a is packed. */
#include "band.h"

typedef struct {
    int64_t band, pass, col;
    operand left, right;
} unit_of_work;

static unit_of_work unit_at(const tile *t, int64_t unit) {
    const int64_t band = unit % t->bands, sweep = unit / t->bands, pass = sweep / t->sweeps_per_pass,
                  col = sweep % t->sweeps_per_pass * MAX_COLS;
    return (unit_of_work){band, pass, col, part_of(&t->left, band * BAND, BAND, pass * DEPTH, DEPTH),
                          part_of(&t->right, col, MAX_COLS, pass * DEPTH, DEPTH)};
}

void begin_sweep(tile *t, int64_t unit) {
    if (t->packed_sweep == unit / t->bands + 1)
        return;
    const operand right = unit_at(t, unit).right;
    pack_panels(&right, t->panels);
    t->packed_sweep = unit / t->bands + 1;
}

static bool is_packed(const tile *t, const unit_of_work *u) {
    return t->sweeps_per_pass > 1 && t->packed_pass[u->band] == u->pass + 1;
}

/* Where a band is packed, if a is transposed. */
static float *strips_of(const tile *t, const unit_of_work *u) {
    return t->strips + (t->sweeps_per_pass > 1 ? u->band * BAND_FLOATS : 0);
}

/* What to prefetch during the strip at `row`: the next strip, or a share of the next band if that has
 * to be packed. It gains 2 to 4% on Zen 3. */
static region ahead_of(const tile *t, const unit_of_work *u, const unit_of_work *next, int64_t row) {
    if (t->left.along_k) {
        const bool is_last = row + STRIP >= u->left.lines;
        const operand strip = part_of(is_last ? &next->left : &u->left, is_last ? 0 : row + STRIP, STRIP, 0, DEPTH);
        return region_of(&strip);
    }
    if (is_packed(t, next))
        return (region){(char *)(strips_of(t, u) + (row / STRIP + 1) * STRIP_FLOATS), 1, STRIP_FLOATS * sizeof(float)};
    const int64_t first = row * DEPTH / BAND;
    if (first >= word_count(&next->left))
        return (region){0};
    const operand share = part_of(&next->left, 0, BAND, first, STRIP * DEPTH / BAND);
    return region_of(&share);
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

void run_unit(tile *t, int64_t unit) {
    const mg_gemm_args *a = t->args;
    const unit_of_work u = unit_at(t, unit), next = unit_at(t, mg_min(unit + 1, unit_count(t) - 1));
    const int64_t first_row = u.band * BAND;
    float *strips = strips_of(t, &u);
    strip_gemm_args p = {u.left.paired,
                         .cols = u.right.lines,
                         .depth = word_count(&u.left),
                         .b = t->panels,
                         .b_panel = panel_floats(word_count(&u.left)),
                         .b_step = PANEL,
                         .alpha = a->alpha,
                         .beta = 1,
                         .ldc = t->accumulator ? u.right.lines : a->ldc};
    if (!u.left.along_k && !is_packed(t, &u))
        pack_strips(&u.left, strips);
    if (t->sweeps_per_pass > 1)
        t->packed_pass[u.band] = u.pass + 1;
    for (int64_t row = 0; row < u.left.lines; row += STRIP) {
        const operand strip = part_of(&u.left, row, STRIP, 0, DEPTH);
        void *out = at(a->out_dtype, t->out, (first_row + row) * a->ldc + u.col);
        p.rows = strip.lines;
        if (strip.along_k)
            p.a = read_lines(&strip, p.depth, strips);
        else
            p.a = (words){strips + row / STRIP * STRIP_FLOATS, 1, STRIP_STEP};
        p.ahead = ahead_of(t, &u, &next, row);
        p.addend = p.c = t->accumulator ? t->accumulator + (t->passes > 1 ? (first_row + row) * p.ldc : 0) : out;
        p.ld_addend = p.ldc;
        if (u.pass == 0)
            begin_strip(t, &p, out);
        strip_gemm(&p);
        if (t->accumulator && u.pass == t->passes - 1)
            store_tile(a->out_dtype, out, a->ldc, p.c, p.rows, p.cols);
    }
}
