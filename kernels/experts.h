/* The kernels of a mixture of experts, after routing. Each token has `top_k` slots, and each slot names an expert. The
 * slots are sorted by expert into rows, a grouped GEMM multiplies each expert's rows by its matrix, and each token
 * then sums its own rows.
 *
 * Only the device knows how many rows an expert has. So arrays have a capacity that any routing fits, launches depend
 * on the shapes alone, and costs count the capacity. The rows from offsets[experts] on are spare, with no values. */
#pragma once
#include "activation_types.h"
#include "fp8.h"

typedef struct {
    int64_t tokens;
    int top_k, experts;
    int64_t capacity; /* the rows that arrays have: one for each slot, unless the caller knows that fewer will do */
    int32_t *offsets; /* [experts + 1]: expert e has the rows from offsets[e] to offsets[e + 1] */
    int32_t *row;     /* [tokens, top_k]: each slot's row, or -1 */
    int32_t *token, *expert; /* of each row */
    float *weight;           /* of each row */
} mg_expert_rows;

MG_INLINE int64_t mg_slots(const mg_expert_rows *rows) { return rows->tokens * rows->top_k; }

/* Fills `rows` by a stable sort. A slot gets no row if its id is outside [first_expert, first_expert + experts).
 * More rows than the capacity are an error on the CPU. A GPU could report that only by waiting, so it drops them. */
typedef struct {
    mg_expert_rows rows;
    int first_expert;
    const int32_t *ids;   /* [tokens, top_k] */
    const float *weights; /* [tokens, top_k] */
} mg_expert_sort_args;

MG_COST mg_sort_by_expert_cost(const mg_expert_sort_args *a) {
    return mg_memory_bound("sort by expert", 6, MG_I32, a->rows.tokens, a->rows.top_k);
}

/* A grouped GEMM's epilogue, where w is the row's weight and act is the activation with its gate:
 *   MG_STORE            c = the product
 *   MG_ACTIVATE         hidden = the product + bias, and c = w * act(hidden), from hidden as stored
 *   MG_ACTIVATE_BACKWARD  the product is the gradient of w * act(hidden). `hidden` is replaced by its own gradient,
 *                       c = w * act(hidden) again, and dots = the product . act(hidden), which is w's gradient */
typedef enum { MG_STORE, MG_ACTIVATE, MG_ACTIVATE_BACKWARD } mg_grouped_epilogue;
enum { MG_DOT_COLS = 128 }; /* `dots` has a partial sum for every so many columns */

/* Multiplies each row of a [capacity, k] by its expert's matrix in b: [experts, k, n], or transposed, [experts, n, k].
 * With `gathers`, a is [tokens, k] instead, and a row reads its token's. c is [capacity, n]. With a gate, `hidden` and
 * `bias` have 2 * n columns, and so has the product of MG_ACTIVATE. MG_ACTIVATE needs trans_b, and its backward pass
 * must not have it. Up to MG_SKINNY_GEMM_ROWS tokens, a row's bits do not depend on the other rows. */
typedef struct {
    mg_dtype dtype;
    mg_expert_rows rows;
    int64_t n, k;
    const void *a, *b;
    void *c;
    bool gathers, trans_b;
    mg_grouped_epilogue epilogue;
    mg_activation function;
    mg_gate gate;
    const void *bias; /* [experts, hidden's columns], or NULL */
    void *hidden;
    float *dots; /* [capacity, ceil(n / MG_DOT_COLS)] */
    /* In FP8 these casts replace a and b, and dtype is bf16. b's is of the stacked matrices, and without trans_b it is
     * their transpose [n, experts * k]. With block scales, n and k are multiples of MG_FP8_BLOCK. */
    mg_fp8_matrix fp8_a, fp8_b;
} mg_grouped_gemm_args;

MG_INLINE int64_t mg_hidden_cols(const mg_grouped_gemm_args *a) { return a->gate ? 2 * a->n : a->n; }
MG_INLINE int64_t mg_product_cols(const mg_grouped_gemm_args *a) {
    return a->epilogue == MG_ACTIVATE ? mg_hidden_cols(a) : a->n;
}

MG_COST mg_grouped_gemm_cost(const mg_grouped_gemm_args *a) {
    const char *const names[] = {"grouped GEMM", "grouped GEMM + activation", "grouped GEMM + activation backward"};
    const int64_t m = a->rows.capacity, n = mg_product_cols(a), hidden_passes = a->epilogue;
    const int64_t inputs = ((a->gathers ? a->rows.tokens : m) + mg_min(a->rows.experts, m) * n) * a->k;
    const double bytes = mg_bytes_of(a->fp8_a.data ? MG_E4M3 : a->dtype, inputs) +
                         mg_bytes_of(a->dtype, m * (a->n + hidden_passes * mg_hidden_cols(a)));
    const mg_kernel_cost cost = {a->fp8_a.data ? "FP8 grouped GEMM" : names[a->epilogue],
                                 2 * (double)(m * n) * (double)a->k,
                                 bytes,
                                 {m, n, a->k}};
    return cost;
}

/* The gradient of the experts' matrices: c[e] = a^T b over e's rows + (accumulate ? c[e] : 0), also if e has no rows.
 * a is [capacity, m], b [capacity, n] and c [experts, m, n]. One of a and b has a row for each token instead, and is
 * gathered.
 *
 * The bias gradient takes no b: c [experts, m] += the sum of e's rows of a, times their weights if a is gathered. */
typedef struct {
    mg_dtype dtype;
    mg_expert_rows rows;
    int64_t m, n;
    const void *a, *b;
    float *c;
    bool gathers_a, accumulate;
    mg_fp8_matrix fp8_a, fp8_b; /* in FP8, instead of a and b: the transposed casts of their padded rows */
} mg_grouped_wgrad_args;

MG_COST mg_grouped_wgrad_cost(const mg_grouped_wgrad_args *a) {
    const int64_t k = a->rows.capacity, gathered = a->gathers_a ? a->m : a->n;
    const double inputs = a->fp8_a.data
                              ? mg_bytes_of(MG_E4M3, k * (a->m + a->n))
                              : mg_bytes_of(a->dtype, a->rows.tokens * gathered + k * (a->m + a->n - gathered));
    const mg_kernel_cost cost = {a->fp8_a.data ? "FP8 grouped GEMM" : "grouped GEMM a^T b",
                                 2 * (double)(a->m * a->n) * (double)k,
                                 inputs + (1 + a->accumulate) * mg_bytes_of(MG_F32, a->rows.experts * a->m * a->n),
                                 {a->m, a->n, k}};
    return cost;
}
MG_COST mg_expert_bias_gradient_cost(const mg_grouped_wgrad_args *a) {
    return mg_memory_bound("experts' bias gradient", 1, a->dtype, a->rows.capacity, a->m);
}

/* y [tokens, cols] = the sum over a token's slots, in order, of its row of `in` + weight * its expert's bias.
 * Backward gives the weights' gradient [tokens, top_k]: the sum of the row's `dots` + dy . bias, or 0 without a row. */
typedef struct {
    mg_dtype dtype;
    mg_expert_rows rows;
    int64_t cols;
    const void *bias; /* [experts, cols], or NULL */
    const void *in;
    void *y;
    const void *dy;
    const float *dots;
    int64_t dots_per_row;
    float *d_weights;
} mg_combine_args;

MG_COST mg_combine_forward_cost(const mg_combine_args *a) {
    return mg_memory_bound("combine", a->rows.top_k + 1, a->dtype, a->rows.tokens, a->cols);
}
MG_COST mg_combine_backward_cost(const mg_combine_args *a) {
    mg_kernel_cost cost = mg_memory_bound("combine backward", !!a->bias, a->dtype, a->rows.tokens, a->cols);
    cost.bytes += mg_bytes_of(MG_F32, mg_slots(&a->rows) * (a->dots_per_row + 2));
    return cost;
}

/* ---- For FP8 ---- */

/* Zeroes the spare rows of x [capacity, row_bytes], so that a cast may read them. row_bytes is a multiple of 16. */
typedef struct {
    mg_expert_rows rows;
    int64_t row_bytes;
    void *x;
} mg_spare_rows_args;

MG_COST mg_clear_spare_rows_cost(const mg_spare_rows_args *a) {
    return mg_memory_bound("clear spare rows", 0, MG_BOOL, a->rows.capacity, a->row_bytes);
}

/* The FP8 wgrad sums along the rows, in blocks that must not mix experts. So its operands are cast from padded rows,
 * in which each expert starts a block. This is the first padded row of an expert whose first row is `first`. */
MG_INLINE int64_t mg_padded_row(int64_t expert, int64_t first) {
    return (first / MG_FP8_BLOCK + expert) * MG_FP8_BLOCK;
}
MG_INLINE int64_t mg_padded_slots(const mg_expert_rows *rows) { return mg_padded_row(rows->experts, rows->capacity); }

/* Gives each padded row its row and its token, or -1 for padding. */
typedef struct {
    mg_expert_rows rows;
    int32_t *row, *token;
} mg_pad_rows_args;

MG_INLINE void mg_locate_padded_row(const mg_pad_rows_args *a, int64_t padded) {
    const int32_t *offsets = a->rows.offsets;
    int expert = 0;
    for (int end = a->rows.experts; end - expert > 1;) {
        const int middle = (expert + end) / 2;
        if (mg_padded_row(middle, offsets[middle]) <= padded)
            expert = middle;
        else
            end = middle;
    }
    const int64_t row = offsets[expert] + padded - mg_padded_row(expert, offsets[expert]);
    a->row[padded] = row < offsets[expert + 1] ? (int32_t)row : -1;
    a->token[padded] = row < offsets[expert + 1] ? a->rows.token[row] : -1;
}

MG_COST mg_pad_expert_rows_cost(const mg_pad_rows_args *a) {
    return mg_memory_bound("pad experts' rows", 3, MG_I32, mg_padded_slots(&a->rows), 1);
}
