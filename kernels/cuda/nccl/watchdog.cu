#include "watchdog.cuh"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <chrono>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "kernels/cuda/common.cuh"

namespace {

using Clock = std::chrono::steady_clock;

struct Entry {
    Watched watched;
    Clock::time_point since;
    cudaEvent_t done;
    bool optional;
};

struct State {
    int rank;
    void (*finish)();
    std::mutex mutex;
    std::list<Entry> transfers;
    std::optional<Entry> call;
    std::vector<cudaEvent_t> events;
    bool stopped;
};
State &state = *new State(); // never destroyed: the thread outlives static destructors

[[noreturn]] void end_process(int status) {
    fflush(nullptr);
    _exit(status);
}

[[noreturn]] void give_up(const Watched &w, const char *cause, const char *detail) {
    fprintf(stderr, "megac: rank %d failed: %s in %s among ranks %s%s%s\n", state.rank, cause, w.what, w.members,
            *detail ? ": " : "", detail);
    end_process(1);
}

void inspect(const Entry &entry) {
    const Watched &w = entry.watched;
    ncclResult_t error = ncclSuccess;
    if (w.comm && nccl.CommGetAsyncError(w.comm, &error) == ncclSuccess && error != ncclSuccess &&
        error != ncclInProgress)
        give_up(w, nccl.GetErrorString(error), nccl.GetLastError(w.comm));
    if (std::chrono::duration<double>(Clock::now() - entry.since).count() <= w.timeout)
        return;
    if (entry.optional)
        end_process(0);
    char cause[64];
    snprintf(cause, sizeof cause, "no answer within %g s", w.timeout);
    give_up(w, cause, "");
}

void patrol(int device) {
    cudaSetDevice(device);
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
        std::lock_guard lock(state.mutex);
        if (state.stopped)
            return;
        if (state.call)
            inspect(*state.call);
        for (auto entry = state.transfers.begin(); entry != state.transfers.end();) {
            const cudaError_t status = cudaEventQuery(entry->done);
            if (status == cudaErrorNotReady) {
                inspect(*entry++);
            } else if (status == cudaSuccess) {
                state.events.push_back(entry->done);
                entry = state.transfers.erase(entry);
            } else {
                give_up(entry->watched, "a CUDA error", cudaGetErrorString(status));
            }
        }
    }
}

void at_exit(int status, void *opener) {
    if (status || getpid() != pid_t(reinterpret_cast<intptr_t>(opener))) // a forked child owns no transfers
        end_process(status);
    state.finish();
    std::lock_guard lock(state.mutex);
    state.stopped = true;
}

} // namespace

void start_watchdog(int rank, void (*finish)()) {
    int device = 0;
    cudaGetDevice(&device);
    state.rank = rank;
    state.finish = finish;
    std::thread(patrol, device).detach();
    on_exit(at_exit, reinterpret_cast<void *>(intptr_t(getpid())));
}

cudaEvent_t take_event() {
    std::lock_guard lock(state.mutex);
    cudaEvent_t event = nullptr;
    if (state.events.empty())
        return check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event") < 0 ? nullptr
                                                                                                        : event;
    event = state.events.back();
    state.events.pop_back();
    return event;
}

void watch(cudaEvent_t done, const Watched &watched) {
    std::lock_guard lock(state.mutex);
    state.transfers.push_back({watched, Clock::now(), done, false});
}

Guard::Guard(const Watched &watched, bool optional) {
    std::lock_guard lock(state.mutex);
    state.call = {watched, Clock::now(), nullptr, optional};
    if (optional)
        state.transfers.clear(); // their communicators are about to go
}

Guard::~Guard() {
    std::lock_guard lock(state.mutex);
    state.call.reset();
}
