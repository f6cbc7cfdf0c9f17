#include "aliases.h"

#include <stdlib.h>

mg_tensor *mg_save(mg_tensor *t, uint64_t *version) {
    mg_tensor *saved = t && (t->storage->is_exported || mg_is_alias(t)) ? mg_copy_as(t, t->dtype) : mg_detach(t);
    if (!saved)
        return NULL;
    saved->is_saved = true;
    saved->storage->saves++;
    *version = saved->storage->version;
    return saved;
}

int mg_check_saved(const char *op, mg_tensor *saved, uint64_t version) {
    const mg_tensor *copy = saved->storage->pre_export_copy;
    if (copy)
        mg_set_storage(saved, &(mg_tensor){.storage = copy->storage, .offset = saved->offset});
    if (saved->storage->version != version)
        return mg_refuse(MG_ESTATE, "backward: a tensor that %s saved has been changed in place", op);
    return 0;
}

int mg_mark_exported(mg_tensor *t) {
    if (!t)
        return -1;
    mg_storage *storage = t->storage;
    if (storage->saves && !storage->is_exported) {
        mg_tensor all = {.dtype = t->dtype, .shape = MG_SHAPE(storage->elements), .storage = storage};
        if (!(storage->pre_export_copy = mg_retain(mg_copy_as(&all, t->dtype))))
            return -1;
        storage->pre_export_copy->storage->version = storage->version;
    }
    storage->is_exported = true;
    return 0;
}

typedef struct {
    mg_block block; /* first, so that the storage's pointer to it is a pointer to this struct */
    mg_tensor *target;
} alias_block;

static void drop_alias(mg_block *block) {
    mg_release(((alias_block *)block)->target);
    free(block);
}

mg_tensor *mg_new_alias(mg_tensor *t) {
    alias_block *alias = t ? mg_calloc(1, sizeof *alias) : NULL;
    if (!alias)
        return NULL;
    *alias = (alias_block){{mg_data(t)}, mg_retain(t)};
    return mg_from_blob(mg_device_of(t), t->dtype, t->shape, &alias->block, drop_alias);
}

bool mg_is_alias(const mg_tensor *t) { return t->storage->deleter == drop_alias; }

int mg_release_alias(mg_tensor **alias) {
    if (*alias && (*alias)->storage->refs > 1) {
        alias_block *block = (alias_block *)(*alias)->storage->block;
        mg_tensor *copy = mg_copy_as(block->target, block->target->dtype);
        if (!copy)
            return -1;
        mg_hold(&block->target, copy);
        block->block.data = mg_data(copy);
    }
    mg_hold(alias, NULL);
    return 0;
}
