#include "watchdog.cuh"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "kernels/cuda/common.cuh"

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds INTERVAL(100);

struct Entry {
    Watched watched;
    Clock::time_point since;
    bool optional;
    cudaEvent_t done;
    bool has_ended, is_released; // when both hold, the event is free again
};

struct State {
    int rank;
    void (*finish)();
    std::mutex polling; // held during the poller's calls
    bool stopped;
    std::mutex mutex; // for the rest; never held during a call to CUDA or NCCL
    std::map<cudaEvent_t, Entry> transfers;
    std::optional<Entry> call;
    std::vector<cudaEvent_t> events;
};
State &state = *new State(); // never destroyed: the threads outlive static destructors

[[noreturn]] void end_process(int status) {
    fflush(nullptr);
    _exit(status);
}

// Without stdio's locks, which a blocked thread may hold.
[[noreturn]] void give_up(const Watched &w, const char *cause, const char *detail) {
    dprintf(STDERR_FILENO, "megac: rank %d failed: %s in %s among ranks %s%s%s\n", state.rank, cause, w.what, w.members,
            *detail ? ": " : "", detail);
    _exit(1);
}

// Oldest first, since later ones may only be waiting for it.
std::vector<Entry> unfinished() {
    std::lock_guard lock(state.mutex);
    std::vector<Entry> entries;
    for (const auto &[done, entry] : state.transfers)
        if (!entry.has_ended)
            entries.push_back(entry);
    if (state.call)
        entries.push_back(*state.call);
    std::sort(entries.begin(), entries.end(), [](const Entry &a, const Entry &b) { return a.since < b.since; });
    return entries;
}

void mark(cudaEvent_t done, bool Entry::*flag) {
    std::lock_guard lock(state.mutex);
    Entry &entry = state.transfers.at(done);
    entry.*flag = true;
    if (entry.has_ended && entry.is_released) {
        state.transfers.erase(done);
        state.events.push_back(done);
    }
}

void keep_deadlines() {
    for (;; std::this_thread::sleep_for(INTERVAL)) {
        for (const Entry &entry : unfinished()) {
            if (std::chrono::duration<double>(Clock::now() - entry.since).count() <= entry.watched.timeout)
                continue;
            if (entry.optional)
                _exit(0);
            char cause[64];
            snprintf(cause, sizeof cause, "no answer within %g s", entry.watched.timeout);
            give_up(entry.watched, cause, "");
        }
    }
}

void inspect(const Entry &entry) {
    const Watched &w = entry.watched;
    const cudaError_t status = entry.done ? cudaEventQuery(entry.done) : cudaErrorNotReady;
    if (status == cudaSuccess)
        return mark(entry.done, &Entry::has_ended);
    if (status != cudaErrorNotReady)
        give_up(w, "a CUDA error", cudaGetErrorString(status));
    ncclResult_t error = ncclSuccess;
    if (w.comm && nccl.CommGetAsyncError(w.comm, &error) == ncclSuccess && error != ncclSuccess &&
        error != ncclInProgress)
        give_up(w, nccl.GetErrorString(error), nccl.GetLastError(w.comm));
}

void poll_transfers(int device) {
    cudaSetDevice(device);
    for (;; std::this_thread::sleep_for(INTERVAL)) {
        std::lock_guard lock(state.polling);
        if (state.stopped)
            return;
        for (const Entry &entry : unfinished())
            inspect(entry);
    }
}

cudaEvent_t take_event() {
    std::unique_lock lock(state.mutex);
    cudaEvent_t event = nullptr;
    if (!state.events.empty()) {
        event = state.events.back();
        state.events.pop_back();
        return event;
    }
    lock.unlock();
    return check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event") < 0 ? nullptr : event;
}

void at_exit(int status, void *opener) {
    if (status || getpid() != pid_t(reinterpret_cast<intptr_t>(opener))) // a forked child owns no transfers
        end_process(status);
    fflush(nullptr);
    state.finish();
    stop_polling();
}

} // namespace

void start_watchdog(int rank, void (*finish)()) {
    int device = 0;
    cudaGetDevice(&device);
    state.rank = rank;
    state.finish = finish;
    std::thread(poll_transfers, device).detach();
    std::thread(keep_deadlines).detach();
    on_exit(at_exit, reinterpret_cast<void *>(intptr_t(getpid())));
}

cudaEvent_t watch(cudaStream_t stream, const Watched &watched) {
    const cudaEvent_t done = take_event();
    if (!done || check(cudaEventRecord(done, stream), watched.what) < 0)
        return nullptr;
    std::lock_guard lock(state.mutex);
    state.transfers[done] = {watched, Clock::now(), false, done, false, false};
    return done;
}

void release(cudaEvent_t done) { mark(done, &Entry::is_released); }

void stop_polling() {
    std::lock_guard polling(state.polling);
    state.stopped = true;
    std::lock_guard lock(state.mutex);
    for (auto &[done, entry] : state.transfers)
        entry.has_ended = true;
}

Guard::Guard(const Watched &watched, bool optional) {
    std::lock_guard lock(state.mutex);
    state.call = {watched, Clock::now(), optional, nullptr, false, false};
}

Guard::~Guard() {
    std::lock_guard lock(state.mutex);
    state.call.reset();
}
