/* Attention under context parallelism. A rank keeps its queries, and an all-to-all brings it the keys and values that
 * they see. So every mask and any number of heads work, and no partial softmaxes are merged.
 *
 * The work runs in stages, each of some GQA groups and one part of the queries. A stage's keys and values travel while
 * the stage before it computes. They are not saved: the backward pass fetches them again, and sends their gradients
 * back during the stage after. The owner adds those in fp32, in the order of the ranks. */
#include "context_attention.h"

#include "csrc/comm/group.h"
#include "csrc/core/split_batch.h"

enum { GROUP_STAGES = 4 }; /* Untuned. More need less memory and hide more of the transfers, but run smaller kernels. */

typedef struct {
    const mg_attention_args *args;
    const mg_key_exchange *exchange;
    const mg_tensor *ranges, *host_ranges;
    mg_device *device;
    int group_stages;
    mg_tensor *counts; /* int64 [parts, 2, ranks]: the lists `sent` and `received` */
    mg_tensor *sums;   /* fp32: the gradients of this rank's keys and values, for one stage's groups */
} job;

typedef struct {
    int number, first_group, groups; /* `number` is the part's */
    mg_query_part part;
    mg_exchange_lists lists; /* on the device */
} stage;

/* An all-to-all in flight. Each of its rows is one token's [groups, qk_size + v_size]. */
typedef struct {
    mg_request request;
    mg_tensor *rows;
} transfer;

static stage stage_of(const job *j, int index) {
    const int number = index % j->exchange->part_count, chunk = index / j->exchange->part_count;
    const int first = j->args->groups * chunk / j->group_stages, end = j->args->groups * (chunk + 1) / j->group_stages;
    return (stage){number, first, end - first, j->exchange->parts[number],
                   mg_exchange_lists_of(j->exchange, number, j->ranges)};
}

/* ---- Moving rows ---- */

static int64_t row_width(const job *j, stage s) { return (int64_t)s.groups * (j->args->qk_size + j->args->v_size); }

static mg_head_view view_from(const job *j, mg_head_view x, int64_t token, int group) {
    x.data = (char *)x.data + (token * x.token + group * x.group) * mg_dtype_size(j->args->dtype);
    return x;
}

/* The keys or the values in the rows of a transfer. */
static mg_head_view view_of_rows(const job *j, const mg_tensor *rows, bool values) {
    const int64_t size = j->args->qk_size + j->args->v_size;
    return (mg_head_view){mg_data_at(rows, values ? j->args->qk_size : 0), mg_cols(rows), size, size};
}

/* Copies between the keys and values of this rank's tokens, or their gradients, and such rows. */
static int copy_keys(const job *j, stage s, mg_tensor *rows, bool into_rows) {
    const mg_attention_args *a = j->args;
    for (int values = 0; rows && values < 2; values++) {
        const mg_head_view sides[2][2] = {{a->dk, a->dv}, {a->k, a->v}};
        const mg_head_view own = view_from(j, sides[into_rows][values], 0, s.first_group);
        const mg_head_view packed = view_of_rows(j, rows, values);
        const mg_operand both[] = {{own.data, 0, a->dtype, {own.token, own.group, 1}},
                                   {packed.data, 0, rows->dtype, {packed.token, packed.group, 1}}};
        const mg_shape shape = MG_SHAPE(a->queries, s.groups, values ? a->v_size : a->qk_size);
        if (mg_launch_map(j->device, MG_COPY, false, shape, both[into_rows], &both[!into_rows]) < 0)
            return -1;
    }
    return rows ? 0 : -1;
}

static mg_tensor *gather_rows(const mg_tensor *table, const int32_t *index, int64_t count) {
    mg_tensor *out = table ? mg_empty(mg_device_of(table), table->dtype, MG_SHAPE(count, mg_cols(table))) : NULL;
    if (!out || !count)
        return out;
    const mg_gather_args args = {count, mg_cols(out) * mg_dtype_size(out->dtype), mg_data(table), index, mg_data(out)};
    return mg_kernels_of(out)->gather_rows(&args) < 0 ? NULL : out;
}

static int start_transfer(const job *j, stage s, transfer *t, mg_tensor *rows, bool back) {
    const int ranks = j->exchange->ranks;
    const int64_t *counts = mg_data_at(j->counts, 2L * s.number * ranks), *sides[] = {counts, counts + ranks};
    if (rows)
        mg_hold(&t->rows, mg_start_all_to_all_rows(&t->request, j->exchange->group, rows, sides[back], sides[!back]));
    return t->rows ? 0 : -1;
}

static mg_tensor *finish_transfer(transfer *t) {
    mg_tensor *rows = mg_scoped(t->rows);
    t->rows = NULL;
    return mg_comm_wait(&t->request) < 0 ? NULL : rows;
}

static int send_keys(const job *j, stage s, transfer *t) {
    const mg_scope scope = mg_open_scope();
    mg_tensor *own = mg_empty(j->device, j->args->dtype, MG_SHAPE(j->args->queries, row_width(j, s)));
    mg_tensor *sent = copy_keys(j, s, own, true) < 0 ? NULL : gather_rows(own, s.lists.token_of_sent, s.part.sent);
    const int status = start_transfer(j, s, t, sent, false);
    mg_close_scope(scope);
    return status;
}

static mg_tensor *receive_keys(stage s, transfer *t) {
    const mg_scope scope = mg_open_scope();
    mg_tensor *keys = mg_retain(gather_rows(finish_transfer(t), s.lists.row_of_key, s.part.keys));
    mg_close_scope(scope);
    return keys ? mg_scoped(keys) : NULL;
}

static int receive_gradients(job *j, stage s, transfer *t) {
    const mg_tensor *rows = finish_transfer(t);
    if (rows && !s.number)
        mg_hold(&j->sums, mg_full(j->device, MG_F32, MG_SHAPE(j->args->queries, row_width(j, s)), 0));
    if (!rows || !j->sums)
        return -1;
    const mg_scatter_args args = {rows->dtype,    j->args->queries, mg_cols(rows),
                                  s.lists.target, s.lists.begin,    s.lists.order,
                                  mg_data(rows),  mg_data(j->sums), 1};
    if (s.part.sent && j->device->kernels->scatter_add_rows(&args) < 0)
        return -1;
    return s.number + 1 < j->exchange->part_count ? 0 : copy_keys(j, s, j->sums, false);
}

/* ---- One stage's kernel ---- */

static mg_key_ranges key_ranges_of(mg_exchange_lists l) { return (mg_key_ranges){l.lo, l.hi, l.query_lo, l.query_hi}; }

static mg_attention_args stage_args(const job *j, stage s, const mg_tensor *keys) {
    mg_attention_args a = *j->args;
    const int first_head = s.first_group * a.heads_per_group;
    a.lse += s.part.first * a.groups * a.heads_per_group + first_head * s.part.queries;
    a.first_head += first_head;
    a.queries = (int)s.part.queries;
    a.keys = (int)s.part.keys;
    a.groups = s.groups;
    a.ranges = key_ranges_of(s.lists);
    a.host_ranges = key_ranges_of(mg_exchange_lists_of(j->exchange, s.number, j->host_ranges));
    a.dropout.coords += a.dropout.coords ? s.part.first : 0;
    a.dropout.key_columns = s.lists.columns;
    a.q = view_from(j, a.q, s.part.first, s.first_group);
    a.k = view_of_rows(j, keys, false);
    a.v = view_of_rows(j, keys, true);
    a.rotary_axes = 0;
    return a;
}

/* The kernels take only a dense output. This is a stage's share of the whole one, or of its gradient. */
static mg_operand output_share(const job *j, stage s, const void *output) {
    const mg_attention_args *a = j->args;
    const int64_t group = (int64_t)a->heads_per_group * a->v_size;
    const mg_head_view all = {(void *)output, a->groups * group, group};
    return (mg_operand){view_from(j, all, s.part.first, s.first_group).data, 0, a->dtype, {all.token, 1}};
}

static mg_tensor *new_output(const job *j, stage s) {
    const int64_t width = (int64_t)s.groups * j->args->heads_per_group * j->args->v_size;
    return mg_empty(j->device, j->args->dtype, MG_SHAPE(s.part.queries, width));
}

static void *dense_share(const job *j, stage s, const void *output) {
    const mg_operand share = output_share(j, s, output);
    if (s.groups == j->args->groups)
        return share.data;
    const mg_tensor *copy = new_output(j, s);
    if (!copy || mg_launch_map(j->device, MG_COPY, false, copy->shape, mg_operand_of(copy, copy->shape), &share) < 0)
        return NULL;
    return mg_data(copy);
}

static int forward_stage(const job *j, stage s, const mg_tensor *keys) {
    if (!s.part.queries)
        return 0;
    mg_attention_args a = stage_args(j, s, keys);
    const mg_operand share = output_share(j, s, a.out);
    if (s.groups == j->args->groups) {
        a.out = share.data;
        return j->device->kernels->attention_forward(&a);
    }
    const mg_tensor *out = new_output(j, s);
    if (!(a.out = mg_data(out)) || j->device->kernels->attention_forward(&a) < 0)
        return -1;
    const mg_operand result = mg_operand_of(out, out->shape);
    return mg_launch_map(j->device, MG_COPY, false, out->shape, share, &result);
}

/* Returns the gradient of `keys`. */
static mg_tensor *backward_stage(const job *j, stage s, const mg_tensor *keys) {
    mg_tensor *grad = mg_empty_like(keys);
    if (!grad || !s.part.queries)
        return grad;
    mg_attention_args a = stage_args(j, s, keys);
    a.dq = view_from(j, a.dq, s.part.first, s.first_group);
    a.dk = view_of_rows(j, grad, false);
    a.dv = view_of_rows(j, grad, true);
    const mg_scope scope = mg_open_scope();
    if (!(a.out = dense_share(j, s, a.out)) || !(a.d_out = dense_share(j, s, a.d_out)) ||
        j->device->kernels->attention_backward(&a) < 0)
        grad = NULL;
    mg_close_scope(scope);
    return grad;
}

/* ---- The stages in turn ---- */

static int run_stage(job *j, int index, int stages, bool backward, transfer *incoming, transfer *gradients) {
    const stage s = stage_of(j, index);
    const mg_tensor *keys = receive_keys(s, incoming);
    if (!keys || (index + 1 < stages && send_keys(j, stage_of(j, index + 1), incoming) < 0))
        return -1;
    if (!backward)
        return forward_stage(j, s, keys);
    const mg_tensor *grad = backward_stage(j, s, keys);
    if (!grad || (index && receive_gradients(j, stage_of(j, index - 1), gradients) < 0) ||
        start_transfer(j, s, gradients, gather_rows(grad, s.lists.key_of_row, s.part.keys), true) < 0)
        return -1;
    return index + 1 < stages ? 0 : receive_gradients(j, s, gradients);
}

static mg_tensor *list_counts(const mg_key_exchange *exchange, const mg_tensor *host_ranges) {
    const int ranks = exchange->ranks;
    mg_tensor *counts = mg_empty(&mg_cpu, MG_I64, MG_SHAPE(exchange->part_count, 2, ranks));
    for (int part = 0; counts && part < exchange->part_count; part++) {
        const mg_exchange_lists lists = mg_exchange_lists_of(exchange, part, host_ranges);
        int64_t *sent = mg_data_at(counts, 2L * part * ranks), *received = sent + ranks;
        for (int rank = 0; rank < ranks; rank++) {
            sent[rank] = lists.sent[rank];
            received[rank] = lists.received[rank];
        }
    }
    return counts;
}

int mg_run_attention(const mg_attention_args *args, bool backward, const mg_key_exchange *exchange,
                     const mg_tensor *ranges, const mg_tensor *host_ranges) {
    const mg_kernels *kernels = mg_kernels_of(ranges);
    if (!exchange->group)
        return args->queries ? (backward ? kernels->attention_backward : kernels->attention_forward)(args) : 0;
    job j = {args,
             exchange,
             ranges,
             host_ranges,
             mg_device_of(ranges),
             (int)mg_min(args->groups, GROUP_STAGES),
             list_counts(exchange, host_ranges)};
    transfer incoming = {0}, gradients = {0};
    const int stages = j.group_stages * exchange->part_count;
    int status = j.counts ? send_keys(&j, stage_of(&j, 0), &incoming) : -1;
    for (int index = 0; status == 0 && index < stages; index++) {
        const mg_scope scope = mg_open_scope();
        status = run_stage(&j, index, stages, backward, &incoming, &gradients);
        mg_close_scope(scope);
    }
    mg_release(incoming.rows);
    mg_release(gradients.rows);
    mg_release(j.sums);
    for (int axis = 0; status == 0 && args->queries && axis < args->rotary_axes; axis++)
        status = kernels->rotary(&args->rotary[axis]);
    return status;
}
