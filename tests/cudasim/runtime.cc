// The rest of the runtime API: errors, the device's description and kernel attributes.
#include <cstdlib>
#include <map>
#include <utility>

#include "block.h"
#include "memory.h"
#include "streams.h"

namespace cudasim {
namespace {
thread_local cudaError_t last_error;
std::mutex attribute_mutex;
std::map<const void *, size_t> dynamic_shared_limits;
// The environment can make it report another card, or another driver.
int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
constexpr int kNewestMajor = 12; // for later cards, it acts as a driver that cannot compile the PTX
const size_t shared_bytes = setting("CUDASIM_SHARED_KB", kMaxSharedBytes >> 10) << 10;
const cudaDeviceProp kH100{"NVIDIA H100 (cudasim)",
                           setting("CUDASIM_MAJOR", 9),
                           setting("CUDASIM_MINOR", 0),
                           132,
                           32,
                           kMaxThreads,
                           2048,
                           50 << 20,
                           kDeviceBytes,
                           kDefaultSharedBytes,
                           shared_bytes,
                           228 << 10};
} // namespace

cudaError_t set_error(cudaError_t error) { return last_error = error; }

size_t shared_bytes_per_block() { return shared_bytes; }

size_t dynamic_shared_limit(const void *kernel) {
    std::lock_guard lock(attribute_mutex);
    return dynamic_shared_limits[kernel];
}
} // namespace cudasim

using namespace cudasim;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess:
        return "no error";
    case cudaErrorInvalidValue:
        return "invalid argument";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorNotReady:
        return "device not ready";
    case cudaErrorUnsupportedPtxVersion:
        return "the provided PTX was compiled with an unsupported toolchain";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorIllegalState:
        return "the operation cannot be performed in the present state";
    case cudaErrorStreamCaptureUnsupported:
        return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
        return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureWrongThread:
        return "attempt to terminate a thread-local capture sequence from another thread";
    }
    return "unrecognized error code";
}

cudaError_t cudaDriverGetVersion(int *version) {
    return *version = setting("CUDASIM_DRIVER", CUDART_VERSION), cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? set_error(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    return *properties = kH100, cudaSetDevice(device);
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
        *value = kH100.multiProcessorCount;
        break;
    case cudaDevAttrComputeCapabilityMajor:
        *value = kH100.major;
        break;
    case cudaDevAttrComputeCapabilityMinor:
        *value = kH100.minor;
        break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        *value = kH100.sharedMemPerBlockOptin;
        break;
    }
    return cudaSetDevice(device);
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    if (kH100.major > kNewestMajor)
        return set_error(cudaErrorUnsupportedPtxVersion);
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return cudaSuccess;
    if (size_t(value) > shared_bytes)
        return set_error(cudaErrorInvalidValue);
    std::lock_guard lock(attribute_mutex);
    dynamic_shared_limits[kernel] = value;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **entry, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
    *entry = strcmp(symbol, "cuTensorMapEncodeTiled") ? nullptr : reinterpret_cast<void *>(&cuTensorMapEncodeTiled);
    if (status)
        *status = *entry ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    return captured(stream, [=] { cudaMemset(to, value, bytes); }) ? cudaSuccess : cudaMemset(to, value, bytes);
}
