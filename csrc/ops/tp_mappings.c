/* Tensor parallelism: crossing into and out of the part of a layer that the ranks split, and the projection fused with
 * the way in. A rank's slice of `rows` rows has ceil(rows / ranks), with zeros past the end. */
#include <inttypes.h>

#include "tp_mappings.h"

static mg_shape with_rows(const mg_tensor *x, int64_t rows) {
    mg_shape shape = x->shape;
    shape.dim[0] = rows;
    return shape;
}

/* Rows [first, first + count) of x, in a tensor of their own. */
static mg_tensor *padded_rows(mg_tensor *x, int64_t first, int64_t count) {
    const int64_t there = mg_min(mg_max(x->shape.dim[0] - first, 0), count), row = mg_shape_numel(with_rows(x, 1));
    mg_tensor *out = mg_empty(mg_device_of(x), x->dtype, with_rows(x, count));
    if (mg_copy_into(mg_flat_view(out, 0, with_rows(x, there)), mg_flat_view(x, first * row, with_rows(x, there))) < 0)
        return NULL;
    return mg_fill(mg_flat_view(out, there * row, with_rows(x, count - there)), 0) < 0 ? NULL : out;
}

/* The result is whole once the request has finished. `rows` is how many a gather yields; negative for all. */
static mg_tensor *start_move(mg_request *request, const mg_group *group, mg_mapping move, mg_tensor *x, int64_t rows) {
    if (!x || move == MG_MAP_IDENTITY)
        return mg_detach(x);
    if (move == MG_MAP_ALL_REDUCE) {
        mg_tensor *sum = mg_is_unique(x) ? x : mg_empty_like(x);
        return mg_comm_start(request, group, MG_ALL_REDUCE_SUM, sum, x, 0) < 0 ? NULL : mg_detach(sum);
    }
    if (!x->shape.ndim)
        return mg_fail(MG_EVALUE, "a tensor without axes has no rows to divide among ranks");
    const int64_t ranks = mg_group_size(group), have = x->shape.dim[0], each = mg_ceil_div(have, ranks);
    if (move == MG_MAP_SCATTER)
        return padded_rows(x, mg_group_rank(group) * each, each);
    mg_tensor *out = mg_empty(mg_device_of(x), x->dtype, with_rows(x, move == MG_MAP_ALL_GATHER ? have * ranks : each));
    if (move == MG_MAP_REDUCE_SCATTER) {
        mg_tensor *in = have % ranks ? padded_rows(x, 0, each * ranks) : x;
        return mg_comm_start(request, group, MG_REDUCE_SCATTER, out, in, 0) < 0 ? NULL : out;
    }
    if (rows >= 0 && mg_ceil_div(rows, ranks) != have)
        return mg_fail(MG_EVALUE, "%" PRId64 " rows are not one of %" PRId64 " slices of %" PRId64 " tokens", have,
                       ranks, rows);
    if (mg_comm_start(request, group, MG_ALL_GATHER, out, x, 0) < 0)
        return NULL;
    return mg_flat_view(out, 0, with_rows(x, rows < 0 ? have * ranks : rows));
}

static mg_tensor *move_now(const mg_group *group, mg_mapping move, mg_tensor *x, int64_t rows) {
    mg_request request = {0};
    mg_tensor *out = start_move(&request, group, move, x, rows);
    return mg_comm_wait(&request) < 0 ? NULL : out;
}

typedef struct {
    const mg_group *group;
    mg_mapping forward, backward;
} crossing_attrs;

static int cross_backward(mg_node *n) {
    const crossing_attrs *attrs = n->attrs;
    return mg_accumulate_grad(n, 0, move_now(attrs->group, attrs->backward, n->grad[0], n->in[0].shape.dim[0]));
}

mg_tensor *mg_apply_mapping(mg_tensor *x, const mg_group *group, mg_mapping forward, mg_mapping backward,
                            int64_t rows) {
    if (!group || !x)
        return x;
    const crossing_attrs attrs = {group, forward, backward};
    return mg_record(move_now(group, forward, x, rows), &(mg_op){"tensor ranks", cross_backward, {x}, MG_ATTRS(attrs)});
}

static crossing_attrs way_in(mg_tensor_parallel tp) {
    return tp.sequence_parallel ? (crossing_attrs){tp.group, MG_MAP_ALL_GATHER, MG_MAP_REDUCE_SCATTER}
                                : (crossing_attrs){tp.group, MG_MAP_IDENTITY, MG_MAP_ALL_REDUCE};
}

mg_tensor *mg_enter_tp_region(mg_tensor *x, mg_tensor_parallel tp, int64_t tokens) {
    return mg_apply_mapping(x, tp.group, way_in(tp).forward, way_in(tp).backward, tokens);
}

mg_tensor *mg_leave_tp_region(mg_tensor *x, mg_tensor_parallel tp) {
    return mg_apply_mapping(x, tp.group, way_in(tp).backward, way_in(tp).forward, -1);
}

typedef struct {
    mg_linear_state state;
    crossing_attrs crossing;
} column_attrs;

/* Overlaps each transfer with a GEMM. */
static int column_backward(mg_node *n) {
    const crossing_attrs *attrs = &((column_attrs *)n->attrs)->crossing;
    mg_request input = {0}, gradient = {0};
    mg_tensor *dy = n->grad[0], *dx = NULL;
    mg_tensor *x = start_move(&input, attrs->group, attrs->forward, mg_linear_input(n), dy->shape.dim[0]);
    if (x && mg_needs_input_grad(n, 0))
        dx = start_move(&gradient, attrs->group, attrs->backward, mg_linear_dgrad(dy, n->saved[1]), -1);
    if (!x || (mg_needs_input_grad(n, 0) && !dx) || mg_comm_wait(&input) < 0 || mg_linear_wgrad(n, dy, x, 1) < 0 ||
        mg_comm_wait(&gradient) < 0)
        return -1;
    return dx ? mg_accumulate_grad(n, 0, dx) : 0;
}

mg_tensor *mg_column_linear(mg_tensor *x, mg_linear_params params, mg_tensor_parallel tp, int64_t tokens) {
    if (!tp.group)
        return mg_linear(x, params);
    const column_attrs attrs = {.crossing = way_in(tp)};
    const mg_op op = {"linear", column_backward, {x, params.weight, params.bias}, {x, params.weight}, MG_ATTRS(attrs)};
    return mg_record_after_norm(
        mg_linear_forward(op.name, move_now(tp.group, attrs.crossing.forward, x, tokens), params), op);
}
