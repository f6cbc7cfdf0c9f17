/* A unit holds one layer's parameters of one dtype in flat buffers: the weights, and in fp32 their master copy,
 * gradients and moments. Every buffer has one layout: each parameter aligned, those that decay first, zeros between. */
#pragma once
#include "csrc/core/autograd.h"

typedef struct {
    mg_tensor *parameter;
    int64_t first;
} mg_slot;

typedef struct mg_unit {
    mg_slot *slots;
    int count;
    int64_t decayed, size;                            /* in elements */
    mg_tensor *weights, *master, *grads, *moments[2]; /* in fp32, master is weights */
    struct mg_unit *next;
} mg_unit;

/* Moves the parameters, which must be leaves, into a new unit. They keep their values, and lose their gradients. */
mg_unit *mg_new_unit(mg_tensor *const *parameters, const bool *decays, int count, int moments);
void mg_free_unit(mg_unit *unit);

/* Gradients are not cleared here: the next backward pass overwrites them, and settling clears those that it did not. */
void mg_forget_gradients(mg_unit *unit);
int mg_settle_gradients(mg_unit *unit);
