// The watchdog ends the process when a transfer fails or times out. The host cannot notice either by itself: it does
// not wait for a transfer, but queues kernels behind it, and blocks later in whichever call finds the queue full.
//
// One thread polls CUDA and NCCL for errors and completed transfers. A second enforces the timeouts and calls neither
// library, because their calls can block for as long as the main thread's does. Nothing calls ncclCommAbort, which can
// itself hang once a peer has died.
#pragma once
#include "api.cuh"

struct Operation {
    const char *what;
    const char *members; // for the error message; the string must last as long as the process
    double timeout;      // in seconds, from now
    ncclComm_t comm = nullptr;
};

// Starts the threads, which set the mg_comm_flags of `comm_flags`. From now on, a process that exits with an error
// skips CUDA's teardown, which would wait for unfinished transfers; one that exits normally calls `shut_down` first.
void start_watchdog(int rank, volatile bool *comm_flags, void (*shut_down)());

// Watches the work that is queued on `stream`. Returns an event recorded after it, or NULL with the error set.
cudaEvent_t watch_stream(cudaStream_t stream, const Operation &operation);
// Call it once the compute stream waits for the event. The watchdog reuses the event when its transfer has completed.
void release_event(cudaEvent_t done);

// Call it before communicators are destroyed.
void stop_polling();

// Applies the timeout to a call that may block the host, for as long as this object lives. Only one may exist.
struct BlockingCall {
    // With `is_exiting`, the process is already exiting normally, and a timeout ends it with status 0.
    explicit BlockingCall(const Operation &operation, bool is_exiting = false);
    ~BlockingCall();
};
