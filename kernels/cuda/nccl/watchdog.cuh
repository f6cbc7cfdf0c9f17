// The host does not wait for a transfer: it queues work behind it, and blocks later, in whatever call fills the queue.
// So a thread of its own watches for errors and deadlines, and ends the process. It never calls ncclCommAbort, which
// can itself hang once a peer has died.
#pragma once
#include "api.cuh"

struct Watched {
    const char *what;
    const char *members; // for the message; it lasts as long as the process
    double timeout;      // in seconds, from now
    ncclComm_t comm = nullptr;
};

// Starts the thread. From here on, a process that exits with an error skips CUDA's teardown, which would wait for
// unfinished transfers; one that exits without calls `finish` first.
void start_watchdog(int rank, void (*finish)());

// An event from a pool, or NULL with the error set. `watch` gives it back once it has happened.
cudaEvent_t take_event();
void watch(cudaEvent_t done, const Watched &watched);

// Watches a call that may block the host, for as long as this lives. One at a time.
struct Guard {
    // If `optional`, the process is already exiting without an error, and goes on doing so when time runs out.
    explicit Guard(const Watched &watched, bool optional = false);
    ~Guard();
};
