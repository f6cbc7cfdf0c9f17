/* The Newton-Schulz iteration X <- aX + (bA + cA^2) X, with A = X X^T, which brings X's singular values near 1. */
#include "csrc/ops/tensor_ops.h"
#include "optimizer.h"

/* beta * addend + the product, rounded once. */
static mg_tensor *add_product(double beta, mg_tensor *addend, mg_gemm_operands product) {
    if (!addend)
        return NULL;
    if (mg_kernels_of(addend)->has_fusions) {
        mg_tensor *sum = mg_empty_like(addend);
        product.addend = addend;
        product.beta = (float)beta;
        return mg_gemm(sum, product) < 0 ? NULL : sum;
    }
    mg_tensor *sum = MG_MAP(MG_MUL, MG_T(mg_as_dtype(addend, MG_F32)), MG_F(beta));
    product.accumulate = true;
    return mg_gemm(sum, product) < 0 ? NULL : mg_as_dtype(sum, addend->dtype);
}

/* A is the smaller of X X^T and X^T X, which give the same result. If `group` splits the rows, only X^T X is a sum over
 * its ranks. */
static mg_tensor *iterate(mg_tensor *x, mg_ns_coefficients k, double scale, const mg_group *group) {
    const bool is_tall = group || mg_rows(x) > mg_cols(x);
    const int64_t side = is_tall ? mg_cols(x) : mg_rows(x);
    mg_tensor *gram = mg_empty(mg_device_of(x), group ? MG_F32 : x->dtype, MG_SHAPE(side, side));
    if (mg_gemm(gram, (mg_gemm_operands){x, x, .trans_a = is_tall, .trans_b = !is_tall, .alpha = 1}) < 0)
        return NULL;
    gram = mg_as_dtype(mg_all_reduce(group, gram), x->dtype);
    const mg_tensor *b = add_product(k.b, gram, (mg_gemm_operands){gram, gram, .alpha = (float)k.c});
    return add_product(scale * k.a, x, (mg_gemm_operands){is_tall ? x : b, is_tall ? b : x, .alpha = (float)scale});
}

/* Closes the scope, and moves t to the one around it. */
static mg_tensor *keep_only(mg_tensor *t, mg_scope scope) {
    mg_retain(t);
    mg_close_scope(scope);
    return t ? mg_scoped(t) : NULL;
}

static mg_tensor *newton_schulz(const mg_muon *muon, mg_tensor *u, double scale, const mg_group *group) {
    const mg_scope scope = mg_open_scope();
    mg_tensor *squares = u ? mg_full(mg_device_of(u), MG_F32, MG_SCALAR_SHAPE, 0) : NULL;
    if (!squares || mg_add_squares(squares, u) < 0)
        return NULL;
    mg_tensor *norm = MG_MAP(MG_MAXIMUM, MG_T(MG_MAP(MG_SQRT, MG_T(mg_all_reduce(group, squares)))), MG_F(1e-7));
    mg_tensor *x = keep_only(mg_as_dtype(MG_MAP(MG_DIV, MG_T(u), MG_T(norm)), muon->dtype), scope);
    for (int i = 0; x && i < muon->n_iterations; i++)
        x = keep_only(iterate(x, muon->iterations[i], i == muon->n_iterations - 1 ? scale : 1, group), scope);
    return x;
}

static mg_tensor *transposed_if(bool transposes, mg_tensor *x) { return transposes ? mg_permute(x, (int[]){1, 0}) : x; }

static mg_tensor *take_rows(mg_tensor *x, mg_tensor *rows) { return rows ? mg_take_rows(x, rows, 1) : x; }

mg_tensor *mg_orthogonalize(const mg_muon *muon, const mg_muon_task *task, mg_tensor *u) {
    if (!(u = transposed_if(task->transposes, u)))
        return NULL;
    const int64_t rows = mg_rows(u);
    const mg_group *group = task->gather_group;
    if (group) {
        mg_tensor *whole = mg_empty(mg_device_of(u), MG_F32, MG_SHAPE(group->size * rows, mg_cols(u)));
        u = mg_comm_run(group, MG_ALL_GATHER, whole, u, 0);
    }
    mg_tensor *parts[MG_MUON_MAX_PARTS] = {0};
    for (int i = 0; i < task->n_parts; i++)
        if (!(parts[i] =
                  newton_schulz(muon, take_rows(u, task->parts[i].rows), task->parts[i].scale, task->reduce_group)))
            return NULL;
    mg_tensor *x = task->n_parts == 1 ? parts[0] : mg_concatenate(parts, task->n_parts, 0);
    x = task->own_rows ? take_rows(x, task->own_rows) : mg_narrow(x, 0, mg_group_rank(group) * rows, rows);
    return transposed_if(task->transposes, x);
}
