#include "parallel_state.h"

int mg_make_grid(mg_grid *grid, int rank, int world_size, int tensor, int context, int pipeline, bool data_last) {
    if (tensor < 1 || context < 1 || pipeline < 1 || world_size < 1 || world_size % tensor ||
        world_size / tensor % context || world_size / tensor / context % pipeline)
        return mg_refuse(MG_EVALUE, "%d ranks do not divide into tensor %d x context %d x pipeline %d", world_size,
                         tensor, context, pipeline);
    if (rank < 0 || rank >= world_size)
        return mg_refuse(MG_EVALUE, "rank %d is outside [0, %d)", rank, world_size);
    const int inner = tensor * context, data = world_size / inner / pipeline;
    *grid = (mg_grid){rank,
                      world_size,
                      {tensor, context, data, pipeline},
                      {1, tensor, data_last ? inner * pipeline : inner, data_last ? inner : inner * data}};
    return 0;
}

int mg_coordinate(const mg_grid *grid, int rank, mg_axis axis) { return rank / grid->stride[axis] % grid->size[axis]; }

bool mg_in_group(const mg_grid *grid, int rank, unsigned axes) {
    for (mg_axis axis = 0; axis < MG_AXES; axis++)
        if (!(axes >> axis & 1) && mg_coordinate(grid, rank, axis) != mg_coordinate(grid, grid->rank, axis))
            return false;
    return true;
}
