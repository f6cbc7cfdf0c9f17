// The host does not wait for a transfer: it queues work behind it, and blocks later, in whatever call fills the queue.
// So two threads watch, and end the process. One polls CUDA and NCCL for errors and finished transfers. The other keeps
// the deadlines and calls neither, since their calls can block for as long as the main thread's does. Nothing calls
// ncclCommAbort, which can itself hang once a peer has died.
#pragma once
#include "api.cuh"

struct Watched {
    const char *what;
    const char *members; // for the message; it lasts as long as the process
    double timeout;      // in seconds, from now
    ncclComm_t comm = nullptr;
};

// Starts the threads. From here on, a process that exits with an error skips CUDA's teardown, which would wait for
// unfinished transfers; one that exits without calls `finish` first.
void start_watchdog(int rank, void (*finish)());

// Watches what has been queued on `stream`. Returns an event that follows it, or NULL with the error set.
cudaEvent_t watch(cudaStream_t stream, const Watched &watched);
void release(cudaEvent_t done); // the caller has no more use for it

void stop_polling(); // before communicators are destroyed

// Watches a call that may block the host, for as long as this lives. One at a time.
struct Guard {
    // If `optional`, the process is already exiting without an error, and goes on doing so when time runs out.
    explicit Guard(const Watched &watched, bool optional = false);
    ~Guard();
};
