/* Activations that the backward pass can either read or compute again, to the same bits. A GPU keeps them while the
 * rest of the step leaves room, and drops them all if an allocation would otherwise fail. */
#pragma once
#include "tensor.h"

/* Zeroed, it holds nothing. It must not move while it holds a tensor. */
typedef struct mg_cached_activation {
    mg_tensor *tensor;
    uint64_t version;
    struct mg_cached_activation *previous, *next;
} mg_cached_activation;

/* False under activation recomputation, whose users have asked for the least memory. */
extern bool mg_activation_cache_enabled;

/* Keeps t if memory allows. */
void mg_cache_activation(mg_cached_activation *kept, const mg_tensor *t);
/* For the backward pass: empties `kept`, and returns its tensor. NULL is no error: the tensor was not kept, was
 * dropped, or may have been written to since. */
mg_tensor *mg_take_cached(mg_cached_activation *kept, mg_device *device);
void mg_drop_cached(mg_cached_activation *kept);
