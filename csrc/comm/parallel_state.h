/* A job's parallel layout: the grid of ranks, and this rank's process groups.
 *
 * Ranks are in Megatron's order. Within a pipeline stage, the tensor-parallel rank varies fastest, then the
 * context-parallel rank, then the data-parallel rank. Expert layers divide the same ranks a second way: by
 * expert-tensor, expert and expert-data rank. */
#pragma once
#include "group.h"

// clang-format off
#define MG_GROUP_NAMES(X) \
    X(MG_GROUP_WORLD) X(MG_GROUP_TENSOR) X(MG_GROUP_CONTEXT) X(MG_GROUP_DATA) \
    X(MG_GROUP_DATA_WITH_CONTEXT) /* the ranks that hold the same dense weights */ \
    X(MG_GROUP_PIPELINE) \
    X(MG_GROUP_MODEL)             /* tensor and pipeline: the ranks that hold one replica of the model */ \
    X(MG_GROUP_EMBEDDING)         /* a pipeline's first and last stage; a rank in between is alone in its own */ \
    X(MG_GROUP_EXPERT) X(MG_GROUP_EXPERT_TENSOR) \
    X(MG_GROUP_EXPERT_DATA)       /* the ranks that hold the same expert weights */ \
    X(MG_GROUP_EXPERT_TENSOR_AND_MODEL) /* the ranks that hold one replica of a layer's experts */
typedef enum { MG_GROUP_NAMES(MG_ENUM_MEMBER) MG_GROUP_COUNT } mg_group_name;
// clang-format on

/* The data-parallel and expert-data-parallel sizes are what these leave of the world. */
typedef struct {
    int tensor, context, pipeline, expert, expert_tensor;
    int virtual_pipeline;    /* model chunks on each rank; 0 without interleaving */
    int embedding_stages[2]; /* the pipeline ranks that join the first in the embedding group; -1 is the last */
    bool data_last;          /* the pipeline stage varies faster than the data-parallel rank: Megatron's tp-pp-dp */
} mg_parallel_sizes;

typedef struct {
    mg_parallel_sizes sizes;
    mg_group *groups[MG_GROUP_COUNT];
    int virtual_rank; /* the model chunk that is being built or run */
} mg_parallel_state;

/* Splits the world into the groups. Every rank must call, with the same sizes. */
int mg_init_parallel_state(mg_parallel_state *state, mg_group *world, mg_parallel_sizes sizes);
