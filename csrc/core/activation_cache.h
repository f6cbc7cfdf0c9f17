/* An optional cache of activations that the backward pass can also recompute, to the same bits. A GPU caches them while
 * the rest of the step leaves room, and evicts them all if an allocation would otherwise fail. */
#pragma once
#include "tensor.h"

/* An entry is empty when zeroed. It must not be moved while it holds a tensor. */
typedef struct mg_cached_activation {
    mg_tensor *tensor;
    uint64_t version;
    struct mg_cached_activation *previous, *next;
} mg_cached_activation;

/* False under activation recomputation, which users choose in order to use the least memory. */
extern bool mg_activation_cache_enabled;

/* Whether memory allows caching that many more bytes. */
bool mg_can_cache(const mg_device *device, size_t bytes);
/* Caches t if memory allows. */
void mg_cache_activation(mg_cached_activation *cached, const mg_tensor *t);
/* For the backward pass: empties the entry, and returns its tensor. NULL is not an error: the tensor was not cached,
 * was evicted, or may have been written to since. */
mg_tensor *mg_take_cached(mg_cached_activation *cached, mg_device *device);
void mg_drop_cached(mg_cached_activation *cached);
