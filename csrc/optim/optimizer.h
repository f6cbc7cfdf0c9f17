/* AdamW and SGD over buckets, with clipping by the global norm. The host never waits inside a step. */
#pragma once
#include "bucket.h"

typedef struct {
    double beta1, beta2, eps; /* beta1 is SGD's momentum */
    int64_t steps;            /* taken so far: whoever sees a finite norm counts one more */
    mg_bucket **buckets;
    int n_buckets;
    const mg_group *world; /* all its ranks call the functions below together */
} mg_optimizer;

int mg_for_each_bucket(const mg_optimizer *optimizer, int (*run)(mg_bucket *));
/* Completes the sums of the gradients over all ranks, unless that is done. */
int mg_sum_gradients(const mg_optimizer *optimizer);

/* Updates the weights from the gradients times `grad_scale` (a tensor of one element), clipped to the norm `clip`
 * unless that is 0. Returns the norm before clipping; if that is not finite, nothing has changed. */
mg_tensor *mg_optimizer_step(mg_optimizer *optimizer, double lr, double weight_decay, double clip,
                             mg_tensor *grad_scale);

/* For the log: the L2 norm of the master weights, and how many gradient entries are not zero. */
mg_tensor *mg_parameter_norm(const mg_optimizer *optimizer);
mg_tensor *mg_count_nonzero_gradients(const mg_optimizer *optimizer);
