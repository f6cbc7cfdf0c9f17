/* The optimizer step over buckets, with clipping by the global norm. The host never waits for the device inside a step.
 */
#pragma once
#include "muon.h"

typedef struct {
    double lr, weight_decay;
    double beta1, beta2, eps; /* AdamW's and Lion's */
    double momentum;          /* SGD's and Muon's */
    int nesterov;
} mg_param_group;

typedef struct {
    int64_t steps; /* the updates made so far. The caller counts one more when a step returns a finite norm */
    mg_bucket **buckets;
    int n_buckets;
    const mg_group *world; /* all its ranks call the functions below together */
    mg_muon muon;          /* the plan for the buckets whose rule is MG_MUON */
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

/* For an update in Python: the first part of the step, which returns the same norm, and the last. */
mg_tensor *mg_begin_update(const mg_optimizer *optimizer, mg_tensor *grad_scale);
int mg_all_gather_updated_weights(const mg_optimizer *optimizer);

/* For the log: the L2 norm of the master weights, and how many gradient entries are not zero. */
mg_tensor *mg_parameter_norm(const mg_optimizer *optimizer);
mg_tensor *mg_count_nonzero_gradients(const mg_optimizer *optimizer);

/* ---- Within a step ---- */

typedef struct {
    const mg_optimizer *optimizer;
    const mg_param_group *groups;
    const mg_tensor *factor; /* of the gradients, clipping included. NaN skips the step */
} mg_step;

/* The kernel's arguments for the local part of `range`, which lies in one segment, and in `slot` unless that is NULL.
 */
mg_optimizer_args mg_update_args(const mg_step *step, const mg_bucket *bucket, mg_range range, const mg_slot *slot);
int mg_launch_update(const mg_bucket *bucket, mg_optimizer_args args);
int mg_muon_step(const mg_step *step);
/* total += the sum of the squares of `values`. */
int mg_add_squares(mg_tensor *total, mg_tensor *values);
