#include <stdlib.h>

#include "optimizer.h"

void mg_destroy_muon(mg_muon *muon) {
    for (const mg_muon_task *task = muon->tasks; task && task < muon->tasks + muon->n_tasks; task++) {
        for (int i = 0; i < MG_MUON_MAX_PARTS; i++)
            mg_release(task->parts[i].rows);
        mg_release(task->own_rows);
    }
    free(muon->tasks);
    free(muon->iterations);
    *muon = (mg_muon){0};
}

/* ---- Where a task's elements are ---- */

static mg_shape matrix_shape(const mg_muon_task *task) {
    const mg_shape shape = task->slot->parameter->shape;
    return MG_SHAPE(shape.dim[shape.ndim - 2], shape.dim[shape.ndim - 1]);
}

/* It includes the padding after a parameter's last matrix. */
static mg_range range_of(const mg_muon_task *task) {
    const int64_t size = mg_shape_numel(matrix_shape(task)), start = task->slot->offset + task->first * size;
    return (mg_range){start, start + mg_round_up(task->count * size, MG_STATE_BLOCK)};
}

/* The piece of a task that lies in one rank's shard, counted from the task's start. */
static mg_range piece_of(const mg_muon_task *task, int rank) {
    return mg_range_in(range_of(task), mg_shard_range(task->bucket, rank));
}

static int64_t length_of(mg_range range) { return range.end - range.start; }

/* ---- The three parts of an update ---- */

static mg_optimizer_args kernel_args(const mg_step *step, const mg_muon_task *task) {
    return mg_update_args(step, task->bucket, range_of(task), task->slot);
}

/* Updates the momentum of this rank's piece, and writes the iteration's input to u. */
static int update_momentum(const mg_step *step, const mg_muon_task *task, mg_tensor *u) {
    if (!u)
        return -1;
    mg_optimizer_args args = kernel_args(step, task);
    args.master = (mg_state_array){MG_STATE_FP32, mg_data(u)};
    args.model_weights = NULL;
    return mg_launch_update(task->bucket, args);
}

static mg_tensor *orthogonalize_all(const mg_muon *muon, const mg_muon_task *task, const mg_tensor *u) {
    const mg_shape shape = matrix_shape(task);
    const int64_t size = mg_shape_numel(shape);
    if (size == mg_numel(u))
        return mg_orthogonalize(muon, task, mg_flat_view(u, 0, shape));
    mg_tensor *update = mg_full(mg_device_of(u), muon->dtype, u->shape, 0);
    for (int64_t i = 0; update && i < task->count; i++) {
        const mg_scope scope = mg_open_scope();
        mg_tensor *x = mg_orthogonalize(muon, task, mg_flat_view(u, i * size, shape));
        if (mg_copy_into(mg_flat_view(update, i * size, shape), x) < 0)
            update = NULL;
        mg_close_scope(scope);
    }
    return update;
}

static int apply_update(const mg_step *step, const mg_muon_task *task, const mg_tensor *update) {
    if (!update)
        return -1;
    mg_optimizer_args args = kernel_args(step, task);
    args.rule = MG_APPLY_UPDATE;
    args.grad = mg_data(update);
    args.grad_dtype = update->dtype;
    return mg_launch_update(task->bucket, args);
}

/* ---- Rounds ---- */

static int update_unsharded(const mg_step *step, const mg_muon_task *task) {
    mg_tensor *u = mg_empty(mg_device_of(task->bucket->weights), MG_F32, MG_SHAPE(length_of(range_of(task))));
    if (update_momentum(step, task, u) < 0)
        return -1;
    return apply_update(step, task, orthogonalize_all(&step->optimizer->muon, task, u));
}

/* `rows` is [ranks, longest piece], and has each rank's piece of the task at the start of a row. */
static int copy_pieces(const mg_muon_task *task, mg_tensor *whole, mg_tensor *rows, bool to_whole) {
    for (int rank = 0; rank < mg_rows(rows); rank++) {
        const mg_range piece = piece_of(task, rank);
        mg_tensor *in_whole = mg_flat_view(whole, piece.start, MG_SHAPE(length_of(piece)));
        mg_tensor *in_row = mg_flat_view(rows, rank * mg_cols(rows), MG_SHAPE(length_of(piece)));
        if ((to_whole ? mg_copy_into(in_whole, in_row) : mg_copy_into(in_row, in_whole)) < 0)
            return -1;
    }
    return 0;
}

static mg_tensor *all_to_all(const mg_group *group, mg_tensor *rows) {
    return rows ? mg_comm_run(group, MG_ALL_TO_ALL, mg_empty_like(rows), rows, 0) : NULL;
}

static mg_tensor *row_of(const mg_tensor *rows, int rank) {
    return rows ? mg_flat_view(rows, rank * mg_cols(rows), MG_SHAPE(mg_cols(rows))) : NULL;
}

/* Brings this rank the input of the task that it owns, into `u`. That is NULL if it owns none. */
static int collect_pieces(const mg_step *step, const mg_muon_task *tasks, int count, mg_shape exchanged, mg_tensor *u) {
    const mg_group *group = tasks->bucket->replica_group;
    mg_tensor *sent = mg_full(mg_device_of(tasks->bucket->weights), MG_F32, exchanged, 0);
    for (int owner = 0; owner < count; owner++)
        if (update_momentum(step, tasks + owner, row_of(sent, owner)) < 0)
            return -1;
    mg_tensor *received = all_to_all(group, sent);
    return !received ? -1 : u ? copy_pieces(tasks + group->rank, u, received, true) : 0;
}

static int update_round(const mg_step *step, const mg_muon_task *tasks, int count) {
    const mg_group *group = tasks->bucket->replica_group;
    const mg_muon *muon = &step->optimizer->muon;
    const mg_muon_task *own = group->rank < count ? tasks + group->rank : NULL;
    mg_device *device = mg_device_of(tasks->bucket->weights);
    int64_t longest = 0;
    for (const mg_muon_task *task = tasks; task < tasks + count; task++)
        longest = mg_max(longest, mg_min(length_of(range_of(task)), length_of(task->bucket->shard)));
    const mg_shape exchanged = MG_SHAPE(group->size, longest);

    mg_tensor *u = own ? mg_empty(device, MG_F32, MG_SHAPE(length_of(range_of(own)))) : NULL;
    const mg_scope scope = mg_open_scope();
    const int status = own && !u ? -1 : collect_pieces(step, tasks, count, exchanged, u);
    mg_close_scope(scope);
    mg_tensor *update = status == 0 && own ? orthogonalize_all(muon, own, u) : NULL;
    mg_tensor *sent = status < 0 || (own && !update) ? NULL : mg_full(device, muon->dtype, exchanged, 0);
    if (!sent || (own && copy_pieces(own, update, sent, false) < 0))
        return -1;
    const mg_tensor *received = all_to_all(group, sent);
    for (int owner = 0; owner < count; owner++)
        if (apply_update(step, tasks + owner, row_of(received, owner)) < 0)
            return -1;
    return 0;
}

int mg_muon_step(const mg_step *step) {
    const mg_muon *muon = &step->optimizer->muon;
    for (int first = 0, end = 1; first < muon->n_tasks; first = end++) {
        while (end < muon->n_tasks && muon->tasks[end].owner)
            end++;
        const mg_muon_task *tasks = muon->tasks + first;
        const mg_scope scope = mg_open_scope();
        const int status =
            tasks->bucket->zero_stage ? update_round(step, tasks, end - first) : update_unsharded(step, tasks);
        mg_close_scope(scope);
        if (status < 0)
            return -1;
    }
    return 0;
}
