// Transfers that are pending on streams, and the calls that wait for all of them.
#pragma once
#include "cudasim.h"

namespace cudasim {

// `await` returns once the other ranks have done their part. `finish` takes effect as late as it may: when something
// waits for its stream. `stream` must already have waited for every kernel launched so far, since any of them may have
// written the input, unless it has uploaded that itself.
CUDASIM_EXPORT void defer(cudaStream_t stream, const void *input, std::function<void()> await,
                          std::function<void()> finish);

// Blocks until every pending transfer can end, as cudaFree does. Meanwhile cudaEventQuery blocks in other threads.
CUDASIM_EXPORT void wait_for_transfers();

// A kernel is loaded at its first launch, which waits for the whole device. Call it before taking a DeviceAccess.
void load_kernel(uint64_t kernel);

// Stream capture (graphs.cc). `captured` adds the node to the stream's graph, or returns false if there is none.
CUDASIM_EXPORT bool is_capturing(cudaStream_t stream);
CUDASIM_EXPORT bool captured(cudaStream_t stream, std::function<void()> node);
// These invalidate the capture and return an error: the first if this stream, or given NULL any stream, is capturing,
// and the second if the capture's mode forbids this thread calls such as cudaMalloc.
cudaError_t refuse_during_capture(cudaStream_t stream);
cudaError_t refuse_unsafe_call();

} // namespace cudasim
