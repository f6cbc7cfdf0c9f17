/* The table that an engine fills for one group of ranks: MPI for CPU ranks, NCCL for GPU ranks. */
#pragma once
#include "kernels.h"

typedef enum {
    MG_ALL_REDUCE_SUM,
    MG_ALL_REDUCE_MAX,
    MG_ALL_GATHER,
    MG_REDUCE_SCATTER,
    MG_BROADCAST,
    MG_SEND,
    MG_RECV,
} mg_collective;

/* `count` is positive, and is the size of the smaller buffer; gathering and scattering have one `size` times as large.
 * The smaller may be this rank's part of the larger, and equal ones may be the same. A broadcast has in == out; a send
 * has no `out`, and a receive no `in`. */
typedef struct {
    mg_collective kind;
    mg_dtype dtype;
    int64_t count;
    void *in, *out;
    int peer; /* the root, or the other end, by its rank in the group */
} mg_transfer;

/* Every member starts the same transfers in the same order. Failures are reported through the host's `fail`. */
typedef struct mg_communicator {
    int rank, size;
    bool on_gpu;       /* where its buffers must lie */
    bool sums_16_bits; /* if not, it is given fp32 to sum */
    /* Begins after the kernels launched so far, and returns a request without waiting; NULL on failure. Other
     * calls may wait for it before `wait` does, so an engine may count its `timeout` from here. */
    void *(*start)(struct mg_communicator *, const mg_transfer *, double timeout);
    /* Ends a request: later kernels see its result, and may reuse its buffers. Fails after `timeout` seconds. */
    int (*wait)(struct mg_communicator *, void *request, double timeout);
    /* The members that pass one `color` form a group, in their present order. It lasts as long as the process. */
    struct mg_communicator *(*split)(struct mg_communicator *, int color, double timeout);
    /* Only `on_gpu`: the same members again, for buffers on the host. Its transfers wait for no kernel, and run
     * in `wait`. Like `split`, all members call it. */
    struct mg_communicator *(*split_for_host)(struct mg_communicator *, double timeout);
} mg_communicator;

/* How a back end that has an engine of its own forms the first group, from an id that all ranks have got hold of. */
enum { MG_WORLD_ID_BYTES = 128 };
typedef struct mg_comm_backend {
    int (*new_world_id)(char *id);
    mg_communicator *(*join_world)(const char *id, int rank, int size, double timeout);
} mg_comm_backend;
