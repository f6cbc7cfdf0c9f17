#include "tp_mappings.h"

#include <inttypes.h>

static mg_shape with_rows(const mg_tensor *x, int64_t rows) {
    mg_shape shape = x->shape;
    shape.dim[0] = rows;
    return shape;
}

/* A copy of the rows [first, first + count) of x, with zeros for those that x does not have. */
static mg_tensor *padded_rows(mg_tensor *x, int64_t first, int64_t count) {
    const int64_t copied = mg_min(mg_max(x->shape.dim[0] - first, 0), count), row = mg_shape_numel(with_rows(x, 1));
    mg_tensor *out = mg_empty(mg_device_of(x), x->dtype, with_rows(x, count));
    if (mg_copy_into(mg_flat_view(out, 0, with_rows(x, copied)), mg_flat_view(x, first * row, with_rows(x, copied))) <
        0)
        return NULL;
    return mg_fill(mg_flat_view(out, copied * row, with_rows(x, count - copied)), 0) < 0 ? NULL : out;
}

static mg_tensor *start_into_new(mg_request *request, const mg_group *group, mg_collective kind, mg_tensor *x,
                                 int64_t out_rows) {
    mg_tensor *out = x ? mg_empty(mg_device_of(x), x->dtype, with_rows(x, out_rows)) : NULL;
    return mg_comm_start(request, group, kind, out, x, 0) < 0 ? NULL : out;
}

/* The result is valid once the request has been waited for. An all-gather keeps `rows` rows, or all if negative. */
static mg_tensor *start_mapping(mg_request *request, const mg_group *group, mg_mapping mapping, mg_tensor *x,
                                int64_t rows) {
    if (!x || mapping == MG_MAPPING_IDENTITY)
        return mg_detach(x);
    if (mapping == MG_MAPPING_ALL_REDUCE) {
        mg_tensor *sum = mg_is_unique(x) ? x : mg_empty_like(x);
        return mg_comm_start(request, group, MG_ALL_REDUCE_SUM, sum, x, 0) < 0 ? NULL : mg_detach(sum);
    }
    if (!x->shape.ndim)
        return mg_fail(MG_EVALUE, "a tensor without axes has no rows to divide among ranks");
    const int64_t ranks = mg_group_size(group), x_rows = x->shape.dim[0], shard_rows = mg_ceil_div(x_rows, ranks);
    if (mapping == MG_MAPPING_SCATTER)
        return padded_rows(x, mg_group_rank(group) * shard_rows, shard_rows);
    if (mapping == MG_MAPPING_REDUCE_SCATTER)
        return start_into_new(request, group, MG_REDUCE_SCATTER,
                              x_rows % ranks ? padded_rows(x, 0, shard_rows * ranks) : x, shard_rows);
    if (mapping == MG_MAPPING_ALL_TO_ALL) {
        if (x_rows % ranks)
            return mg_fail(MG_EVALUE, "all-to-all: got %" PRId64 " rows, expected a multiple of the %" PRId64 " ranks",
                           x_rows, ranks);
        return start_into_new(request, group, MG_ALL_TO_ALL, x, x_rows);
    }
    if (rows >= 0 && mg_ceil_div(rows, ranks) != x_rows)
        return mg_fail(MG_EVALUE, "%" PRId64 " rows are not one of %" PRId64 " shards of %" PRId64 " tokens", x_rows,
                       ranks, rows);
    mg_tensor *gathered = start_into_new(request, group, MG_ALL_GATHER, x, x_rows * ranks);
    return gathered ? mg_flat_view(gathered, 0, with_rows(x, rows < 0 ? x_rows * ranks : rows)) : NULL;
}

static mg_tensor *run_mapping(const mg_group *group, mg_mapping mapping, mg_tensor *x, int64_t rows) {
    mg_request request = {0};
    mg_tensor *out = start_mapping(&request, group, mapping, x, rows);
    return mg_comm_wait(&request) < 0 ? NULL : out;
}

typedef struct {
    const mg_group *group;
    mg_mapping forward, backward;
} mapping_attrs;

static int mapping_backward(mg_node *n) {
    const mapping_attrs *attrs = n->attrs;
    const int64_t rows = n->in[0].shape.dim[0];
    return mg_accumulate_grad(n, 0, run_mapping(attrs->group, attrs->backward, n->grad[0], rows));
}

mg_tensor *mg_apply_mapping(mg_tensor *x, const mg_group *group, mg_mapping forward, mg_mapping backward,
                            int64_t rows) {
    if (!group || !x)
        return x;
    const mapping_attrs attrs = {group, forward, backward};
    return mg_record(run_mapping(group, forward, x, rows),
                     &(mg_op){"collective", mapping_backward, {x}, MG_ATTRS(attrs)});
}

/* The mappings on the way into a tensor-parallel region. On the way out, forward and backward change places. */
static mapping_attrs entry_mappings(mg_tensor_parallel tp) {
    return tp.sequence_parallel ? (mapping_attrs){tp.group, MG_MAPPING_ALL_GATHER, MG_MAPPING_REDUCE_SCATTER}
                                : (mapping_attrs){tp.group, MG_MAPPING_IDENTITY, MG_MAPPING_ALL_REDUCE};
}

mg_tensor *mg_enter_tp_region(mg_tensor *x, mg_tensor_parallel tp, int64_t tokens) {
    return mg_apply_mapping(x, tp.group, entry_mappings(tp).forward, entry_mappings(tp).backward, tokens);
}

mg_tensor *mg_leave_tp_region(mg_tensor *x, mg_tensor_parallel tp) {
    return mg_apply_mapping(x, tp.group, entry_mappings(tp).backward, entry_mappings(tp).forward, -1);
}

typedef struct {
    mg_linear_state state;
    mapping_attrs mappings;
} column_attrs;

/* The all-gather of the input overlaps the GEMM for the input's gradient, and the reduce-scatter or all-reduce of that
 * gradient overlaps the GEMM for the weight's. */
static int column_backward(mg_node *n) {
    const mapping_attrs *attrs = &((column_attrs *)n->attrs)->mappings;
    mg_request input = {0}, gradient = {0};
    mg_tensor *dy = n->grad[0], *dx = NULL;
    mg_tensor *x = NULL;
    if (mg_wgrad_needs_input(n) &&
        !(x = start_mapping(&input, attrs->group, attrs->forward, mg_linear_input(n), dy->shape.dim[0])))
        return -1;
    if (mg_needs_input_grad(n, 0) &&
        !(dx = start_mapping(&gradient, attrs->group, attrs->backward, mg_linear_dgrad(n), -1)))
        return -1;
    if (mg_comm_wait(&input) < 0 || mg_linear_wgrad(n, dy, x, 1) < 0 || mg_comm_wait(&gradient) < 0)
        return -1;
    return dx ? mg_accumulate_grad(n, 0, dx) : 0;
}

mg_tensor *mg_column_linear(mg_tensor *x, mg_linear_params params, mg_tensor_parallel tp, int64_t tokens) {
    if (!tp.group)
        return mg_linear(x, params);
    const column_attrs attrs = {.mappings = entry_mappings(tp)};
    mg_op op = {"linear", column_backward, {x, params.weight, params.bias}, {x, params.weight}, MG_ATTRS(attrs)};
    const mg_tensor *cached = mg_save_linear_input(&op, params);
    mg_tensor *input = tp.sequence_parallel ? run_mapping(tp.group, MG_MAPPING_ALL_GATHER, x, tokens) : x;
    return mg_run_linear(op, input, params, cached);
}
