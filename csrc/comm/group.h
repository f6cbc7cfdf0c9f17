/* Collectives on tensors, outside the graph. A NULL group is a rank alone. Groups last as long as the process. */
#pragma once
#include "csrc/core/copy.h"
#include "kernels/collectives.h"

typedef struct {
    mg_communicator *communicator;
    double timeout; /* in seconds */
} mg_group;

static inline int mg_group_size(const mg_group *group) { return group ? group->communicator->size : 1; }
static inline int mg_group_rank(const mg_group *group) { return group ? group->communicator->rank : 0; }

/* A transfer under way, which holds its tensors. Zeroed, it is idle. One that fails or is abandoned keeps them for
 * ever, because the engine may still write there. */
typedef struct {
    const mg_group *group;
    void *handle;
    mg_tensor *in, *out, *destination;
} mg_request;

/* As mg_transfer says. Tensors that the engine cannot take as they are go through a copy. */
int mg_comm_start(mg_request *request, const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in,
                  int peer);
int mg_comm_wait(mg_request *request);
/* Both steps. Returns `out`. */
mg_tensor *mg_comm_run(const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in, int peer);
static inline mg_tensor *mg_all_reduce(const mg_group *group, mg_tensor *t) {
    return mg_comm_run(group, MG_ALL_REDUCE_SUM, t, t, 0);
}
