/* Dispatch and combine are each other's gradient. They use the experts' kernels, with a rank in an expert's place. */
#include "dispatch.h"

#include <inttypes.h>

#include "tensor_ops.h"

mg_tensor *mg_sort_by_rank(mg_tensor *destinations, mg_dispatch_plan *plan) {
    if (!destinations)
        return NULL;
    const int64_t slots = mg_numel(destinations), ranks = mg_cols(destinations);
    if (destinations->dtype != MG_I32 || destinations->shape.ndim != 2 || !ranks || slots > INT32_MAX / 2)
        return mg_fail(MG_EVALUE, "dispatch: got destinations of %s %s, expected under 2^30 of int32 [tokens, ranks]",
                       mg_dtype_name(destinations->dtype), mg_shape_str(destinations->shape).text);
    mg_device *device = mg_device_of(destinations);
    mg_tensor *offsets = mg_full(device, MG_I32, MG_SHAPE(ranks + 1), 0);
    mg_tensor *unused = mg_full(device, MG_F32, MG_SHAPE(3, slots), 0); /* the slots' weights, and two outputs */
    plan->rows = mg_empty_like(destinations);
    plan->tokens = mg_empty(device, MG_I32, MG_SHAPE(slots));
    if (!offsets || !unused || !plan->rows || !plan->tokens)
        return NULL;
    if (!slots)
        return offsets;
    const mg_expert_sort_args args = {.rows = {.tokens = mg_rows(destinations),
                                               .top_k = (int)ranks,
                                               .experts = (int)ranks,
                                               .capacity = slots,
                                               .offsets = mg_data(offsets),
                                               .row = mg_data(plan->rows),
                                               .token = mg_data(plan->tokens),
                                               .expert = mg_data_at(unused, slots),
                                               .weight = mg_data_at(unused, 2 * slots)},
                                      .ids = mg_data(destinations),
                                      .weights = mg_data(unused)};
    return device->kernels->sort_by_expert(&args) < 0 ? NULL : offsets;
}

enum { SENT, RECEIVED };

static const int64_t *counts_of(const mg_dispatch_plan *plan, int side) {
    return mg_data_at(plan->counts, (int64_t)side * plan->group->size);
}

static int64_t total_of(const mg_dispatch_plan *plan, int side) {
    return mg_total_count(counts_of(plan, side), plan->group->size);
}

static mg_tensor *dispatch(mg_tensor *x, const mg_dispatch_plan *plan) {
    mg_tensor *rows = mg_empty(mg_device_of(x), x->dtype, MG_SHAPE(total_of(plan, SENT), mg_cols(x)));
    if (!rows)
        return NULL;
    const mg_gather_args args = {mg_rows(rows), mg_cols(x) * mg_dtype_size(x->dtype), mg_data(x), mg_data(plan->tokens),
                                 mg_data(rows)};
    if (mg_numel(rows) && mg_kernels_of(x)->gather_rows(&args) < 0)
        return NULL;
    return mg_all_to_all_rows(plan->group, rows, counts_of(plan, SENT), counts_of(plan, RECEIVED));
}

static mg_tensor *combine(mg_tensor *y, const mg_dispatch_plan *plan) {
    const mg_tensor *rows = mg_all_to_all_rows(plan->group, y, counts_of(plan, RECEIVED), counts_of(plan, SENT));
    const int64_t tokens = mg_rows(plan->rows);
    mg_tensor *sums = rows ? mg_empty(mg_device_of(y), y->dtype, MG_SHAPE(tokens, mg_cols(y))) : NULL;
    if (!sums || !mg_numel(sums))
        return sums;
    const int ranks = plan->group->size;
    const mg_combine_args args = {
        .dtype = y->dtype,
        .rows = {.tokens = tokens, .top_k = ranks, .experts = ranks, .row = mg_data(plan->rows)},
        .cols = mg_cols(y),
        .in = mg_data(rows),
        .y = mg_data(sums)};
    return mg_kernels_of(y)->combine_forward(&args) < 0 ? NULL : sums;
}

typedef struct {
    const mg_group *group;
} exchange_attrs;

static mg_dispatch_plan saved_plan(const mg_node *n) {
    return (mg_dispatch_plan){((exchange_attrs *)n->attrs)->group, n->saved[0], n->saved[1], n->saved[2]};
}

static int dispatch_backward(mg_node *n) {
    const mg_dispatch_plan plan = saved_plan(n);
    return mg_accumulate_grad(n, 0, combine(n->grad[0], &plan));
}

static int combine_backward(mg_node *n) {
    const mg_dispatch_plan plan = saved_plan(n);
    return mg_accumulate_grad(n, 0, dispatch(n->grad[0], &plan));
}

static int check_plan(const char *op, const mg_tensor *x, const mg_dispatch_plan *plan) {
    if (!plan->rows || !plan->tokens || !plan->counts || mg_expect_float(op, "the input", x) < 0)
        return -1;
    const int64_t ranks = mg_group_size(plan->group), tokens = mg_rows(plan->rows);
    bool fits = plan->group && plan->counts->dtype == MG_I64 && mg_device_of(plan->counts) == &mg_cpu &&
                mg_numel(plan->counts) == 2 * ranks && plan->rows->dtype == MG_I32 &&
                mg_device_of(plan->rows) == mg_device_of(x);
    for (int i = 0; fits && i < 2 * ranks; i++)
        fits = counts_of(plan, SENT)[i] >= 0 && counts_of(plan, SENT)[i] <= (i < ranks ? tokens : INT32_MAX);
    if (!fits)
        return mg_refuse(MG_EVALUE, "%s: the plan is not one for %" PRId64 " ranks on %s", op, ranks,
                         mg_device_of(x)->name);
    return mg_expect(op, "the plan's rows", plan->rows, MG_SHAPE(tokens, ranks), plan->rows) < 0
               ? -1
               : mg_expect(op, "the plan's tokens", plan->tokens, MG_SHAPE(tokens * ranks), plan->rows);
}

static mg_tensor *run(bool combines, mg_tensor *x, const mg_dispatch_plan *plan) {
    const char *name = combines ? "combine" : "dispatch";
    if (!x || check_plan(name, x, plan) < 0)
        return NULL;
    const int64_t rows = combines ? total_of(plan, RECEIVED) : mg_rows(plan->rows);
    if (mg_expect(name, "the input", x, MG_SHAPE(rows, mg_max(mg_cols(x), 1)), x) < 0)
        return NULL;
    const exchange_attrs attrs = {plan->group};
    const mg_op op = {name,
                      combines ? combine_backward : dispatch_backward,
                      {x},
                      {plan->rows, plan->tokens, plan->counts},
                      MG_ATTRS(attrs)};
    return mg_record(combines ? combine(x, plan) : dispatch(x, plan), &op);
}

mg_tensor *mg_dispatch(mg_tensor *x, const mg_dispatch_plan *plan) { return run(false, x, plan); }
mg_tensor *mg_combine(mg_tensor *y, const mg_dispatch_plan *plan) { return run(true, y, plan); }
