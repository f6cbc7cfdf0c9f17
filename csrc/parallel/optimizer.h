/* AdamW and SGD over units, with clipping by the global norm. The host never waits inside a step. */
#pragma once
#include "unit.h"

typedef struct {
    bool is_sgd;
    double beta1, beta2, eps; /* beta1 is SGD's momentum */
    int64_t steps;            /* taken so far: whoever sees a finite norm counts one more */
    mg_unit *units;
} mg_optimizer;

int mg_add_unit(mg_optimizer *optimizer, mg_tensor *const *parameters, const bool *decays, int count);
void mg_clear_optimizer(mg_optimizer *optimizer);

/* Updates the weights from the gradients times `grad_scale` (a tensor of one element), clipped to the norm `clip`
 * unless that is 0. Returns the norm before clipping; if that is not finite, nothing has changed. */
mg_tensor *mg_optimizer_step(mg_optimizer *optimizer, double lr, double weight_decay, double clip,
                             mg_tensor *grad_scale);

/* For the log: the L2 norm of the master weights, and how many gradient entries are zero. */
mg_tensor *mg_parameter_norm(const mg_optimizer *optimizer);
mg_tensor *mg_count_zero_gradients(const mg_optimizer *optimizer);
