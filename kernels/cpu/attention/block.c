/* The two GEMMs of a strip of rows with a packed block of tokens, and the dropout mask. */
#include "attention.h"

block block_of(const mg_attention_args *a, mg_head_view x, int head, int64_t size, int64_t first, int64_t count,
               float *panels) {
    return (block){first, count, size, head_rows(a, x, first, head, count, size), panels};
}

void prefetch_block(const block *b, int64_t needed) {
    if (needed + PANEL + STRIP < b->count) {
        const operand next = part_of(&b->tokens, needed + PANEL + STRIP, STRIP, 0, b->head_size);
        prefetch(region_of(&next));
    }
}

/* Packs whole panels of tokens, until `needed` of them are packed. */
static void pack_tokens(block *b, int64_t needed, bool transposed) {
    if (needed <= b->packed)
        return;
    const operand x = part_of(&b->tokens, b->packed, mg_round_up(needed, PANEL) - b->packed, 0, b->head_size);
    if (transposed)
        pack_panels(&x, b->panels + packed_floats(b->packed, b->head_size));
    else
        pack_spaced_panels(&(operand){x.dtype, false, false, x.data, x.stride, x.k, x.lines}, panel_floats(b->count),
                           b->panels + b->packed * PANEL);
    b->packed += x.lines;
}

void compute_scores(block *b, span s, words x, int64_t rows, float scale, float *scores, region ahead) {
    const int64_t d = b->head_size, panel = panel_floats(d);
    pack_tokens(b, s.hi, true);
    s = padded(s);
    strip_gemm(&(strip_gemm_args){false, rows, s.hi - s.lo, d, x, b->panels + s.lo / PANEL * panel, panel, PANEL, scale,
                                  0, NULL, scores + s.lo, 0, SCORE_STEP, ahead});
}

void accumulate_rows(block *b, span s, words weights, int64_t rows, float scale, bool adds, float *out, region ahead) {
    const int64_t d = b->head_size;
    pack_tokens(b, s.hi, false);
    weights.data += s.lo * weights.step;
    strip_gemm(&(strip_gemm_args){false, rows, d, s.hi - s.lo, weights, b->panels + s.lo * PANEL,
                                  panel_floats(b->count), PANEL, scale, 1, adds ? out : NULL, out, d, d, ahead});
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
