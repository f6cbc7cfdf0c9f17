/* The interface of a communication backend: MPI for CPU ranks, NCCL for GPU ranks. */
#pragma once
#include "kernels.h"

// clang-format off
#define MG_COLLECTIVES(X) \
    X(MG_ALL_REDUCE_SUM) X(MG_ALL_REDUCE_MAX) X(MG_ALL_GATHER) X(MG_REDUCE_SCATTER) X(MG_ALL_TO_ALL) X(MG_BROADCAST) \
    X(MG_SEND) X(MG_RECV)
typedef enum { MG_COLLECTIVES(MG_ENUM_MEMBER) } mg_collective;
// clang-format on

/* One collective, send or receive. Each buffer has `count` elements, or that many for each rank: see below.
 * As in NCCL, an all-reduce may be in place, and the smaller buffer of an all-gather or a reduce-scatter may be this
 * rank's chunk of the larger. The buffers of an all-to-all must not overlap. A broadcast has in == out, a send has no
 * `out`, and a receive has no `in`. */
typedef struct {
    mg_collective kind;
    mg_dtype dtype;
    int64_t count; /* positive */
    void *in, *out;
    int peer; /* the root of a broadcast, or the other end of a send or receive, by its rank in the group */
    /* An uneven all-to-all sends and receives this many chunks of `count` elements for each rank, laid end to end. Any
     * may be 0, and an empty buffer may be NULL. The arrays last until the wait. All other transfers have NULL. */
    const int64_t *sent, *received;
} mg_transfer;

/* How many chunks of `count` elements the input and the output have, in a group of `size` ranks. */
static inline int mg_input_chunks(mg_collective kind, int size) {
    return kind == MG_REDUCE_SCATTER || kind == MG_ALL_TO_ALL ? size : 1;
}
static inline int mg_output_chunks(mg_collective kind, int size) {
    return kind == MG_ALL_GATHER || kind == MG_ALL_TO_ALL ? size : 1;
}
static inline int64_t mg_total_count(const int64_t *counts, int size) {
    int64_t total = 0;
    for (int rank = 0; rank < size; rank++)
        total += counts[rank];
    return total;
}
static inline int64_t mg_input_bytes(const mg_transfer *t, int size) {
    return t->count * mg_dtype_size(t->dtype) *
           (t->sent ? mg_total_count(t->sent, size) : mg_input_chunks(t->kind, size));
}
static inline int64_t mg_output_bytes(const mg_transfer *t, int size) {
    return t->count * mg_dtype_size(t->dtype) *
           (t->received ? mg_total_count(t->received, size) : mg_output_chunks(t->kind, size));
}

/* All members of a communicator must start the same collectives in the same order. It lasts as long as the process.
 * Timeouts are in seconds. A function that fails calls the core's `fail`, and returns NULL or -1. */
typedef struct mg_communicator {
    int rank, size;
    bool on_gpu;          /* whether its buffers must be on the GPU or on the host */
    bool reduces_16_bits; /* if not, the core casts bf16 and fp16 to fp32 for a reduction */
    /* Queues a transfer after the kernels launched so far, and returns its request without waiting. Other calls may
     * block on the transfer before `wait` does, so a backend may count the timeout from here. */
    void *(*start)(struct mg_communicator *, const mg_transfer *, double timeout);
    /* Completes a request: later kernels see its result, and may reuse its buffers. */
    int (*wait)(struct mg_communicator *, void *request, double timeout);
    /* Returns a communicator of the members that have this rank's color, in their present order. `colors` has one
     * entry for each member, and `name` says what the new communicator is for. */
    struct mg_communicator *(*split)(struct mg_communicator *, const int *colors, const char *name, double timeout);
    /* Only if `on_gpu`: returns a communicator of the same members for buffers on the host. Its transfers wait for no
     * kernel, and run inside `wait`. */
    struct mg_communicator *(*split_for_host)(struct mg_communicator *, double timeout);
} mg_communicator;

/* A rank shows the launcher what it is doing through shared memory, which has one byte for each of these flags. */
// clang-format off
#define MG_COMM_FLAGS(X) \
    X(MG_HOST_WAITING)   /* the host is inside a call that waits for other ranks */ \
    X(MG_DEVICE_WAITING) /* the GPU's compute stream waits for a transfer, so the host may block in any CUDA call */ \
    X(MG_TIMED_OUT)      /* other ranks did not answer in time */
typedef enum { MG_COMM_FLAGS(MG_ENUM_MEMBER) MG_COMM_FLAG_COUNT } mg_comm_flag;
// clang-format on

/* How a device with a backend of its own creates the world's communicator, from an id that every rank has received. */
enum { MG_UNIQUE_ID_BYTES = 128 };
typedef struct mg_comm_backend {
    int (*get_unique_id)(char *id);
    mg_communicator *(*init_world)(const char *id, int rank, int size, double timeout, volatile bool *comm_flags);
} mg_comm_backend;
