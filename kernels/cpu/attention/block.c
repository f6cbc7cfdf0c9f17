/* The two GEMMs of a strip of rows with a packed block of tokens, and the dropout mask. */
#include "attention.h"

block pack_transposed(const mg_attention_args *a, mg_head_view x, int head, int64_t size, int64_t first, int64_t count,
                      float *panels) {
    pack_panels(&(operand){a->dtype, false, true, head_at(a, x, first, head), x.token, count, size}, panels);
    return (block){first, count, size, panels};
}

block pack_rows(const mg_attention_args *a, mg_head_view x, int head, int64_t size, int64_t first, int64_t count,
                float *panels) {
    pack_panels(&(operand){a->dtype, false, false, head_at(a, x, first, head), x.token, size, count}, panels);
    return (block){first, count, size, panels};
}

void compute_scores(const block *b, span s, const float *x, int64_t rows, float scale, float *scores) {
    const int64_t d = b->head_size, panel = panel_floats(d);
    s = padded(s);
    strip_gemm(&(strip_gemm_args){false,
                                  rows,
                                  s.hi - s.lo,
                                  d,
                                  {x, d, 1},
                                  b->panels + s.lo / PANEL * panel,
                                  panel,
                                  PANEL,
                                  scale,
                                  .c = scores + s.lo,
                                  .ldc = SCORE_STEP});
}

void accumulate_rows(const block *b, span s, words weights, int64_t rows, float scale, float *out) {
    const int64_t d = b->head_size;
    weights.data += s.lo * weights.step;
    strip_gemm(&(strip_gemm_args){false, rows, d, s.hi - s.lo, weights, b->panels + s.lo * PANEL,
                                  panel_floats(b->count), PANEL, scale, 1, out, out, d, d});
}

void hash_columns(const mg_attention_args *a, const block *keys, uint32_t *columns) {
    for (int64_t j = 0; a->dropout.threshold && j < keys->count; j++)
        columns[j] = mg_column_key(a->dropout, keys->first + j);
}

void dropout_factors(const mg_attention_args *a, const uint32_t *columns, span s, int64_t query, int head,
                     float *factors) {
    const mg_dropout dropout = a->dropout;
    const uint64_t key = mg_row_key(dropout, query, a->first_head + head);
    if (dropout.legacy_mask) {
#pragma omp simd
        for (int64_t j = s.lo; j < s.hi; j++)
            factors[j] = mg_dropout_keeps(dropout, key, columns[j]) ? dropout.scale : 0;
        return;
    }
#pragma omp simd
    for (int64_t j = s.lo; j < s.hi; j++)
        factors[j] = mg_keeps_product(dropout, key, columns[j]) ? dropout.scale : 0;
}
