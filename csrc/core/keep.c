#include "keep.h"

bool mg_keeps_activations = true;
static mg_kept *newest;

/* Only a backward pass shows how much a step needs, so nothing is kept before the first. A quarter of the card stays
 * free for the driver, NCCL, cuBLASLt and the gaps between blocks. */
static bool has_run_backward;

static bool can_keep(const mg_device *device, size_t bytes) {
    const mg_allocator *allocator = &device->allocator;
    const size_t memory = device->kernels->memory_bytes, room = allocator->limit ? allocator->limit : memory;
    return memory && mg_keeps_activations && has_run_backward &&
           allocator->peak_needed + allocator->optional + bytes <= room / 4 * 3;
}

static void drop_all(void) {
    while (newest)
        mg_drop_kept(newest);
}

void mg_keep(mg_kept *kept, const mg_tensor *t) {
    if (!mg_bytes(t) || !can_keep(mg_device_of(t), mg_bytes(t)) || !(kept->tensor = mg_retain(mg_detach(t))))
        return;
    *kept = (mg_kept){kept->tensor, t->storage->version, .next = newest};
    if (newest)
        newest->previous = kept;
    newest = kept;
    mg_device_of(t)->allocator.optional += mg_bytes(t);
    mg_device_of(t)->allocator.drop_optional = drop_all;
}

mg_tensor *mg_take_kept(mg_kept *kept, mg_device *device) {
    has_run_backward |= device->kernels->memory_bytes != 0;
    mg_tensor *t = kept->tensor;
    t = t && t->storage->version == kept->version && !t->storage->is_shared ? mg_scoped(mg_retain(t)) : NULL;
    mg_drop_kept(kept);
    return t;
}

void mg_drop_kept(mg_kept *kept) {
    if (!kept->tensor)
        return;
    *(kept->previous ? &kept->previous->next : &newest) = kept->next;
    if (kept->next)
        kept->next->previous = kept->previous;
    mg_device_of(kept->tensor)->allocator.optional -= mg_bytes(kept->tensor);
    mg_release(kept->tensor);
    *kept = (mg_kept){0};
}
