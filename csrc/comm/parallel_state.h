/* The grid of ranks. Tensor varies fastest, then context, data and pipeline; or pipeline before data. */
#pragma once
#include "csrc/core/error.h"

typedef enum { MG_TENSOR_AXIS, MG_CONTEXT_AXIS, MG_DATA_AXIS, MG_PIPELINE_AXIS, MG_AXES } mg_axis;

typedef struct {
    int rank, world_size;
    int size[MG_AXES], stride[MG_AXES];
} mg_grid;

/* The data axis takes the ranks that the others leave. */
int mg_make_grid(mg_grid *grid, int rank, int world_size, int tensor, int context, int pipeline, bool data_last);
int mg_coordinate(const mg_grid *grid, int rank, mg_axis axis);
/* Whether `rank` differs from the grid's own only along `axes`, a set of 1 << mg_axis. */
bool mg_in_group(const mg_grid *grid, int rank, unsigned axes);
