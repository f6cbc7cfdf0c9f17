#include "activation_cache.h"

bool mg_activation_cache_enabled = true;
static mg_cached_activation *newest;

/* A step's peak memory is known only after a backward pass, so nothing is cached before the first. A quarter of the
 * GPU's memory stays free for the driver, NCCL, cuBLASLt and fragmentation. */
static bool has_run_backward;

bool mg_can_cache(const mg_device *device, size_t bytes) {
    const mg_allocator *allocator = &device->allocator;
    const size_t memory = device->kernels->memory_bytes, room = allocator->limit ? allocator->limit : memory;
    return memory && mg_activation_cache_enabled && has_run_backward &&
           allocator->peak_needed + allocator->evictable + bytes <= room / 4 * 3;
}

static void evict_all(void) {
    while (newest)
        mg_drop_cached(newest);
}

void mg_cache_activation(mg_cached_activation *cached, const mg_tensor *t) {
    if (!mg_bytes(t) || !mg_can_cache(mg_device_of(t), mg_bytes(t)) || !(cached->tensor = mg_retain(mg_detach(t))))
        return;
    *cached = (mg_cached_activation){cached->tensor, t->storage->version, .next = newest};
    if (newest)
        newest->previous = cached;
    newest = cached;
    mg_device_of(t)->allocator.evictable += mg_bytes(t);
    mg_device_of(t)->allocator.evict = evict_all;
}

mg_tensor *mg_take_cached(mg_cached_activation *cached, mg_device *device) {
    has_run_backward |= device->kernels->memory_bytes != 0;
    mg_tensor *t = cached->tensor;
    t = t && t->storage->version == cached->version && !t->storage->is_exported ? mg_scoped(mg_retain(t)) : NULL;
    mg_drop_cached(cached);
    return t;
}

void mg_drop_cached(mg_cached_activation *cached) {
    if (!cached->tensor)
        return;
    *(cached->previous ? &cached->previous->next : &newest) = cached->next;
    if (cached->next)
        cached->next->previous = cached->previous;
    mg_device_of(cached->tensor)->allocator.evictable -= mg_bytes(cached->tensor);
    mg_release(cached->tensor);
    *cached = (mg_cached_activation){0};
}
