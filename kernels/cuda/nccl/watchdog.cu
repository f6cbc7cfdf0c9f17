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

#include "kernels/collectives.h"
#include "kernels/cuda/common.cuh"

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds INTERVAL(100);

struct Entry {
    Operation operation;
    Clock::time_point since;
    bool is_exiting;
    cudaEvent_t done;
    bool has_completed, is_released; // when both hold, the event is free again
};

struct State {
    int rank;
    volatile bool *comm_flags;
    void (*shut_down)();
    std::mutex polling; // held while the polling thread calls CUDA or NCCL
    bool stopped;
    std::mutex mutex; // guards the fields below; never held during a call to CUDA or NCCL
    std::map<cudaEvent_t, Entry> transfers;
    std::optional<Entry> call;
    std::vector<cudaEvent_t> free_events;
};
State &state = *new State(); // never destroyed: the threads outlive static destructors

[[noreturn]] void end_process(int status) {
    fflush(nullptr);
    _exit(status);
}

// Avoids stdio, whose locks a blocked thread may hold.
[[noreturn]] void abort_process(const Operation &op, const char *cause, const char *detail) {
    dprintf(STDERR_FILENO, "megac: rank %d failed: %s in %s among ranks %s%s%s\n", state.rank, cause, op.what,
            op.members, *detail ? ": " : "", detail);
    _exit(1);
}

// The oldest comes first, because later operations may only be waiting for it.
std::vector<Entry> unfinished() {
    std::lock_guard lock(state.mutex);
    std::vector<Entry> entries;
    for (const auto &[done, entry] : state.transfers)
        if (!entry.has_completed)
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
    if (entry.has_completed && entry.is_released) {
        state.transfers.erase(done);
        state.free_events.push_back(done);
    }
}

void enforce_timeouts() {
    for (;; std::this_thread::sleep_for(INTERVAL)) {
        for (const Entry &entry : unfinished()) {
            if (std::chrono::duration<double>(Clock::now() - entry.since).count() <= entry.operation.timeout)
                continue;
            if (entry.is_exiting)
                _exit(0);
            state.comm_flags[MG_TIMED_OUT] = true;
            char cause[64];
            snprintf(cause, sizeof cause, "no answer within %g s", entry.operation.timeout);
            abort_process(entry.operation, cause, "");
        }
    }
}

void inspect(const Entry &entry) {
    const Operation &op = entry.operation;
    const cudaError_t status = entry.done ? cudaEventQuery(entry.done) : cudaErrorNotReady;
    if (status == cudaSuccess)
        return mark(entry.done, &Entry::has_completed);
    if (status != cudaErrorNotReady)
        abort_process(op, "a CUDA error", cudaGetErrorString(status));
    ncclResult_t error = ncclSuccess;
    if (op.comm && nccl.CommGetAsyncError(op.comm, &error) == ncclSuccess && error != ncclSuccess &&
        error != ncclInProgress)
        abort_process(op, nccl.GetErrorString(error), nccl.GetLastError(op.comm));
}

void poll_transfers(int device) {
    cudaSetDevice(device);
    for (;; std::this_thread::sleep_for(INTERVAL)) {
        std::lock_guard lock(state.polling);
        if (state.stopped)
            return;
        for (const Entry &entry : unfinished())
            inspect(entry);
        const std::vector<Entry> pending = unfinished();
        state.comm_flags[MG_DEVICE_WAITING] =
            std::any_of(pending.begin(), pending.end(), [](const Entry &entry) { return entry.is_released; });
    }
}

cudaEvent_t take_event() {
    std::unique_lock lock(state.mutex);
    cudaEvent_t event = nullptr;
    if (!state.free_events.empty()) {
        event = state.free_events.back();
        state.free_events.pop_back();
        return event;
    }
    lock.unlock();
    return check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event") < 0 ? nullptr : event;
}

void at_exit(int status, void *owner_pid) {
    if (status || getpid() != pid_t(reinterpret_cast<intptr_t>(owner_pid))) // a forked child owns no transfers
        end_process(status);
    fflush(nullptr);
    state.shut_down();
    stop_polling();
}

} // namespace

void start_watchdog(int rank, volatile bool *comm_flags, void (*shut_down)()) {
    int device = 0;
    cudaGetDevice(&device);
    state.rank = rank;
    state.comm_flags = comm_flags;
    state.shut_down = shut_down;
    std::thread(poll_transfers, device).detach();
    std::thread(enforce_timeouts).detach();
    on_exit(at_exit, reinterpret_cast<void *>(intptr_t(getpid())));
}

cudaEvent_t watch_stream(cudaStream_t stream, const Operation &operation) {
    const cudaEvent_t done = take_event();
    if (!done || check(cudaEventRecord(done, stream), operation.what) < 0)
        return nullptr;
    std::lock_guard lock(state.mutex);
    state.transfers[done] = {operation, Clock::now(), false, done, false, false};
    return done;
}

void release_event(cudaEvent_t done) { mark(done, &Entry::is_released); }

void stop_polling() {
    std::lock_guard polling(state.polling);
    state.stopped = true;
    std::lock_guard lock(state.mutex);
    for (auto &[done, entry] : state.transfers)
        entry.has_completed = true;
}

BlockingCall::BlockingCall(const Operation &operation, bool is_exiting) {
    std::lock_guard lock(state.mutex);
    state.call = {operation, Clock::now(), is_exiting, nullptr, false, false};
}

BlockingCall::~BlockingCall() {
    std::lock_guard lock(state.mutex);
    state.call.reset();
}
