// CUDA graphs by stream capture. A graph is the list of what was queued on its stream, with the arguments of that time.
// One stream may capture at a time, and events, by which a capture could spread to other streams, are not modeled.
#include <thread>
#include <utility>
#include <vector>

#include "memory.h"
#include "streams.h"

struct CUgraph_st {
    std::vector<std::function<void()>> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

using namespace cudasim;

namespace {
struct Capture {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    bool is_invalidated;
} current;

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaError_t invalidate() { return current.is_invalidated = true, set_error(cudaErrorStreamCaptureUnsupported); }
} // namespace

bool cudasim::is_capturing(cudaStream_t stream) { return stream && stream == current.stream; }

bool cudasim::captured(cudaStream_t stream, std::function<void()> node) {
    if (!is_capturing(stream))
        return false;
    if (current.is_invalidated)
        set_error(cudaErrorStreamCaptureInvalidated);
    current.graph->nodes.push_back(std::move(node));
    return true;
}

cudaError_t cudasim::refuse_during_capture(cudaStream_t stream) {
    return current.stream && (!stream || stream == current.stream) ? invalidate() : cudaSuccess;
}

// The rules are those of cudaThreadExchangeStreamCaptureMode's documentation.
cudaError_t cudasim::refuse_unsafe_call() {
    if (!current.stream || current.mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed)
        return cudaSuccess;
    const bool both_global = current.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    return both_global || current.thread == std::this_thread::get_id() ? invalidate() : cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    if (!stream || is_capturing(stream))
        return set_error(stream ? cudaErrorIllegalState : cudaErrorStreamCaptureUnsupported);
    if (current.stream)
        fail("two streams capture at once, which is not modeled");
    count(__func__);
    current = {stream, new CUgraph_st, mode, std::this_thread::get_id(), false};
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = nullptr;
    if (!is_capturing(stream))
        return set_error(cudaErrorIllegalState);
    if (current.mode != cudaStreamCaptureModeRelaxed && current.thread != std::this_thread::get_id())
        return set_error(cudaErrorStreamCaptureWrongThread);
    const Capture ended = std::exchange(current, {});
    if (ended.is_invalidated)
        return delete ended.graph, set_error(cudaErrorStreamCaptureInvalidated);
    return *graph = ended.graph, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    if (!graph || flags)
        return set_error(cudaErrorInvalidValue);
    count(__func__);
    return *executable = new CUgraphExec_st{*graph}, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (!executable)
        return set_error(cudaErrorInvalidValue);
    if (is_capturing(stream))
        return invalidate();
    count(__func__);
    const uint64_t before = launches;
    for (const auto &node : executable->nodes)
        node();
    count("kernels in graphs", launches - before);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return graph ? (delete graph, cudaSuccess) : set_error(cudaErrorInvalidValue);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    count(__func__);
    if (const cudaError_t refused = refuse_unsafe_call())
        return refused;
    return executable ? (delete executable, cudaSuccess) : set_error(cudaErrorInvalidValue);
}

void cudasim::queue_grid(const Launch &launch, cudaStream_t stream) {
    if (!captured(stream, [launch] { run_grid(launch); }))
        run_grid(launch);
}
