/* Process groups, and collectives on tensors outside the autograd graph. */
#pragma once
#include "csrc/core/copy.h"
#include "kernels/collectives.h"

/* Groups form a tree below the world, and last as long as the process: destroying a communicator is a collective that
 * can hang, and graphs and buckets point at their groups. Ops take NULL for a group of one rank. */
typedef struct mg_group {
    mg_communicator *communicator; /* NULL if the group has one rank */
    int rank, size;
    int *ranks;            /* the members' ranks in the world */
    double timeout;        /* in seconds */
    void *object;          /* the Python object that stands for it, once there is one */
    uint32_t bucket_order; /* a hash of the order of its buckets' collectives in this step; see csrc/optim */
    /* The arguments of the mg_split_group that made it. */
    int *colors;
    char *name;
    struct mg_group *first_child, *next_sibling, *host_group;
} mg_group;

static inline int mg_group_size(const mg_group *group) { return group ? group->size : 1; }
static inline int mg_group_rank(const mg_group *group) { return group ? group->rank : 0; }

/* The group of all ranks. Without a communicator, this process is the only one. */
mg_group *mg_world_group(mg_communicator *communicator, double timeout);
/* The group of the members that have this rank's color. Every member passes the same `colors`, one for each member.
 * The same colors and name give the same group again. Another name gives another communicator, so transfers of the two
 * groups need not be started in one order, and do not wait for each other. */
mg_group *mg_split_group(mg_group *parent, const int *colors, const char *name);
/* The same members, for host tensors, whose transfers should not wait for the GPU's kernels. Every member must call. */
mg_group *mg_host_group(mg_group *group);
/* Sets the timeout of a group and of all that were split from it. */
void mg_set_timeouts(mg_group *group, double timeout);

/* A transfer in flight, which retains its tensors. A zeroed request is idle. One that fails or is abandoned never
 * releases its tensors, because the backend may still write to them. */
typedef struct {
    const mg_group *group;
    void *handle;
    mg_tensor *in, *out;
    mg_tensor *destination; /* the caller's output, if `out` is a staging copy of it */
} mg_request;

/* Starts a transfer; mg_transfer has the rules for its buffers. A tensor on another device than the backend's, or of a
 * dtype that it cannot reduce, is staged through a copy. */
int mg_comm_start(mg_request *request, const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in,
                  int peer);
int mg_comm_wait(mg_request *request);
/* Starts a transfer and waits for it. Returns `out`. */
mg_tensor *mg_comm_run(const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in, int peer);
/* An uneven all-to-all of a matrix's rows, in a group of several ranks: `sent` and `received` count them for each rank.
 * Returns the rows received. Every member must call, even one that neither sends nor receives. */
mg_tensor *mg_all_to_all_rows(const mg_group *group, mg_tensor *in, const int64_t *sent, const int64_t *received);
/* The same without the wait, until which the counts must last. */
mg_tensor *mg_start_all_to_all_rows(mg_request *request, const mg_group *group, mg_tensor *in, const int64_t *sent,
                                    const int64_t *received);
/* Sums in place. */
static inline mg_tensor *mg_all_reduce(const mg_group *group, mg_tensor *t) {
    return mg_comm_run(group, MG_ALL_REDUCE_SUM, t, t, 0);
}
