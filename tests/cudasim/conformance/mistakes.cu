// Correct kernels in which one mistake at a time can be switched on. `mistakes` runs them as they should be,
// `mistakes NAME` with that mistake, and `mistakes list` prints the table below for run.sh.
#include <string>

#include "harness.cuh"

// Name, what the GPU must say, what the simulator must say. Races and hangs are not run on the GPU.
// clang-format off
#define MISTAKES(X)                                                                       \
  X(missing_syncthreads,     "",           "wrong result")                                \
  X(missing_syncwarp,        "",           "wrong result")                                \
  X(unwritten_shared,        "",           "wrong result")                                \
  X(unwritten_global,        "",           "wrong result")                                \
  X(missing_cp_async_wait,   "",           "wrong result")                                \
  X(missing_mbarrier_wait,   "",           "wrong result")                                \
  X(missing_wgmma_wait,      "",           "wrong result")                                \
  X(buffer_released_early,   "",           "wrong result")                                \
  X(store_source_reused,     "",           "wrong result")                                \
  X(missing_store_wait,      "",           "store in flight")                             \
  X(missing_proxy_fence,     "",           "no fence_proxy_async")                        \
  X(sum_read_before_wait,   "",           "wrong result")                                 \
  X(turn_passed_early,      "",           "in flight: no bulk_wait")                      \
  X(missing_threadfence,    "",           "acquired no release")                          \
  X(missing_global_fence,   "",           "no fence_proxy_async_global")                  \
  X(waits_for_later_block,  "",           "4 that cannot start")                          \
  X(missing_wgmma_fence,     "",           "no wgmma_fence")                              \
  X(accumulator_not_named,   "",           "does not name")                               \
  X(descriptor_varies,       "",           "disagree on the instruction")                 \
  X(wrong_byte_count,        "",           "missing 0 arrivals and 16 bytes")             \
  X(uninitialised_mbarrier,  "",           "not initialised")                             \
  X(barrier_count_too_high,  "",           "named barrier 1 .128 of 160")                 \
  X(divergent_shuffle,       "",           "wait in a shuffle")                           \
  X(too_many_registers,      "",           "wait in setmaxnreg_inc")                      \
  X(global_overrun,          "",           "write outside the|use-after-poison")          \
  X(shared_overrun,          "",           "write past the|use-after-poison")             \
  X(host_reads_device,       "",           "dereferenced by the host")                    \
  X(host_pointer_argument,   "",           "ordinary host memory")                        \
  X(misaligned_vector,       "error 716",  "misaligned address")                          \
  X(misaligned_ldmatrix,     "error 716",  "ldmatrix.*misaligned")                        \
  X(misaligned_cp_async,     "error 716",  "cp_async.*misaligned")                        \
  X(misaligned_tma_buffer,   "error 716",  "tma_load.*misaligned")                        \
  X(misaligned_tma_origin,   "error 715",  "inner coordinate")                            \
  X(negative_store_origin,   "error 715",  "negative coordinate")                         \
  X(too_many_threads,        "error",      "invalid block")                               \
  X(grid_too_tall,           "error",      "invalid grid")                                \
  X(empty_grid,              "error",      "invalid grid")                                \
  X(shared_not_opted_in,     "error",      "need a larger")                               \
  X(static_shared_forgotten, "error",      "need a larger")
// clang-format on
#define AS_ENUMERATOR(name, gpu, sim) name,
#define AS_ROW(name, gpu, sim) {#name, gpu, sim},
enum Mistake { MISTAKES(AS_ENUMERATOR) none };
const char *const kMistakes[][3] = {MISTAKES(AS_ROW)};

// Without a mistake, the kernels in turn set all 128 elements of `out` to 1, multiply them by 1 and add 1.
__global__ void plain(Mistake m, const float *ones, float *out) {
    __shared__ float exchange[128];
    const int t = threadIdx.x;
    float *scratch = dynamic_smem<float>();
    scratch[m == shared_overrun ? t + 1 : t] = 1;
    if (m != unwritten_shared || t != 5 || blockIdx.x == 0)
        exchange[t] = 1;
    if (m != missing_syncthreads)
        __syncthreads();
    float value = exchange[t ^ 64];
    if (m != missing_syncthreads)
        scratch[t] = 0, __syncthreads(), scratch[t] = value;
    if (m != missing_syncwarp)
        __syncwarp();
    value *= scratch[t ^ 1];
    if (m != divergent_shuffle || t % 32 < 16)
        value = __shfl_xor_sync(~0u, value, 1);
    barrier_sync(1, m == barrier_count_too_high ? 160 : 128);
    const float4 four = *reinterpret_cast<const float4 *>(ones + (m == misaligned_vector ? 2 : 4));
    if (blockIdx.x == 0 || (m == unwritten_global && t == 9))
        return;
    out[m == global_overrun ? t + 1 : t] = value * four.x * four.y * four.z * four.w;
}

__global__ void __launch_bounds__(384, 1) share_registers(Mistake m) {
    if (threadIdx.x >= 128)
        setmaxnreg_inc<240>();
    else
        m == too_many_registers ? setmaxnreg_dec<40>() : setmaxnreg_dec<24>();
}

__global__ void copy_async(Mistake m, const float *ones, float *out) {
    __shared__ __align__(16) float staged[129][4];
    cp_async(staged[threadIdx.x], ones + (m == misaligned_cp_async ? 2 : 4));
    cp_async_commit();
    if (m != missing_cp_async_wait)
        cp_async_wait<0>();
    __syncthreads();
    uint32_t fragment[1];
    ldmatrix(fragment, &staged[threadIdx.x][m == misaligned_ldmatrix ? 2 : 0]);
    out[threadIdx.x] *= __uint_as_float(fragment[0]);
}

// Loads B by TMA, writes A by hand, multiplies, and stores 128 results by TMA.
__global__ void pipeline(Mistake m, const __grid_constant__ CUtensorMap ones, const __grid_constant__ CUtensorMap out) {
    struct Storage {
        bf16 a[64 * 16], b[2][32 * 16];
        float result[128];
        uint64_t full;
    } &smem = *dynamic_smem<Storage>();
    const int t = threadIdx.x;
    auto load = [&] {
        mbarrier_arrive_expect_tx(&smem.full, sizeof smem.b[0] + (m == wrong_byte_count ? 16 : 0));
        tma_load(smem.b[0] + (m == misaligned_tma_buffer ? 8 : 0), ones, {m == misaligned_tma_origin ? 4 : 8, 0},
                 &smem.full);
    };
    if (t == 0 && m != uninitialised_mbarrier)
        mbarrier_init(&smem.full, 1), fence_proxy_async();
    __syncthreads();
    if (t == 0)
        load();
    for (int i = t; i < 64 * 16; i += 128)
        smem.a[i] = bf16(1.f / 16);
    if (m != missing_proxy_fence)
        fence_proxy_async();
    __syncthreads();
    if (m != missing_mbarrier_wait)
        mbarrier_wait(&smem.full, 0);

    float sums[16] = {};
    const uint64_t a = smem_descriptor(smem.a + (m == descriptor_varies ? t % 2 * 8 : 0), Swizzle::B32, 0, 256);
    if (m != missing_wgmma_fence)
        wgmma_fence(sums);
    wgmma_ss<bf16>(sums, a, smem_descriptor(smem.b[0], Swizzle::B32, 0, 256));
    wgmma_commit();
    if (m == accumulator_not_named)
        wgmma_wait<0>();
    if (m != missing_wgmma_wait && m != buffer_released_early)
        wgmma_wait<0>(sums);
    if (m == missing_wgmma_wait)
        smem.result[t] = sums[0];
    __syncthreads();
    mbarrier_wait(&smem.full, 0);
    __syncthreads();
    if (t == 0)
        load(); // the next tile, into the same buffer
    wgmma_wait<0>(sums);
    if (m != missing_wgmma_wait)
        smem.result[t] = sums[0];
    fence_proxy_async();
    __syncthreads();
    mbarrier_wait(&smem.full, 1);
    if (t)
        return;

    tma_reduce_add(out, {0, m == negative_store_origin ? -1 : 0}, smem.result);
    bulk_commit();
    if (m == store_source_reused)
        smem.result[0] = 7, fence_proxy_async();
    if (m != missing_store_wait)
        bulk_wait_read<0>();
}

// Blocks of one thread take turns at adding 1 to four floats. Each checks the sum that it leaves.
__global__ void take_turns(Mistake m, int *ticket, int *turn, int *right, float *sums) {
    __shared__ __align__(16) float ones[4];
    for (float &one : ones)
        one = 1;
    fence_proxy_async();
    const int drawn = atomicAdd(ticket, 1), mine = m == waits_for_later_block ? gridDim.x - 1 - drawn : drawn;
    while (atomicAdd(turn, 0) != mine)
        __nanosleep(100);
    __threadfence();
    if (m != missing_global_fence)
        fence_proxy_async_global();
    bulk_reduce_add(sums, ones, sizeof ones);
    bulk_commit();
    bulk_wait_read<0>();
    const volatile float *sum = sums;
    const float early = m == sum_read_before_wait ? *sum : 0;
    if (m != turn_passed_early)
        bulk_wait<0>();
    fence_proxy_async_global();
    atomicAdd(right, (m == sum_read_before_wait ? early : *sum) == mine + 1);
    if (m != missing_threadfence)
        __threadfence();
    atomicExch(turn, mine + 1);
}

int run(Mistake m) {
    const std::vector<float> host_ones(128, 1);
    DeviceArray<float> ones(host_ones);
    DeviceArray<bf16> b(std::vector<bf16>(32 * 32, bf16(1.f)));
    float *out; // straight from cudaMalloc
    CHECK(cudaMalloc(&out, 512));
    CUtensorMap b_map, out_map;
    CHECK(encode_tensor_map(&b_map, b.data, {32, 32}, {32}, {16, 32}, Swizzle::B32));
    CHECK(encode_tensor_map(&out_map, out, {64, 2}, {64}, {64, 2}, Swizzle::None));

    const dim3 grid(m == empty_grid ? 0 : 2, m == grid_too_tall ? 65536 : 1);
    const size_t shared = m == shared_not_opted_in ? 49 << 10 : m == static_shared_forgotten ? 48 << 10 : 512;
    LAUNCH(plain, grid, m == too_many_threads ? 1025 : 128, shared, 0, m,
           m == host_pointer_argument ? host_ones.data() : ones.data, out);
    CHECK(cudaGetLastError());
    LAUNCH(share_registers, 1, 384, 0, 0, m);
    LAUNCH(copy_async, 1, 128, 0, 0, m, ones.data, out);
    LAUNCH(pipeline, 1, 128, 8192, 0, m, b_map, out_map);
    DeviceArray<int> counters(std::vector<int>(3, 0));
    DeviceArray<float> sums(std::vector<float>(4, 0));
    LAUNCH(take_turns, 8, 1, 0, 0, m, counters.data, counters.data + 1, counters.data + 2, sums.data);
    CHECK(cudaDeviceSynchronize());
    expect(same(counters.read(), {8, 8, 8}), "wrong result");

    std::vector<float> got(128);
    CHECK(cudaMemcpy(got.data(), out, 512, cudaMemcpyDeviceToHost));
    if (m == host_reads_device)
        got[0] = out[0];
    CHECK(cudaFree(out));
    expect(same(got, std::vector<float>(128, 2)), "wrong result");
    return summary();
}

int main(int argc, char **argv) {
    if (argc < 2)
        return run(none);
    for (int m = 0; m < none; ++m) {
        if (argv[1] == std::string("list"))
            printf("%s;%s;%s\n", kMistakes[m][0], kMistakes[m][1], kMistakes[m][2]);
        if (argv[1] == std::string(kMistakes[m][0]))
            return run(Mistake(m));
    }
    return argv[1] != std::string("list");
}
