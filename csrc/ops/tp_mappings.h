/* The communication into and out of a tensor-parallel region. */
#pragma once
#include "fused.h"

/* How a tensor moves among a group. The last three join or cut its first axis. */
typedef enum {
    MG_MAP_IDENTITY,
    MG_MAP_ALL_REDUCE,
    MG_MAP_ALL_GATHER,
    MG_MAP_SCATTER,
    MG_MAP_REDUCE_SCATTER
} mg_mapping;
/* Moves x one way and its gradient the other. Joining keeps the first `rows`, or all if that is negative. */
mg_tensor *mg_apply_mapping(mg_tensor *x, const mg_group *group, mg_mapping forward, mg_mapping backward, int64_t rows);

/* The ranks that split a layer. With `sequence_parallel`, each holds a slice of the tokens between layers. */
typedef struct {
    const mg_group *group;
    bool sequence_parallel;
} mg_tensor_parallel;
/* From between the layers to all `tokens` on every rank; and from each rank's partial sum back. */
mg_tensor *mg_enter_tp_region(mg_tensor *x, mg_tensor_parallel tp, int64_t tokens);
mg_tensor *mg_leave_tp_region(mg_tensor *x, mg_tensor_parallel tp);
/* mg_linear after mg_enter_tp_region, keeping only this rank's slice of x. */
mg_tensor *mg_column_linear(mg_tensor *x, mg_linear_params params, mg_tensor_parallel tp, int64_t tokens);
