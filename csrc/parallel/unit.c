#include "unit.h"

#include <stdlib.h>

enum { ALIGNED_ELEMENTS = MG_ALIGNMENT / 2 };

static void lay_out(mg_unit *unit, mg_tensor *const *parameters, const bool *decays) {
    for (int decaying = 1; decaying >= 0; decaying--) {
        unit->decayed = unit->size;
        for (int i = 0; i < unit->count; i++) {
            if (decays[i] != decaying)
                continue;
            unit->slots[i] = (mg_slot){mg_retain(parameters[i]), unit->size};
            unit->size += mg_round_up(mg_numel(parameters[i]), ALIGNED_ELEMENTS);
        }
    }
}

static mg_tensor *new_buffer(const mg_unit *unit, mg_dtype dtype) {
    return mg_retain(mg_full(mg_device_of(unit->slots[0].parameter), dtype, MG_SHAPE(unit->size), 0));
}

static int move_in(mg_unit *unit, const mg_slot *slot) {
    mg_tensor *parameter = slot->parameter, *home = mg_window(unit->weights, slot->first, parameter->shape);
    mg_tensor *master = mg_window(unit->master, slot->first, parameter->shape);
    mg_tensor *grad = mg_window(unit->grads, slot->first, parameter->shape);
    if (!grad || mg_copy_into(home, parameter) < 0 || mg_copy_into(master, parameter) < 0)
        return -1;
    mg_rehome(parameter, home);
    mg_hold(&parameter->node->grad[0], grad);
    mg_hold(&parameter->node->master, unit->master == unit->weights ? NULL : master);
    return 0;
}

mg_unit *mg_new_unit(mg_tensor *const *parameters, const bool *decays, int count, int moments) {
    for (int i = 0; i < count; i++) {
        if (!mg_leaf_of(parameters[i]))
            return mg_fail(MG_EVALUE, "optimizer: a parameter must be a leaf that requires a gradient");
        if (mg_expect("optimizer", "a parameter", parameters[i], parameters[i]->shape, parameters[0]) < 0)
            return NULL;
    }
    mg_unit *unit = mg_calloc(1, sizeof *unit + (size_t)count * sizeof(mg_slot));
    if (!unit)
        return NULL;
    *unit = (mg_unit){.slots = (mg_slot *)(unit + 1), .count = count};
    lay_out(unit, parameters, decays);
    const mg_dtype dtype = parameters[0]->dtype;
    unit->weights = new_buffer(unit, dtype);
    unit->master = dtype == MG_F32 ? mg_retain(unit->weights) : new_buffer(unit, MG_F32);
    unit->grads = new_buffer(unit, MG_F32);
    bool whole = unit->weights && unit->master && unit->grads;
    for (int i = 0; whole && i < moments; i++)
        whole = (unit->moments[i] = new_buffer(unit, MG_F32)) != NULL;
    for (int i = 0; whole && i < count; i++)
        whole = move_in(unit, &unit->slots[i]) == 0;
    if (whole)
        return unit;
    mg_free_unit(unit);
    return NULL;
}

void mg_free_unit(mg_unit *unit) {
    for (int i = 0; i < unit->count; i++)
        mg_release(unit->slots[i].parameter);
    mg_release(unit->weights);
    mg_release(unit->master);
    mg_release(unit->grads);
    mg_release(unit->moments[0]);
    mg_release(unit->moments[1]);
    free(unit);
}

void mg_forget_gradients(mg_unit *unit) {
    for (int i = 0; i < unit->count; i++)
        if (mg_leaf_of(unit->slots[i].parameter))
            unit->slots[i].parameter->node->stale = true;
}

int mg_settle_gradients(mg_unit *unit) {
    for (int i = 0; i < unit->count; i++) {
        mg_tensor *parameter = unit->slots[i].parameter;
        const mg_node *leaf = mg_leaf_of(parameter);
        if (!leaf || !leaf->grad[0] || leaf->grad[0]->storage != unit->grads->storage)
            return mg_refuse(MG_ESTATE,
                             "optimizer: a parameter of shape %s was frozen, or given to another optimizer, "
                             "after this one was made; make a new one",
                             mg_show(parameter->shape).text);
        if (!mg_leaf_grad(parameter))
            return -1;
    }
    return 0;
}
