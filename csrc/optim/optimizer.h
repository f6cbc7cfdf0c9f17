/* The optimizer step over buckets, with clipping by the global norm. The host never waits for the device inside a step.
 */
#pragma once
#include "bucket.h"

typedef struct {
    double lr, weight_decay, beta1, beta2, eps; /* SGD's momentum is beta1, and it ignores beta2 and eps */
} mg_param_group;

typedef struct {
    int64_t steps; /* the updates made so far. The caller counts one more when a step returns a finite norm */
    mg_bucket **buckets;
    int n_buckets;
    const mg_group *world; /* all its ranks call the functions below together */
} mg_optimizer;

/* Call once `buckets` is filled in. Numbers them, and links those of each layer. */
void mg_link_buckets(const mg_optimizer *optimizer);
int mg_for_each_bucket(const mg_optimizer *optimizer, int (*run)(mg_bucket *));
/* Completes the reduction of all gradients. A second call does nothing. */
int mg_sync_grads(const mg_optimizer *optimizer);

/* Updates the weights from the gradients times `grad_scale` (a tensor of one element), clipped to the norm `clip`
 * unless that is 0. Returns the norm before clipping; if that is not finite, nothing has changed. It is
 * minus infinity if the ranks started their buckets' collectives in different orders, and so mixed buckets up. */
mg_tensor *mg_optimizer_step(mg_optimizer *optimizer, const mg_param_group *groups, int n_groups, double clip,
                             mg_tensor *grad_scale);

/* For the log: the L2 norm of the master weights, and how many gradient entries are not zero. */
mg_tensor *mg_parameter_norm(const mg_optimizer *optimizer);
mg_tensor *mg_count_nonzero_gradients(const mg_optimizer *optimizer);
