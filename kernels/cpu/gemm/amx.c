/* The AMX microkernel. A packed panel of bf16 pairs is already in the layout that TDPBF16PS takes. Tile registers 0 to
 * 3 hold 16 rows of sums across one panel, 4 holds a, and 5 to 7 take turns to hold b. */
#include "amx.h"

#if LANES == 16
enum { ROW_BYTES = LANES * sizeof(float), PANEL_BYTES = PANEL * sizeof(float) };
_Static_assert(VECTORS == 4 && DEPTH % LANES == 0, "a panel is four tile registers wide");

void amx_pack_panels(const operand *x, float *to) {
    const int64_t depth = word_count(x), padding = mg_round_up(depth, LANES) - depth;
    pack_panels(x, to);
    for (int64_t line = 0; line < x->lines; line += PANEL, to += panel_floats(depth))
        memset(to + depth * PANEL, 0, (size_t)padding * PANEL_BYTES);
}

words amx_read_strip(const operand *x, float *buffer) {
    const int64_t depth = mg_round_up(word_count(x), LANES);
    if (x->along_k)
        return read_padded_lines(x, AMX_ROWS, depth, buffer);
    _Alignas(64) float panel[DEPTH * PANEL];
    amx_pack_panels(x, panel);
    for (int64_t k = 0; k < depth; k += LANES) {
        vec rows[LANES];
        load_transposed(panel + k * PANEL, PANEL, rows);
        UNROLLED for (int i = 0; i < LANES; i++) store(buffer + i * depth + k, rows[i]);
    }
    return (words){buffer, depth, 1};
}

/* Columns of b beyond the last hold anything, but they reach only sums that nobody reads. */
static void multiply_panel(const strip_gemm_args *p, const float *b, float sums[AMX_ROWS][PANEL]) {
    TILEZERO(0);
    TILEZERO(1);
    TILEZERO(2);
    TILEZERO(3);
    for (int64_t k = 0; k < p->depth; k += LANES, b += (int64_t)LANES * PANEL) {
        TILELOADD(4, p->a.data + k, p->a.line * sizeof(float));
        TILELOADD(5, b, PANEL_BYTES);
        TDPBF16PS(0, 4, 5);
        TILELOADD(6, b + 16, PANEL_BYTES);
        TDPBF16PS(1, 4, 6);
        TILELOADD(7, b + 32, PANEL_BYTES);
        TDPBF16PS(2, 4, 7);
        TILELOADD(5, b + 48, PANEL_BYTES);
        TDPBF16PS(3, 4, 5);
    }
    TILESTORED(0, sums[0], PANEL_BYTES);
    TILESTORED(1, sums[0] + 16, PANEL_BYTES);
    TILESTORED(2, sums[0] + 32, PANEL_BYTES);
    TILESTORED(3, sums[0] + 48, PANEL_BYTES);
}

static void store_sums(const strip_gemm_args *p, int64_t col, float sums[AMX_ROWS][PANEL]) {
    const int64_t cols = mg_min(PANEL, p->cols - col);
    const float alpha = p->alpha, beta = p->beta;
    for (int64_t i = 0; i < p->rows; i++) {
        float *c = p->c + i * p->ldc + col;
        const float *addend = p->addend ? p->addend + i * p->ld_addend + col : NULL;
#pragma omp simd
        for (int64_t j = 0; j < cols; j++)
            c[j] = addend ? fmaf(beta, addend[j], alpha * sums[i][j]) : alpha * sums[i][j];
    }
}

/* Other libraries on this thread may use the tile registers too, so each call configures and releases them. */
void amx_strip_gemm(const strip_gemm_args *p) {
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, .row_bytes = {[0 ... 7] = ROW_BYTES}, .rows = {[0 ... 7] = AMX_ROWS}};
    _Alignas(64) float sums[AMX_ROWS][PANEL];
    const int64_t panels = mg_ceil_div(p->cols, PANEL), share = mg_ceil_div(p->ahead.rows, panels);
    LDTILECFG(&config);
    for (int64_t i = 0; i < panels; i++) {
        if (i * share < p->ahead.rows)
            prefetch((region){p->ahead.data + i * share * p->ahead.stride, mg_min(share, p->ahead.rows - i * share),
                              p->ahead.bytes, p->ahead.stride});
        multiply_panel(p, p->b + i * p->b_panel, sums);
        store_sums(p, i * PANEL, sums);
    }
    TILERELEASE();
}
#endif
