/* The general tensor ops, for users' losses and layers. All are differentiable. Results are always contiguous, so a
 * slice or a transpose is a copy unless its elements are contiguous already. */
#pragma once
#include "csrc/core/autograd.h"

/* ---- elementwise.c ---- */

typedef enum { MG_IS_TENSOR, MG_IS_BOOL, MG_IS_INT, MG_IS_FLOAT } mg_value_kind;
typedef struct {
    mg_value_kind kind;
    mg_tensor *tensor;
    double number;
} mg_value;
#define MG_T(t) ((mg_value){MG_IS_TENSOR, (t), 0})
#define MG_F(x) ((mg_value){MG_IS_FLOAT, NULL, (x)})

/* Broadcasts and promotes types as PyTorch does. Integer tensors on the host may be combined with floating-point ones
 * on any device. */
mg_tensor *mg_map(mg_map_op op, const mg_value *in);
#define MG_MAP(op, ...) mg_map(op, (mg_value[3]){__VA_ARGS__})
/* An integer tensor on the host becomes a floating-point one on the default device. */
mg_tensor *mg_cast(mg_tensor *x, mg_dtype dtype);
mg_tensor *mg_move(mg_tensor *x, mg_device *device);
mg_tensor *mg_clone(mg_tensor *x);

/* ---- reduce.c ---- */

/* Reduces one axis, or every axis if it is negative. A reduced axis stays, with size 1. */
mg_tensor *mg_reduce(mg_reduce_op op, mg_tensor *x, int axis);
/* The int64 indices that sort x along its last axis. Equal elements keep their order. */
mg_tensor *mg_argsort(mg_tensor *x, bool descending);
/* Sums x over the axes along which a tensor of `shape` was broadcast. */
mg_tensor *mg_sum_to(mg_tensor *x, mg_shape shape);
/* total [cols] += the sum of x's rows, in fp32. */
int mg_add_column_sums(mg_tensor *total, const mg_tensor *x);

/* ---- shape.c ---- */

/* A strided selection of a tensor's elements, none of them twice. */
typedef struct {
    mg_shape shape;
    int64_t first, stride[MG_MAX_DIMS];
} mg_strided_view;
mg_strided_view mg_contiguous_view(mg_shape shape);
mg_tensor *mg_read_view(mg_tensor *x, mg_strided_view view);
/* x[view] = value, outside the autograd graph; `value` broadcasts. */
int mg_write_view(mg_tensor *x, mg_strided_view view, mg_tensor *value);

/* One size may be -1. */
mg_tensor *mg_reshape(mg_tensor *x, mg_shape shape);
mg_tensor *mg_permute(mg_tensor *x, const int *axes);
mg_tensor *mg_narrow(mg_tensor *x, int axis, int64_t first, int64_t count);
mg_tensor *mg_expand(mg_tensor *x, mg_shape shape);
mg_tensor *mg_concatenate(mg_tensor *const *parts, int count, int axis);

/* ---- indexing.c ---- */

/* Returns `index` as int32 on the host, after checking that every entry is in [0, end). `what` names an entry in
 * messages. */
mg_tensor *mg_checked_indices(const char *what, mg_tensor *index, int64_t end);
/* Maps checked indices to a shard [first, first + count): subtracts `first`, and gives -1 for those outside. */
mg_tensor *mg_local_indices(mg_tensor *index, int64_t first, int64_t count);
/* table[index] along the first axis, for checked indices; -1 gives zeros. The table's gradient is scaled. */
mg_tensor *mg_take_rows(mg_tensor *table, mg_tensor *index, float grad_scale);
/* The same where no row is taken twice. `inverse` gives each row's position in `index`, or -1. */
mg_tensor *mg_permute_rows(mg_tensor *table, mg_tensor *index, mg_tensor *inverse);
/* A copy of `table`, with rows[i] added to its row index[i], in fp32 and in the order of i. */
mg_tensor *mg_add_rows(mg_tensor *table, mg_tensor *index, mg_tensor *rows);

/* Selects the entries `indices` of a flattened [b, s, ...], as [tokens, ...]. They must be distinct and in range. */
mg_tensor *mg_unpad(mg_tensor *x, mg_tensor *indices);
/* The inverse: scatters [tokens, ...] to those entries of a zero [samples * columns, ...]. */
mg_tensor *mg_repad(mg_tensor *x, mg_tensor *indices, int64_t samples, int64_t columns);

/* ---- matmul.c ---- */

/* c = alpha * op(a) op(b) + bias + (accumulate ? c : 0), outside the autograd graph. Each tensor is seen as a
 * matrix. */
typedef struct {
    const mg_tensor *a, *b, *bias;
    bool trans_a, trans_b, accumulate;
    float alpha;
    const mg_tensor *addend; /* see mg_gemm_args; needs k > 0 */
    float beta;
} mg_gemm_operands;
int mg_gemm(mg_tensor *c, mg_gemm_operands operands);
/* [..., m, k] by [..., k, n]; the leading axes broadcast. */
mg_tensor *mg_matmul(mg_tensor *a, mg_tensor *b);
