// Streams and events. Only the main thread queues or waits; any thread may query an event.
#include "streams.h"

#include <atomic>
#include <chrono>
#include <deque>
#include <set>
#include <utility>

#include "memory.h"

struct CUstream_st {
    std::deque<std::function<void()>> unawaited, unfinished;
    uint64_t queued = 0, finished = 0, launches_seen = 0;
    std::atomic<uint64_t> done = 0;
    const void *last_upload = nullptr;

    void await_until(uint64_t count) {
        for (; done < count; done++) {
            unawaited.front()();
            unawaited.pop_front();
        }
    }

    void run_until(uint64_t count) {
        await_until(count);
        for (; finished < count; finished++) {
            unfinished.front()();
            unfinished.pop_front();
        }
    }
};

struct CUevent_st {
    std::chrono::steady_clock::time_point time;
    cudaStream_t stream = nullptr;
    uint64_t queued = 0, launches = 0;

    cudaError_t wait() const { return stream ? stream->run_until(queued) : void(), cudaSuccess; }
};

using namespace cudasim;

uint64_t cudasim::launches;

static std::mutex driver_mutex;
static auto &transfer_streams = *new std::set<cudaStream_t>; // outlives destructors that free memory

void cudasim::defer(cudaStream_t stream, const void *input, std::function<void()> await, std::function<void()> finish) {
    if (!stream || (stream->launches_seen != launches && stream->last_upload != input))
        fail("a transfer's stream has not waited for the kernels before it");
    transfer_streams.insert(stream);
    stream->unawaited.push_back(std::move(await));
    stream->unfinished.push_back(std::move(finish));
    stream->queued++;
}

void cudasim::wait_for_transfers() {
    std::lock_guard lock(driver_mutex);
    for (cudaStream_t stream : transfer_streams)
        stream->await_until(stream->queued);
}

void cudasim::load_kernel(uint64_t kernel) {
    static std::set<uint64_t> loaded;
    if (std::unique_lock lock(driver_mutex); !loaded.insert(kernel).second)
        return;
    wait_for_transfers();
}

cudaError_t cudaDeviceSynchronize() {
    if (const cudaError_t refused = refuse_during_capture(nullptr))
        return refused;
    count(__func__);
    wait_for_transfers();
    for (cudaStream_t stream : transfer_streams)
        stream->run_until(stream->queued);
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return *stream = new CUstream_st, cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return transfer_streams.erase(stream), delete stream, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    static uint64_t awaited;
    if (is_capturing(stream))
        return refuse_during_capture(stream);
    if (stream && stream->queued && !stream->launches_seen)
        count("waits for other ranks");
    else if (std::exchange(awaited, launches) != launches)
        count("waits for kernels");
    if (stream)
        stream->run_until(stream->queued);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    if (is_capturing(stream) && (is_pageable(to) || is_pageable(from))) // such a copy may wait for the stream
        return refuse_during_capture(stream);
    if (captured(stream, [=] { cudaMemcpy(to, from, bytes, kind); }))
        return cudaSuccess;
    count(__func__);
    if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost)
        count(kind == cudaMemcpyHostToDevice ? "bytes uploaded" : "bytes downloaded", bytes);
    if (stream) {
        stream->run_until(stream->queued);
        stream->last_upload = kind == cudaMemcpyHostToDevice ? to : nullptr;
    }
    return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (is_capturing(stream))
        fail("a capturing stream waits for an event, which is not modeled");
    if (stream)
        stream->launches_seen = event->launches;
    return event->wait();
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    if (is_capturing(stream))
        fail("a capturing stream records an event, which is not modeled");
    *event = {std::chrono::steady_clock::now(), stream, stream ? stream->queued : 0, launches};
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    std::lock_guard lock(driver_mutex);
    return event->stream && event->stream->done < event->queued ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    const cudaError_t refused = refuse_unsafe_call();
    return refused ? refused : (count(__func__), event->wait());
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return cudaSuccess;
}
