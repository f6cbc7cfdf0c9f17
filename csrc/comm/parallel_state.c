#include "parallel_state.h"

#include <stdlib.h>

/* The members of a group are `size` ranks of a pipeline stage, `stride` apart; and, with `all_stages`, the same ranks
 * of every other stage. */
typedef struct {
    int stride, size;
    bool all_stages;
} group_shape;

static bool divides(int world_size, int a, int b, int c) {
    return a > 0 && b > 0 && c > 0 && world_size % a == 0 && world_size / a % b == 0 && world_size / a / b % c == 0;
}

static int check_sizes(int world_size, mg_parallel_sizes s) {
    if (!divides(world_size, s.tensor, s.context, s.pipeline))
        return mg_refuse(MG_EVALUE, "%d ranks do not divide into tensor %d x context %d x pipeline %d", world_size,
                         s.tensor, s.context, s.pipeline);
    if (!divides(world_size, s.expert_tensor, s.expert, s.pipeline))
        return mg_refuse(MG_EVALUE, "%d ranks do not divide into expert-tensor %d x expert %d x pipeline %d",
                         world_size, s.expert_tensor, s.expert, s.pipeline);
    if (s.virtual_pipeline < 0)
        return mg_refuse(MG_EVALUE, "the virtual pipeline size is %d, expected a positive number", s.virtual_pipeline);
    for (int i = 0; i < 2; i++)
        if (s.embedding_stages[i] < -1 || s.embedding_stages[i] >= s.pipeline)
            return mg_refuse(MG_EVALUE, "an embedding stage is %d, in a pipeline of %d ranks", s.embedding_stages[i],
                             s.pipeline);
    return 0;
}

/* The world rank of the rank that is number `index` within its pipeline stage. */
static int world_rank(mg_parallel_sizes s, int stage_size, int stage, int index) {
    const int inner = s.data_last ? s.tensor * s.context : stage_size;
    return index % inner + inner * (stage + s.pipeline * (index / inner));
}

/* Each rank's color is the world rank of the first member of its group. */
static mg_group *split_world(mg_group *world, mg_parallel_sizes s, group_shape shape, const char *name, int *colors) {
    const int stage_size = world->size / s.pipeline;
    for (int stage = 0; stage < s.pipeline; stage++)
        for (int index = 0; index < stage_size; index++) {
            const int first = index - index / shape.stride % shape.size * shape.stride;
            colors[world_rank(s, stage_size, stage, index)] =
                world_rank(s, stage_size, shape.all_stages ? 0 : stage, first);
        }
    return mg_split_group(world, colors, name);
}

static mg_group *split_embedding_group(mg_group *pipeline, mg_parallel_sizes s, int *colors) {
    for (int stage = 0; stage < s.pipeline; stage++)
        colors[stage] = stage;
    for (int i = 0; i < 2; i++)
        colors[s.embedding_stages[i] < 0 ? s.pipeline - 1 : s.embedding_stages[i]] = 0;
    return mg_split_group(pipeline, colors, "embedding");
}

static int create_groups(mg_group **groups, mg_group *world, mg_parallel_sizes s, int *colors) {
    const int stage_size = world->size / s.pipeline, dense = s.tensor * s.context, sparse = s.expert_tensor * s.expert;
    /* Two rows with the same name share a communicator if they have the same members, as they do without context and
     * expert parallelism. That is safe because those members are in one pipeline stage and run the same program, so all
     * of them start the two groups' collectives in the same order. */
    const struct {
        const char *name;
        mg_group_name group;
        group_shape shape;
    } rows[] = {
        {"tensor", MG_GROUP_TENSOR, {1, s.tensor}},
        {"context", MG_GROUP_CONTEXT, {s.tensor, s.context}},
        {"data", MG_GROUP_DATA, {dense, stage_size / dense}},
        {"data", MG_GROUP_DATA_WITH_CONTEXT, {s.tensor, stage_size / s.tensor}},
        {"pipeline", MG_GROUP_PIPELINE, {1, 1, .all_stages = true}},
        {"model", MG_GROUP_MODEL, {1, s.tensor, .all_stages = true}},
        {"tensor", MG_GROUP_EXPERT_TENSOR, {1, s.expert_tensor}},
        {"expert", MG_GROUP_EXPERT, {s.expert_tensor, s.expert}},
        {"data", MG_GROUP_EXPERT_DATA, {sparse, stage_size / sparse}},
        {s.expert > 1 ? "expert" : "tensor", MG_GROUP_EXPERT_TENSOR_AND_MODEL, {1, sparse}},
    };
    groups[MG_GROUP_WORLD] = world;
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++)
        if (!(groups[rows[i].group] = split_world(world, s, rows[i].shape, rows[i].name, colors)))
            return -1;
    groups[MG_GROUP_EMBEDDING] = split_embedding_group(groups[MG_GROUP_PIPELINE], s, colors);
    return groups[MG_GROUP_EMBEDDING] ? 0 : -1;
}

int mg_init_parallel_state(mg_parallel_state *state, mg_group *world, mg_parallel_sizes sizes) {
    *state = (mg_parallel_state){.sizes = sizes};
    int *colors = check_sizes(world->size, sizes) < 0 ? NULL : mg_calloc(world->size, sizeof *colors);
    const int status = colors ? create_groups(state->groups, world, sizes, colors) : -1;
    free(colors);
    return status;
}
