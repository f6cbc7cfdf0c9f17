/* Activations that the backward pass can either read or compute again, to the same bits. A GPU keeps them while the
 * rest of the step leaves room, and drops them all if an allocation would otherwise fail. */
#pragma once
#include "tensor.h"

/* Zeroed, it holds nothing. It must not move while it holds a tensor. */
typedef struct mg_kept {
    mg_tensor *tensor;
    uint64_t version;
    struct mg_kept *previous, *next;
} mg_kept;

/* False under activation recomputation, whose users have asked for the least memory. */
extern bool mg_keeps_activations;

/* Keeps t if memory allows. */
void mg_keep(mg_kept *kept, const mg_tensor *t);
/* For the backward pass: empties `kept`, and returns its tensor. NULL is no error: the tensor was not kept, was
 * dropped, or may have been written to since. */
mg_tensor *mg_take_kept(mg_kept *kept, mg_device *device);
void mg_drop_kept(mg_kept *kept);
