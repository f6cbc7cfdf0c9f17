#include "activation_cache.h"

bool mg_activation_cache_enabled = true;
static mg_cached_activation *newest;

/* Only a backward pass shows how much a step needs, so nothing is kept before the first. A quarter of the card stays
 * free for the driver, NCCL, cuBLASLt and the gaps between blocks. */
static bool has_run_backward;

static bool can_keep(const mg_device *device, size_t bytes) {
    const mg_allocator *allocator = &device->allocator;
    const size_t memory = device->kernels->memory_bytes, room = allocator->limit ? allocator->limit : memory;
    return memory && mg_activation_cache_enabled && has_run_backward &&
           allocator->peak_needed + allocator->optional + bytes <= room / 4 * 3;
}

static void drop_all(void) {
    while (newest)
        mg_drop_cached(newest);
}

void mg_cache_activation(mg_cached_activation *kept, const mg_tensor *t) {
    if (!mg_bytes(t) || !can_keep(mg_device_of(t), mg_bytes(t)) || !(kept->tensor = mg_retain(mg_detach(t))))
        return;
    *kept = (mg_cached_activation){kept->tensor, t->storage->version, .next = newest};
    if (newest)
        newest->previous = kept;
    newest = kept;
    mg_device_of(t)->allocator.optional += mg_bytes(t);
    mg_device_of(t)->allocator.drop_optional = drop_all;
}

mg_tensor *mg_take_cached(mg_cached_activation *kept, mg_device *device) {
    has_run_backward |= device->kernels->memory_bytes != 0;
    mg_tensor *t = kept->tensor;
    t = t && t->storage->version == kept->version && !t->storage->is_exported ? mg_scoped(mg_retain(t)) : NULL;
    mg_drop_cached(kept);
    return t;
}

void mg_drop_cached(mg_cached_activation *kept) {
    if (!kept->tensor)
        return;
    *(kept->previous ? &kept->previous->next : &newest) = kept->next;
    if (kept->next)
        kept->next->previous = kept->previous;
    mg_device_of(kept->tensor)->allocator.optional -= mg_bytes(kept->tensor);
    mg_release(kept->tensor);
    *kept = (mg_cached_activation){0};
}
