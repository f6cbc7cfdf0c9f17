/* Muon's step: the momentum, a Newton-Schulz iteration that orthogonalizes it, and the update.
 *
 * ZeRO cuts a bucket without regard to its matrices. So they are updated in rounds, in each of which a rank of the
 * replica group owns one: an all-to-all brings it the pieces, it iterates, and another all-to-all returns them.
 * megac/optim/muon_plan.py plans the rounds. */
#pragma once
#include "bucket.h"

enum { MG_MUON_MAX_PARTS = 4 };

/* Rows that are orthogonalized together: a whole matrix, or the Q, K or V of a fused one. */
typedef struct {
    mg_tensor *rows; /* int32; NULL takes all */
    double scale;    /* of the update */
} mg_muon_part;

/* Adjacent matrices of one parameter, which has them as its last two axes. They start at a multiple of MG_STATE_BLOCK.
 * If the shard group splits their columns, they are transposed first, so "rows" always means the split axis. */
typedef struct {
    mg_bucket *bucket;
    const mg_slot *slot;
    int64_t first, count;
    int owner; /* a task whose owner is rank 0 starts a round */
    int transposes;
    /* At most one is set. Either the rows are all-gathered, or they stay and each Gram matrix is all-reduced. */
    const mg_group *gather_group, *reduce_group;
    int n_parts;
    mg_muon_part parts[MG_MUON_MAX_PARTS];
    /* Where each of this rank's rows lies in the concatenated parts, or -1 for padding. NULL if it is where it was. */
    mg_tensor *own_rows;
} mg_muon_task;

typedef struct {
    double a, b, c;
} mg_ns_coefficients;

typedef struct {
    mg_dtype dtype; /* of the iteration */
    int n_iterations, n_tasks;
    mg_ns_coefficients *iterations;
    mg_muon_task *tasks;
} mg_muon;

void mg_destroy_muon(mg_muon *muon);

/* ---- newton_schulz.c ---- */

/* The update for this rank's shard u [rows, cols] of one of the task's matrices, in the iteration's dtype. */
mg_tensor *mg_orthogonalize(const mg_muon *muon, const mg_muon_task *task, mg_tensor *u);
