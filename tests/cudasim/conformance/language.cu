// Plain CUDA: indices, barriers, shuffles, votes, atomics, conversions and the runtime API.
#include <algorithm>
#include <numeric>

#include "harness.cuh"

__global__ void write_indices(unsigned *out) {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const unsigned first_in_warp = __shfl_sync(~0u, thread, 0);
    out[block * blockDim.x * blockDim.y * blockDim.z + thread] = block * 1000 + first_in_warp;
}

void test_indices() {
    DeviceArray<unsigned> out(24 * 60);
    LAUNCH(write_indices, dim3(2, 3, 4), dim3(5, 4, 3), 0, 0, out.data);
    std::vector<unsigned> want(out.size);
    for (size_t i = 0; i < want.size(); ++i)
        want[i] = i / 60 * 1000 + i % 60 / 32 * 32;
    expect(same(out.read(), want), "3-D indices and a partial warp");
}

constexpr int kWarpResults = 11;
__global__ void warp_operations(int *out, int width, int delta) {
    const int lane = threadIdx.x;
    int *mine = out + lane * kWarpResults;
    mine[0] = __shfl_sync(~0u, lane, lane * 7 + delta, width);
    mine[1] = __shfl_up_sync(~0u, lane, delta, width);
    mine[2] = __shfl_down_sync(~0u, lane, delta, width);
    mine[3] = __shfl_xor_sync(~0u, lane, delta, width);
    mine[4] = int(__shfl_xor_sync(~0u, 1e15 + lane, 1) - 1e15);
    mine[5] = __ballot_sync(~0u, lane % 3 == 0);
    mine[6] = !!__any_sync(~0u, lane == width);
    mine[7] = !!__all_sync(~0u, lane < width);
    mine[8] = lane < 16 ? __shfl_sync(0x0000ffff, lane, 3) : __ballot_sync(0xffff0000, lane & 1);
    __syncwarp();
    mine[9] = elect_one();
    mine[10] = 0;
    if (lane >= 20)
        return;
    mine[10] = __ballot_sync(~0u, true);
}

void test_warp_operations(int width, int delta) {
    DeviceArray<int> out(32 * kWarpResults);
    LAUNCH(warp_operations, 1, 32, 0, 0, out.data, width, delta);
    std::vector<int> want;
    for (int lane = 0; lane < 32; ++lane) {
        const int base = lane / width * width, in_group = lane % width;
        want.insert(want.end(), {base + (lane * 7 + delta) % width, in_group >= delta ? lane - delta : lane,
                                 in_group + delta < width ? lane + delta : lane,
                                 (lane ^ delta) < base + width ? lane ^ delta : lane, lane ^ 1, 0x49249249, width < 32,
                                 width == 32, lane < 16 ? 3 : int(0xaaaa0000), lane == 0, lane < 20 ? 0xfffff : 0});
    }
    expect(same(out.read(), want), "shuffles and votes, width %d, delta %d", width, delta);
}

// Static shared memory in templates and device functions, next to dynamic shared memory.
template <class T> __device__ T block_sum(T value) {
    __shared__ T partial[32];
    for (int step = 16; step; step /= 2)
        value += __shfl_xor_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0)
        partial[threadIdx.x / 32] = value;
    __syncthreads();
    T sum = 0;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp)
        sum += partial[warp];
    return sum;
}
template <class T, int Scale> __global__ void reverse_and_sum(const T *in, T *out) {
    T *staged = dynamic_smem<T>();
    staged[threadIdx.x] = in[blockIdx.x * blockDim.x + threadIdx.x];
    const T sum = block_sum(staged[threadIdx.x]);
    out[blockIdx.x * blockDim.x + threadIdx.x] =
        Scale * staged[blockDim.x - 1 - threadIdx.x] + sum + smem_address(staged) % 1024;
}

void test_shared_memory() {
    const auto in = random_integers<float>(3 * 1024, 100);
    DeviceArray<float> device_in(in), out(in.size());
    LAUNCH((reverse_and_sum<float, 2>), 3, 1024, 4096, 0, device_in.data, out.data);
    std::vector<float> want(in.size());
    for (size_t i = 0; i < in.size(); ++i)
        want[i] = std::accumulate(&in[i & ~1023], &in[i & ~1023] + 1024, 2 * in[i ^ 1023]);
    expect(same(out.read(), want), "static and dynamic shared memory");
}

__global__ void counting_barriers(int *out) {
    const int count = __syncthreads_count(threadIdx.x % 4 == 0), any = __syncthreads_or(threadIdx.x == 77);
    const int all = __syncthreads_and(threadIdx.x != 77);
    if (threadIdx.x >= 64)
        return;
    __syncthreads(); // threads that have exited do not hold it up
    if (threadIdx.x == 0)
        out[0] = count, out[1] = !!any, out[2] = !!all;
}

__global__ void atomics(int *ints, float *sum) {
    __shared__ int lock, guarded;
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (threadIdx.x == 0)
        lock = guarded = 0;
    __syncthreads();
    atomicAdd(&ints[0], i), atomicSub(&ints[1], 1), atomicMax(&ints[2], i), atomicMin(&ints[3], -i);
    atomicOr(&ints[4], 1 << i % 20), atomicXor(&ints[5], i * i), atomicAnd(&ints[6], ~(1 << i % 8));
    atomicInc(reinterpret_cast<unsigned *>(&ints[7]), 99), atomicAdd(&sum[6], 0.5f);
    atomicAdd(reinterpret_cast<float4 *>(sum), make_float4(1, 2, 3, 4));
    atomicAdd(reinterpret_cast<float2 *>(sum + 4), make_float2(5, 6));
    if (threadIdx.x % 32 == 0) {
        while (atomicCAS(&lock, 0, 1)) {
        }
        const int seen = *static_cast<volatile int *>(&guarded);
        __nanosleep(100);
        *static_cast<volatile int *>(&guarded) = seen + 1;
        __threadfence_block();
        atomicExch(&lock, 0);
    }
    __syncthreads();
    if (threadIdx.x == 0)
        atomicAdd(&ints[8], guarded);
}

void test_barriers_and_atomics() {
    DeviceArray<int> out(3), ints(std::vector<int>{0, 0, 0, 0, 0, 0, -1, 0, 0});
    DeviceArray<float> sum(std::vector<float>(7));
    LAUNCH(counting_barriers, 1, 128, 0, 0, out.data);
    expect(same(out.read(), {32, 1, 0}), "counting barriers");
    setenv("CUDASIM_UNORDERED_SUMS", "1", 1);
    LAUNCH(atomics, 4, 128, 0, 0, ints.data, sum.data);
    unsetenv("CUDASIM_UNORDERED_SUMS");
    int squares = 0;
    for (int i = 0; i < 512; ++i)
        squares ^= i * i;
    expect(same(ints.read(), {511 * 256, -512, 511, -511, 0xfffff, squares, -256, 12, 16}), "integer atomics");
    expect(same(sum.read(), {512, 1024, 1536, 2048, 2560, 3072, 256}), "float atomics");
}

// Rounds to `digits` significant bits, ties to even, with gradual underflow below 2^min_exponent.
float round_to(float x, int digits, int min_exponent, float largest, float overflow) {
    const double unit = ldexp(1, std::max(ilogbf(x), min_exponent) - digits + 1), rounded = nearbyint(x / unit) * unit;
    return fabs(rounded) > largest ? copysignf(overflow, x) : rounded;
}

constexpr int kConversions = 9;
__global__ void convert(const float2 *in, float *out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const float2 x = __ldg(&in[i]), b = unpack<bf16>(pack<bf16>(x.x, x.y)), h = unpack<fp16>(pack<fp16>(x.x, x.y));
    const float results[kConversions] = {b.x,
                                         b.y,
                                         h.x,
                                         h.y,
                                         __bfloat162float(__float2bfloat16(x.x)),
                                         __bfloat1622float2(__floats2bfloat162_rn(x.x, x.y)).y,
                                         __high2float(__float22half2_rn(x)),
                                         float(e4m3(x.x)),
                                         __low2float(__hmul2(__float22bfloat162_rn(x), __floats2bfloat162_rn(3, 1)))};
    for (int j = 0; j < kConversions; ++j)
        out[i * kConversions + j] = results[j];
}

void test_conversions() {
    std::vector<float> in(8192), want;
    for (float &x : in)
        x = ldexpf(int(generator() % 8192) - 4096, int(generator() % 48) - 40); // many ties
    auto to_bf16 = [](float x) { return round_to(x, 8, -126, 3e38f, INFINITY); };
    auto to_fp16 = [](float x) { return round_to(x, 11, -14, 65504, INFINITY); };
    for (size_t i = 0; i < in.size(); i += 2) {
        const float x = in[i], y = in[i + 1];
        want.insert(want.end(), {to_bf16(x), to_bf16(y), to_fp16(x), to_fp16(y), to_bf16(x), to_bf16(y), to_fp16(y),
                                 round_to(x, 4, -6, 448, 448), to_bf16(3 * to_bf16(x))});
    }
    DeviceArray<float> device_in(in), out(want.size());
    LAUNCH(convert, 16, 256, 0, 0, reinterpret_cast<float2 *>(device_in.data), out.data);
    expect(same(out.read(), want), "bf16, fp16 and e4m3 rounding");
}

__global__ void approximations(float4 *out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const float x = (i - 4095.5f) / 512;
    out[i] = make_float4(ex2_approx(x), tanh_approx(x), __expf(x), rsqrtf(fabsf(x)));
}
__global__ void scalars(float *out, float minus_infinity, unsigned bits) {
    const float results[] = {
        ex2_approx(minus_infinity),   ex2_approx(-130),   tanh_approx(minus_infinity),     float(__popc(bits)),
        float(__ffs(bits)),           float(__clz(bits)), float(__umulhi(bits, 1u << 28)), float(min(3, -4)),
        max(minus_infinity * 0, 2.f), __fdividef(1, 4)};
    for (int i = 0; i < 10; ++i)
        out[i] = results[i];
}

void test_math() {
    DeviceArray<float4> out(8192);
    LAUNCH(approximations, 32, 256, 0, 0, out.data);
    const auto got = out.read();
    double worst[4] = {};
    for (int i = 0; i < 8192; ++i) {
        const double x = (i - 4095.5) / 512;
        const double ratios[] = {got[i].x / exp2(x), got[i].y / tanh(x), got[i].z / exp(x), got[i].w * sqrt(fabs(x))};
        for (int j = 0; j < 4; ++j)
            worst[j] = fmax(worst[j], std::isnan(ratios[j]) ? 1 : fabs(ratios[j] - 1));
    }
    printf("worst relative errors: ex2 %.1e, tanh %.1e, __expf %.1e, rsqrtf %.1e\n", worst[0], worst[1], worst[2],
           worst[3]);
    expect(worst[0] < 1e-6 && worst[1] < 5e-4 && worst[2] < 2e-6 && worst[3] < 1e-6, "approximate functions");
    DeviceArray<float> results(10);
    LAUNCH(scalars, 1, 1, 0, 0, results.data, -INFINITY, 0xf0u);
    expect(same(results.read(), {0, 0, -1, 4, 5, 24, 15, -4, 2, 0.25f}), "scalar functions");
}

__global__ void add_one(int *values) { ++values[threadIdx.x]; }
thread_local int host_thread_local = 42;

void test_runtime() {
    cudaDeviceProp device;
    int processors;
    CHECK(cudaGetDeviceProperties(&device, 0));
    CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    printf("%s, %d multiprocessors\n", device.name, processors);
    expect(device.major == 9 && device.minor == 0 && device.multiProcessorCount == processors &&
               device.warpSize == 32 && device.sharedMemPerBlock == 48 << 10 &&
               device.sharedMemPerBlockOptin == 227 << 10 && device.sharedMemPerMultiprocessor == 228 << 10 &&
               device.maxThreadsPerMultiProcessor == 2048,
           "device properties");

    cudaStream_t stream;
    cudaEvent_t done;
    int *pinned;
    DeviceArray<int> values(4);
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreateWithFlags(&done, cudaEventDisableTiming));
    CHECK(cudaMallocHost(&pinned, 16));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemsetAsync(values.data, 1, 16, stream));
    LAUNCH(add_one, 1, 4, 0, stream, values.data);
    CHECK(cudaMemcpyAsync(pinned, values.data, 16, cudaMemcpyDefault, stream));
    LAUNCH(add_one, 1, 4, 0, stream, pinned);
    CHECK(cudaEventRecord(done, stream));
    CHECK(cudaStreamWaitEvent(0, done));
    CHECK(cudaStreamSynchronize(0));
    expect(pinned[3] == 0x01010103, "streams, events and pinned memory");
    CHECK(cudaFreeHost(pinned));
    CHECK(cudaEventDestroy(done));
    CHECK(cudaStreamDestroy(stream));

    void *huge;
    expect(cudaMalloc(&huge, size_t{1} << 40) == cudaErrorMemoryAllocation, "out of memory");
    expect(cudaGetLastError() == cudaErrorMemoryAllocation && cudaGetLastError() == cudaSuccess, "last error");
    expect(cudaFuncSetAttribute(add_one, cudaFuncAttributeMaxDynamicSharedMemorySize, 227 << 10) == cudaSuccess &&
               cudaFuncSetAttribute(add_one, cudaFuncAttributeMaxDynamicSharedMemorySize, (227 << 10) + 1) ==
                   cudaErrorInvalidValue &&
               cudaGetLastError() == cudaErrorInvalidValue,
           "the shared-memory limit");
    expect(host_thread_local == 42, "launches leave the host's thread-locals alone");
}

void test_graphs() {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    DeviceArray<int> values(std::vector<int>(4, 5)), others(std::vector<int>(4, 5));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaDeviceSynchronize());
    int *argument = values.data;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    CHECK(cudaMemsetAsync(argument, 0, 4, stream));
    LAUNCH(add_one, 1, 4, 0, stream, argument);
    CHECK(cudaStreamEndCapture(stream, &graph));
    argument = others.data;
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cudaGraphDestroy(graph));
    expect(same(values.read(), {5, 5, 5, 5}), "nothing runs during a capture");
    for (int i = 0; i < 2; i++)
        CHECK(cudaGraphLaunch(executable, stream));
    CHECK(cudaStreamSynchronize(stream));
    expect(same(values.read(), {1, 7, 7, 7}) && same(others.read(), {5, 5, 5, 5}), "a graph keeps its arguments");
    CHECK(cudaGraphExecDestroy(executable));

    const auto is_refused = [&](auto call) {
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        const cudaError_t status = call(), ended = cudaStreamEndCapture(stream, &graph);
        cudaGetLastError();
        if (ended == cudaSuccess)
            CHECK(cudaGraphDestroy(graph));
        return status == cudaErrorStreamCaptureUnsupported && ended == cudaErrorStreamCaptureInvalidated;
    };
    void *memory = nullptr;
    expect(is_refused([&] { return cudaStreamSynchronize(stream); }), "a wait for a capturing stream");
    expect(is_refused([&] { return cudaDeviceSynchronize(); }), "a wait for the device during a capture");
    expect(is_refused([&] { return cudaMalloc(&memory, 4); }), "cudaMalloc during a capture");
#ifdef CUDASIM // a driver may let some such copies pass
    int pageable;
    expect(is_refused([&] { return cudaMemcpyAsync(&pageable, argument, 4, cudaMemcpyDeviceToHost, stream); }),
           "a copy to pageable memory during a capture");
#endif
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    expect(!is_refused([&] { return cudaMalloc(&memory, 4); }) && memory, "cudaMalloc in the relaxed mode");
    CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    CHECK(cudaFree(memory));
    CHECK(cudaStreamDestroy(stream));
}

int main() {
    test_indices();
    for (int width : {4, 16, 32})
        for (int delta : {1, 3, 16})
            test_warp_operations(width, delta);
    test_shared_memory();
    test_barriers_and_atomics();
    test_conversions();
    test_math();
    test_runtime();
    test_graphs();
    return summary();
}
