#include "bucket.h"

#include <inttypes.h>
#include <stdlib.h>

#include "csrc/ops/tensor_ops.h"

static mg_span overlap(mg_span a, mg_span b) {
    const int64_t first = mg_min(mg_max(a.first, b.first), b.end);
    return (mg_span){first, mg_max(mg_min(a.end, b.end), first)};
}

/* The part of `span` that lies in t, which covers `covered`. */
static mg_tensor *part_of(const mg_tensor *t, mg_span covered, mg_span span) {
    span = overlap(span, covered);
    return mg_flat_view(t, span.first - covered.first, MG_SHAPE(span.end - span.first));
}

mg_tensor *mg_kept_part(const mg_unit *unit, const mg_tensor *kept, mg_span span) {
    return part_of(kept, unit->kept, span);
}

static mg_span span_of(const mg_slot *slot) { return (mg_span){slot->first, slot->first + mg_numel(slot->parameter)}; }

static mg_span shard_of(const mg_unit *unit, int rank) {
    const int64_t each = unit->size / mg_group_size(unit->data);
    return (mg_span){rank * each, (rank + 1) * each};
}

static bool fits(const mg_unit *unit, mg_span span) {
    return span.first >= 0 && span.first % 8 == 0 && span.first <= span.end && span.end <= unit->size;
}

static bool brings_gradient(const mg_node *leaf) { return !leaf->bucket && leaf->grad[0] && !leaf->stale; }

static int check_layout(const mg_unit *unit) {
    bool valid = unit->n_slots > 0 && unit->stage >= 0 && unit->stage <= 3 &&
                 fits(unit, (mg_span){unit->decayed, unit->size}) &&
                 unit->size % (8L * mg_group_size(unit->data)) == 0 && (unit->data || !unit->stage);
    for (int i = 0; i < unit->n_counted; i++)
        valid &= fits(unit, unit->counted[i]);
    for (int i = 0; i < unit->n_slots; i++) {
        mg_tensor *parameter = unit->slots[i].parameter;
        if (!mg_leaf_of(parameter))
            return mg_refuse(MG_EVALUE, "optimizer: a parameter must be a leaf that requires a gradient");
        if (unit->stage >= 2 && brings_gradient(parameter->node))
            return mg_refuse(MG_ESTATE,
                             "optimizer: ZeRO-%d cannot take over a gradient from before it was made; call "
                             "the model's zero_grad first",
                             unit->stage);
        if (mg_expect("optimizer", "a parameter", parameter, parameter->shape, unit->slots[0].parameter) < 0)
            return -1;
        valid &= fits(unit, span_of(&unit->slots[i]));
    }
    return valid ? 0 : mg_refuse(MG_EVALUE, "optimizer: the layout of a unit of %" PRId64 " is broken", unit->size);
}

static mg_tensor *zeros(const mg_unit *unit, mg_dtype dtype, mg_span span) {
    return mg_full(mg_device_of(unit->slots[0].parameter), dtype, MG_SHAPE(span.end - span.first), 0);
}

static int make_buffers(mg_unit *unit, int moments) {
    const mg_span all = {0, unit->size};
    const mg_dtype dtype = unit->slots[0].parameter->dtype;
    mg_hold(&unit->weights, zeros(unit, dtype, all));
    for (int i = 0; i < unit->n_slots; i++) {
        mg_tensor *parameter = unit->slots[i].parameter;
        if (mg_copy_into(mg_flat_view(unit->weights, unit->slots[i].first, parameter->shape), parameter) < 0)
            return -1;
    }
    mg_tensor *kept = part_of(unit->weights, all, unit->kept);
    mg_hold(&unit->kept_weights, unit->stage == 3 ? mg_copy_as(kept, dtype) : kept);
    mg_hold(&unit->master, mg_as_dtype(unit->kept_weights, MG_F32));
    if (unit->stage < 2)
        mg_hold(&unit->grads, zeros(unit, MG_F32, all));
    mg_hold(&unit->kept_grads,
            unit->stage < 2 ? part_of(unit->grads, all, unit->kept) : zeros(unit, MG_F32, unit->kept));
    for (int i = 0; i < moments; i++)
        mg_hold(&unit->moments[i], zeros(unit, MG_F32, unit->kept));
    return unit->master && unit->kept_grads && unit->moments[0] && unit->moments[moments - 1] ? 0 : -1;
}

int mg_fill_unit(mg_unit *unit, int moments) {
    if (check_layout(unit) < 0)
        return -1;
    unit->shard = shard_of(unit, mg_group_rank(unit->data));
    unit->kept = unit->stage ? unit->shard : (mg_span){0, unit->size};
    if (make_buffers(unit, moments) < 0)
        return -1;
    for (int i = 0; i < unit->n_slots; i++) {
        const mg_slot slot = unit->slots[i];
        mg_tensor *home = mg_flat_view(unit->weights, slot.first, slot.parameter->shape);
        mg_tensor *grad = mg_flat_view(unit->grads, slot.first, slot.parameter->shape);
        if (!home || (unit->grads && !grad))
            return -1;
        mg_node *leaf = slot.parameter->node;
        if (mg_release_alias(&leaf->grad_alias) < 0 || (brings_gradient(leaf) && mg_copy_into(grad, leaf->grad[0]) < 0))
            return -1;
        mg_set_storage(slot.parameter, home);
        unit->slots[i].leaf = leaf;
        leaf->stale = !brings_gradient(leaf);
        leaf->refs++;
        leaf->bucket = unit;
        mg_hold(&leaf->grad[0], grad);
    }
    if (unit->data || unit->n_summed)
        mg_follow_backward_passes();
    unit->weights->storage->bucket = unit;
    return mg_drop_weights(unit);
}

void mg_clear_unit(mg_unit *unit) {
    mg_stop_following(unit);
    if (unit->weights)
        unit->weights->storage->bucket = NULL;
    for (const mg_slot *slot = unit->slots; slot < unit->slots + unit->n_slots; slot++) {
        if (slot->leaf && slot->leaf->bucket == unit)
            slot->leaf->bucket = NULL;
        mg_release_node(slot->leaf);
        mg_release(slot->parameter);
    }
    mg_tensor *held[] = {unit->weights, unit->grads,      unit->kept_weights, unit->kept_grads,
                         unit->master,  unit->moments[0], unit->moments[1]};
    for (size_t i = 0; i < sizeof held / sizeof(mg_tensor *); i++)
        mg_release(held[i]);
    if (unit->before)
        unit->before->after = NULL;
    if (unit->after)
        unit->after->before = NULL;
    free(unit->slots);
    free(unit->counted);
    free(unit->summed);
    *unit = (mg_unit){0};
}

void mg_unfreeze_in_unit(mg_tensor *t) {
    const mg_unit *unit = t->storage->bucket;
    for (int i = 0; unit && !t->node && i < unit->n_slots; i++)
        if (unit->slots[i].parameter == t)
            mg_attach(t, unit->slots[i].leaf, 0);
}

/* A master value that still rounds to its weight keeps its finer bits. */
int mg_refresh_master(mg_unit *unit) {
    if (unit->version == unit->weights->storage->version)
        return 0;
    mg_tensor *kept = unit->kept_weights, *master = unit->master;
    if (unit->stage == 3 && mg_copy_into(kept, part_of(unit->weights, (mg_span){0, unit->size}, unit->kept)) < 0)
        return -1;
    if (master != kept) {
        mg_tensor *unchanged = MG_MAP(MG_EQ, MG_T(mg_copy_as(master, kept->dtype)), MG_T(kept));
        if (mg_copy_into(master, MG_MAP(MG_WHERE, MG_T(unchanged), MG_T(master), MG_T(kept))) < 0)
            return -1;
    }
    unit->version = unit->weights->storage->version;
    return 0;
}

mg_tensor *mg_read_slot(const mg_unit *unit, const mg_tensor *kept, int slot) {
    const mg_span span = span_of(&unit->slots[slot]);
    const mg_shape shape = unit->slots[slot].parameter->shape;
    if (!unit->stage)
        return mg_flat_view(kept, span.first, shape);
    mg_tensor *out = mg_empty(mg_device_of(kept), kept->dtype, shape);
    if (mg_copy_into(part_of(out, span, unit->kept), mg_kept_part(unit, kept, span)) < 0)
        return NULL;
    for (int rank = 0; rank < mg_group_size(unit->data); rank++) {
        mg_tensor *part = part_of(out, span, shard_of(unit, rank));
        if (!mg_comm_run(unit->data, MG_BROADCAST, part, part, rank))
            return NULL;
    }
    return out;
}

int mg_write_slot(const mg_unit *unit, mg_tensor *kept, int slot, mg_tensor *values) {
    const mg_span span = span_of(&unit->slots[slot]);
    if (mg_expect("optimizer", "the state", values, unit->slots[slot].parameter->shape, values) < 0)
        return -1;
    return mg_copy_into(mg_kept_part(unit, kept, span), part_of(values, span, unit->kept));
}

int mg_start_gathering(mg_unit *unit) {
    if (mg_alloc_storage(unit->weights) < 0)
        return -1;
    return mg_comm_start(&unit->gathering, unit->data, MG_ALL_GATHER, unit->weights, unit->kept_weights, 0);
}

static int start_if_absent(mg_unit *unit) {
    return unit && unit->stage == 3 && !mg_has_memory(unit->weights) ? mg_start_gathering(unit) : 0;
}

int mg_fetch_weights(mg_unit *unit, mg_unit *next) {
    return start_if_absent(unit) < 0 || start_if_absent(next) < 0 ? -1 : mg_comm_wait(&unit->gathering);
}

int mg_drop_weights(mg_unit *unit) {
    if (unit->stage < 3 || unit->users)
        return 0;
    if (mg_comm_wait(&unit->gathering) < 0 || mg_refresh_master(unit) < 0)
        return -1;
    mg_free_storage(unit->weights);
    return 0;
}
