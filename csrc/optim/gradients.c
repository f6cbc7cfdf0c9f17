/* Data parallelism behind the backward pass. A unit opens when a node reads its weights or feeds its leaves, and closes
 * when the pass comes to another layer. Closing starts the sum over the data ranks; a unit may open again. */
#include "bucket.h"

bool mg_is_last_backward;
static bool in_backward;
static mg_unit *open_units;
static mg_unit *in_flight; /* from stage 2: the one unit whose whole gradient is still being summed */

bool mg_in_backward(void) { return in_backward; }

/* Makes sure that every leaf's part of the whole buffer holds its gradient, or zeros. */
static int settle(mg_unit *unit) {
    for (int i = 0; i < unit->n_slots; i++) {
        mg_tensor *parameter = unit->slots[i].parameter;
        if (parameter->node != unit->slots[i].leaf || parameter->node->bucket != unit)
            return mg_refuse(MG_ESTATE,
                             "optimizer: a parameter of shape %s was frozen, or given to another optimizer, "
                             "after this one was made; make a new one",
                             mg_shape_str(parameter->shape).text);
        if (!mg_leaf_grad(parameter))
            return -1;
    }
    return 0;
}

/* Before the buffer changes, whoever holds one of its gradients gets a copy. */
static int end_aliases(mg_unit *unit) {
    for (int i = 0; i < unit->n_slots; i++)
        if (unit->slots[i].leaf->bucket == unit && mg_release_alias(&unit->slots[i].leaf->grad_alias) < 0)
            return -1;
    return 0;
}

static mg_tensor *own_shard(const mg_unit *unit) {
    return mg_flat_view(unit->grads, unit->shard.first, MG_SHAPE(unit->shard.end - unit->shard.first));
}

static int land(void) {
    mg_unit *unit = in_flight;
    in_flight = NULL;
    if (!unit)
        return 0;
    mg_tensor *sum = mg_scoped(unit->arriving);
    unit->arriving = NULL;
    if (mg_comm_wait(&unit->reducing) < 0 ||
        (unit->has_kept_grads ? mg_add_into : mg_copy_into)(unit->kept_grads, sum) < 0)
        return -1;
    unit->has_kept_grads = true;
    return 0;
}

/* Points the leaves into `grads`, or with NULL, at nothing. */
static int point_leaves(mg_unit *unit, mg_tensor *grads) {
    mg_hold(&unit->grads, grads);
    for (int i = 0; i < unit->n_slots; i++) {
        const mg_slot slot = unit->slots[i];
        mg_tensor *window = mg_flat_view(grads, slot.first, slot.parameter->shape);
        if (grads && !window)
            return -1;
        if (slot.leaf->bucket == unit)
            mg_hold(&slot.leaf->grad[0], window);
    }
    return 0;
}

static void mark_stale(mg_unit *unit) {
    for (int i = 0; i < unit->n_slots; i++)
        unit->slots[i].leaf->stale |= unit->slots[i].leaf->bucket == unit;
}

static int start_sum(mg_unit *unit) {
    if (settle(unit) < 0 || end_aliases(unit) < 0)
        return -1;
    unit->is_reduced = true;
    if (!unit->stage)
        return mg_comm_start(&unit->reducing, unit->data, MG_ALL_REDUCE_SUM, unit->grads, unit->grads, 0);
    mg_tensor *shard = own_shard(unit);
    if (land() < 0 || mg_comm_start(&unit->reducing, unit->data, MG_REDUCE_SCATTER, shard, unit->grads, 0) < 0)
        return -1;
    if (unit->stage == 1)
        return 0;
    unit->arriving = mg_retain(shard);
    in_flight = unit;
    return point_leaves(unit, NULL);
}

/* More gradient comes after the sum began. Each rank keeps its shard of that sum and zeros, so summing again is right.
 */
static int undo_sum(mg_unit *unit) {
    unit->is_reduced = false;
    if (mg_comm_wait(&unit->reducing) < 0 || end_aliases(unit) < 0 ||
        mg_fill(mg_flat_view(unit->grads, 0, MG_SHAPE(unit->shard.first)), 0) < 0)
        return -1;
    return mg_fill(mg_flat_view(unit->grads, unit->shard.end, MG_SHAPE(unit->size - unit->shard.end)), 0);
}

/* A new whole buffer, with zeros only between the parameters: their own parts are stale, and get overwritten. */
static int renew_gradients(mg_unit *unit) {
    mg_tensor *grads = mg_empty(mg_device_of(unit->weights), MG_F32, unit->weights->shape);
    if (!grads || point_leaves(unit, grads) < 0)
        return -1;
    for (int i = -1; i < unit->n_slots; i++) {
        const int64_t gap = i < 0 ? 0 : unit->slots[i].first + mg_numel(unit->slots[i].parameter);
        int64_t end = unit->size;
        for (int next = 0; next < unit->n_slots; next++)
            if (unit->slots[next].first >= gap && mg_numel(unit->slots[next].parameter))
                end = mg_min(end, unit->slots[next].first);
        if (mg_fill(mg_flat_view(grads, gap, MG_SHAPE(end - gap)), 0) < 0)
            return -1;
    }
    mark_stale(unit);
    return 0;
}

static int open_unit(mg_unit *unit) {
    if (unit->is_finished && unit->n_summed)
        return mg_refuse(MG_ESTATE, "backward: the gradients are already summed; call the optimizer's zero_grad");
    unit->is_finished = false;
    if (!unit->data || unit->is_open)
        return 0;
    if (unit->stage >= 2) {
        if (renew_gradients(unit) < 0 || mg_fetch_weights(unit, unit->before) < 0)
            return -1;
    } else if (unit->is_reduced && undo_sum(unit) < 0) {
        return -1;
    }
    if (!unit->is_scattered) {
        unit->is_open = true;
        unit->next_open = open_units;
        open_units = unit;
    }
    return 0;
}

static void unlist(mg_unit *unit) {
    for (mg_unit **link = &open_units; *link; link = &(*link)->next_open) {
        if (*link == unit) {
            *link = unit->next_open;
            break;
        }
    }
    unit->is_open = false;
}

/* The unit behind the node's i-th edge or saved tensor, if any. */
static mg_unit *unit_of(const mg_node *node, int i) {
    if (i < node->n_in)
        return node->in[i].node ? node->in[i].node->bucket : NULL;
    return node->saved[i - node->n_in] ? node->saved[i - node->n_in]->storage->bucket : NULL;
}

static bool reaches_layer(const mg_node *node, int64_t layer) {
    for (int i = 0; node && i < node->n_in + MG_MAX_SAVED; i++)
        if (unit_of(node, i) && unit_of(node, i)->layer == layer)
            return true;
    return false;
}

static int close_those_left_by(const mg_node *node) {
    for (mg_unit *unit = open_units, *next; unit; unit = next) {
        next = unit->next_open;
        if (reaches_layer(node, unit->layer))
            continue;
        unlist(unit);
        if (mg_drop_weights(unit) < 0 || ((unit->stage >= 2 || mg_is_last_backward) && start_sum(unit) < 0))
            return -1;
    }
    return 0;
}

static int before_node(const mg_node *node) {
    in_backward = true;
    for (int i = 0; i < node->n_in + MG_MAX_SAVED; i++) {
        mg_unit *unit = unit_of(node, i);
        if (!unit || unit->is_open)
            continue;
        const mg_scope scope = mg_open_scope();
        int status = unit->is_scattered ? 0 : close_those_left_by(node);
        mg_close_scope(scope); /* what was let go is free before the next unit takes its memory */
        status = status < 0 ? -1 : open_unit(unit);
        mg_close_scope(scope);
        if (status < 0)
            return -1;
    }
    return 0;
}

static int after_backward(int status) {
    in_backward = false;
    return status < 0 || close_those_left_by(NULL) < 0 ? -1 : land();
}

void mg_follow_backward_passes(void) { mg_hooks = (mg_backward_hooks){before_node, after_backward}; }

void mg_stop_following(mg_unit *unit) {
    unlist(unit);
    in_flight = in_flight == unit ? NULL : in_flight;
    mg_hold(&unit->arriving, NULL);
}

int mg_forget_gradients(mg_unit *unit) {
    mg_stop_following(unit);
    unit->is_reduced = unit->is_finished = unit->has_kept_grads = false;
    mark_stale(unit);
    return mg_comm_wait(&unit->reducing) < 0 || (unit->stage >= 2 && point_leaves(unit, NULL) < 0) ? -1 : 0;
}

int mg_expose_gradients(mg_unit *unit, bool clears) {
    if (unit && (unit->stage >= 2 || (unit->stage && unit->is_reduced && !clears)))
        return mg_refuse(MG_ESTATE,
                         "under ZeRO-%d a rank has only a shard of this gradient: use the optimizer's "
                         "read(parameter, \"grad\") and zero_grad()",
                         unit->stage);
    return unit ? mg_comm_wait(&unit->reducing) : 0;
}

int mg_start_summing(mg_unit *unit) {
    if (unit->stage >= 2)
        return 0;
    return !unit->data || unit->is_reduced ? settle(unit) : start_sum(unit);
}

int mg_finish_summing(mg_unit *unit) {
    if (mg_comm_wait(&unit->reducing) < 0 ||
        (unit->stage >= 2 && !unit->has_kept_grads && mg_fill(unit->kept_grads, 0) < 0))
        return -1;
    if (!unit->is_finished && unit->n_summed && end_aliases(unit) < 0)
        return -1;
    for (int i = 0; !unit->is_finished && i < unit->n_summed; i++)
        if (!mg_all_reduce(unit->summed[i].group, mg_kept_part(unit, unit->kept_grads, unit->summed[i])))
            return -1;
    unit->is_finished = unit->has_kept_grads = true;
    return 0;
}
