// The CUDA runtime: opening a GPU, device memory, copies to and from the host, CUDA graphs, and the profiler's events.
#include <stdio.h>

#include <vector>

#include "backend.cuh"

DeviceProperties gpu;
cudaStream_t stream;

// Uploads are staged in a ring of pinned buffers, so the caller's memory is free on return and the host can run ahead
// of the GPU. The host waits only to reuse a slot whose copies have not run yet, a whole ring later.
constexpr size_t SLOTS = 8, SLOT_BYTES = 4 << 20;
static struct {
    char *memory;
    cudaEvent_t copied[SLOTS];
    size_t slot, used;
} ring;

int check(cudaError_t status, const char *what) {
    if (status == cudaSuccess)
        return 0;
    cudaGetLastError(); // or the next launch would report it again
    return core->fail(MG_EDEVICE, "CUDA failed in %s: %s", what, cudaGetErrorString(status));
}

static bool is_capturing;
static std::vector<void *> graphs_to_destroy; // once the capture has ended

// CUDA would refuse a wait, and would capture an upload from the ring, whose contents change before the graph runs.
static int refuse_during_capture(const char *what) {
    return is_capturing ? core->fail(MG_ESTATE, "%s cannot be captured in a CUDA graph", what) : 0;
}

static int init_staging_ring() {
    for (cudaEvent_t &event : ring.copied)
        if (check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event") < 0)
            return -1;
    return check(cudaMallocHost(&ring.memory, SLOTS * SLOT_BYTES), "pinning memory");
}

static __global__ void empty_kernel() {}

// Without machine code for the GPU, the driver JIT-compiles the build's PTX. It can do that only if it is as new as
// nvcc.
static int check_kernels_load(const cudaDeviceProp &gpu, int driver) {
    const cudaError_t loaded = cudaFuncSetAttribute(empty_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 0);
    if (loaded == cudaSuccess)
        return launch("empty kernel", empty_kernel, 1, 1, 0);
    cudaGetLastError();
    return core->fail(MG_EDEVICE,
                      "%s (compute capability %d.%d, a driver for CUDA %d.%d) cannot load megac's kernels, built with "
                      "CUDA %d.%d: %s. Build megac for this GPU, with an nvcc no newer than the driver",
                      gpu.name, gpu.major, gpu.minor, driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                      CUDART_VERSION % 1000 / 10, cudaGetErrorString(loaded));
}

int init_runtime(int index, char *description, size_t size) {
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || !driver)
        return core->fail(MG_EDEVICE, "no NVIDIA driver is installed");
    if (driver / 1000 < CUDART_VERSION / 1000) // within a major version, any driver runs machine code
        return core->fail(MG_EDEVICE,
                          "the NVIDIA driver serves CUDA %d.%d, and megac was built for CUDA %d: update the driver%s",
                          driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                          driver / 1000 == 12 ? ", or build megac with CUDA 12's nvcc and install megac[cuda12]" : "");
    if (check(cudaGetDeviceCount(&count), "looking for a GPU") < 0)
        return -1;
    if (count < 1 || index < 0)
        return core->fail(MG_EDEVICE, "there is no GPU number %d: %d are visible", index, count);
    index %= count; // a scheduler may show each rank only its own GPU
    cudaDeviceProp properties;
    if (check(cudaGetDeviceProperties(&properties, index), "describing the GPU") < 0)
        return -1;
    if (properties.major < 8)
        return core->fail(MG_EDEVICE, "%s has compute capability %d.%d, and megac needs 8.0 or later", properties.name,
                          properties.major, properties.minor);
    gpu = {properties.multiProcessorCount, properties.major, properties.minor, int(properties.sharedMemPerBlockOptin)};
    if (check(cudaSetDevice(index), "opening the GPU") < 0 ||
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream") < 0 ||
        init_staging_ring() < 0 || check_kernels_load(properties, driver) < 0)
        return -1;
    snprintf(description, size, "%s, %.0f GiB, CUDA %d.%d", properties.name, properties.totalGlobalMem / 0x1p30,
             CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    return 0;
}

// During a capture only the relaxed mode allows cudaMalloc. It is safe here, since no launch of the graph repeats it.
void *cuda_allocate(size_t bytes) {
    void *data = nullptr;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t status = cudaMalloc(&data, bytes);
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (status == cudaSuccess)
        return data;
    cudaGetLastError();
    return nullptr;
}

void cuda_release(void *data, size_t) { cudaFree(data); } // cudaFree waits for running kernels

int cuda_upload(void *to, const void *from, size_t bytes) {
    if (refuse_during_capture("a copy from the host") < 0)
        return -1;
    for (size_t done = 0, part; done < bytes; done += part) {
        if (ring.used == SLOT_BYTES) {
            if (check(cudaEventRecord(ring.copied[ring.slot], stream), "an upload") < 0)
                return -1;
            ring.slot = (ring.slot + 1) % SLOTS;
            ring.used = 0;
            if (check(cudaEventSynchronize(ring.copied[ring.slot]), "an upload") < 0)
                return -1;
        }
        part = mg_min(bytes - done, SLOT_BYTES - ring.used);
        char *staged = ring.memory + ring.slot * SLOT_BYTES + ring.used;
        memcpy(staged, static_cast<const char *>(from) + done, part);
        ring.used = mg_round_up(ring.used + part, MG_ALIGNMENT);
        const cudaError_t status =
            cudaMemcpyAsync(static_cast<char *>(to) + done, staged, part, cudaMemcpyHostToDevice, stream);
        if (check(status, "an upload") < 0)
            return -1;
    }
    return 0;
}

int cuda_download(void *to, const void *from, size_t bytes) {
    if (refuse_during_capture("a copy to the host") < 0 ||
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "a download") < 0)
        return -1;
    return cuda_synchronize();
}

int cuda_synchronize() {
    return refuse_during_capture("a wait for the GPU") < 0 ? -1 : check(cudaStreamSynchronize(stream), "a kernel");
}

int cuda_synchronize_all() {
    return refuse_during_capture("a wait for the GPU") < 0 ? -1 : check(cudaDeviceSynchronize(), "a kernel");
}

// The thread-local mode leaves other threads, such as the NCCL watchdog's, free to call CUDA.
int cuda_begin_capture() {
    if (check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture") < 0)
        return -1;
    is_capturing = true;
    return 0;
}

int cuda_end_capture(void **graph) {
    cudaGraph_t captured = nullptr;
    cudaGraphExec_t executable = nullptr;
    is_capturing = false;
    cudaError_t status = cudaStreamEndCapture(stream, &captured);
    if (status == cudaSuccess && graph &&
        (status = cudaGraphInstantiateWithFlags(&executable, captured, 0)) == cudaSuccess)
        *graph = executable;
    if (captured)
        cudaGraphDestroy(captured);
    for (; !graphs_to_destroy.empty(); graphs_to_destroy.pop_back())
        cuda_destroy_graph(graphs_to_destroy.back());
    return check(status, "capturing a graph");
}

int cuda_launch_graph(void *graph) {
    return check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream), "launching a graph");
}

// A launch that is still running finishes first. Python's garbage collector may call this during a capture, which
// cudaGraphExecDestroy would invalidate.
void cuda_destroy_graph(void *graph) {
    if (is_capturing)
        graphs_to_destroy.push_back(graph);
    else
        cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph));
}

// The profiler's events, recorded in the compute stream. The next profile reuses them.
static std::vector<cudaEvent_t> events;

int cuda_record_event(int64_t number) {
    if (refuse_during_capture("a profile") < 0)
        return -1;
    for (cudaEvent_t event; int64_t(events.size()) <= number; events.push_back(event))
        if (check(cudaEventCreate(&event), "creating an event") < 0)
            return -1;
    return check(cudaEventRecord(events[number], stream), "a profile");
}

int cuda_event_time(int64_t number, double *seconds) {
    float milliseconds = 0;
    const cudaError_t status = cudaEventElapsedTime(&milliseconds, events[0], events[number]);
    *seconds = 1e-3 * milliseconds;
    return check(status, "a profile");
}
