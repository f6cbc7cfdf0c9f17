/* Differentiable collectives, as in Megatron's mappings.py, and the column-parallel linear op, which overlaps them with
 * its GEMMs. */
#pragma once
#include "fused.h"

/* The last four work along the first axis. A rank's shard of `rows` rows has ceil(rows / ranks) of them, with zeros
 * past the end. A scatter only takes this rank's shard, and sends nothing. An all-to-all needs equal chunks. */
// clang-format off
#define MG_MAPPINGS(X) \
    X(MG_MAPPING_IDENTITY) X(MG_MAPPING_ALL_REDUCE) X(MG_MAPPING_ALL_GATHER) X(MG_MAPPING_SCATTER) X(MG_MAPPING_REDUCE_SCATTER) \
    X(MG_MAPPING_ALL_TO_ALL)
typedef enum { MG_MAPPINGS(MG_ENUM_MEMBER) } mg_mapping;
// clang-format on

/* Applies `forward` to x, and `backward` to its gradient. An all-gather keeps `rows` rows, or all if that is negative.
 */
mg_tensor *mg_apply_mapping(mg_tensor *x, const mg_group *group, mg_mapping forward, mg_mapping backward, int64_t rows);

/* The ranks that shard a layer's weights. With `sequence_parallel`, they also shard the tokens between layers. */
typedef struct {
    const mg_group *group;
    bool sequence_parallel;
} mg_tensor_parallel;
/* Gives every rank all `tokens` of x: by an all-gather under sequence parallelism. */
mg_tensor *mg_enter_tp_region(mg_tensor *x, mg_tensor_parallel tp, int64_t tokens);
/* Sums the ranks' partial results: by an all-reduce, or a reduce-scatter under sequence parallelism. */
mg_tensor *mg_leave_tp_region(mg_tensor *x, mg_tensor_parallel tp);
/* mg_enter_tp_region and then mg_linear. It saves only this rank's shard of x, and gathers it again in backward. */
mg_tensor *mg_column_linear(mg_tensor *x, mg_linear_params params, mg_tensor_parallel tp, int64_t tokens);
