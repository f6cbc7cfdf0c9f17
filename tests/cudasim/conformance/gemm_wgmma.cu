// C[M][N] = A * B as a persistent, warp-specialised TMA + wgmma pipeline, for every pair of operand majors.
// With a size as its argument, it times the square GEMM of that size.
#include <algorithm>

#include "harness.cuh"

constexpr int kTileM = 128, kTileN = 256, kTileK = 64, kStages = 4;
constexpr int kPanelBytes = 64 * 128; // 64 lines of 128 swizzled bytes
constexpr int kBandTiles = 16;        // tiles run down bands this tall, so that neighbours share operands in L2

struct Storage {
    char a[kStages][kTileM / 64][kPanelBytes], b[kStages][kTileN / 64][kPanelBytes];
    char c[2][2][kPanelBytes]; // two staging buffers for each consumer warpgroup
    uint64_t full[kStages], empty[kStages];
};

template <Major M, int Rows>
__device__ void load_operand(char *tile, const CUtensorMap &map, int row, int k, uint64_t *bar) {
    if constexpr (M == Major::K)
        tma_load(tile, map, {k, row}, bar);
    else
        for (int i = 0; i < Rows / 64; ++i)
            tma_load(tile + i * kPanelBytes, map, {row + 64 * i, k}, bar);
}
template <Major M> __device__ uint64_t operand(const char *tile, int k) {
    return advance_descriptor(smem_descriptor(tile, Swizzle::B128, kPanelBytes, 1024), k * (M == Major::K ? 2 : 128));
}

__device__ int2 tile_origin(int tile, int tiles_m, int tiles_n) {
    const int first = tile / (kBandTiles * tiles_n) * kBandTiles, height = min(kBandTiles, tiles_m - first);
    const int in_band = tile % (kBandTiles * tiles_n);
    return make_int2((first + in_band % height) * kTileM, in_band / height * kTileN);
}

template <class T, Major A, Major B>
__global__ void __launch_bounds__(384, 1)
    gemm(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
         const __grid_constant__ CUtensorMap c, int tiles_m, int tiles_n, int steps) {
    Storage &smem = *dynamic_smem<Storage>();
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
    if (threadIdx.x < kStages) {
        mbarrier_init(&smem.full[threadIdx.x], 1);
        mbarrier_init(&smem.empty[threadIdx.x], 8); // one arrival for each consumer warp
        fence_proxy_async();
    }
    __syncthreads();

    unsigned iteration =
        0; // counts K steps across tiles: the stage is iteration % kStages, its use iteration / kStages
    if (warpgroup == 2) {
        setmaxnreg_dec<40>();
        if (thread >= 32 || !elect_one())
            return;
        for (int tile = blockIdx.x; tile < tiles_m * tiles_n; tile += gridDim.x) {
            const int2 origin = tile_origin(tile, tiles_m, tiles_n);
            for (int step = 0; step < steps; ++step, ++iteration) {
                const int stage = iteration % kStages;
                mbarrier_wait(&smem.empty[stage], ~(iteration / kStages) & 1);
                mbarrier_arrive_expect_tx(&smem.full[stage], sizeof smem.a[0] + sizeof smem.b[0]);
                load_operand<A, kTileM>(smem.a[stage][0], a, origin.x, step * kTileK, &smem.full[stage]);
                load_operand<B, kTileN>(smem.b[stage][0], b, origin.y, step * kTileK, &smem.full[stage]);
            }
        }
    } else {
        setmaxnreg_inc<232>();
        float sums[kTileN / 2];
        auto release_previous_stage = [&] {
            if (thread % 32 == 0)
                mbarrier_arrive(&smem.empty[(iteration - 1) % kStages]);
        };
        for (int tile = blockIdx.x; tile < tiles_m * tiles_n; tile += gridDim.x) {
            for (int step = 0; step < steps; ++step, ++iteration) {
                const int stage = iteration % kStages;
                mbarrier_wait(&smem.full[stage], iteration / kStages & 1);
                wgmma_fence(sums);
#pragma unroll
                for (int k = 0; k < kTileK; k += 16)
                    wgmma_ss<T, A, B>(sums, operand<A>(smem.a[stage][warpgroup], k), operand<B>(smem.b[stage][0], k),
                                      step || k);
                wgmma_commit();
                wgmma_wait<1>();
                if (step)
                    release_previous_stage();
            }
            wgmma_wait<0>(sums);
            release_previous_stage();

            const int2 origin = tile_origin(tile, tiles_m, tiles_n);
#pragma unroll
            for (int panel = 0; panel < kTileN / 64; ++panel) {
                char *staging = smem.c[warpgroup][panel % 2];
                if (thread == 0)
                    bulk_wait_read<1>();
                barrier_sync(1 + warpgroup, 128);
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const float *s = sums + 32 * panel + 8 * i;
                    const int row = thread / 32 * 16 + thread % 16, column = 16 * i + thread % 32 / 16 * 8;
                    stmatrix(staging + swizzled(Swizzle::B128, row * 128 + column * 2),
                             {pack<T>(s[0], s[1]), pack<T>(s[2], s[3]), pack<T>(s[4], s[5]), pack<T>(s[6], s[7])});
                }
                fence_proxy_async();
                barrier_sync(1 + warpgroup, 128);
                if (thread == 0) {
                    tma_store(c, {origin.y + 64 * panel, origin.x + 64 * warpgroup}, staging);
                    bulk_commit();
                }
            }
        }
        if (thread == 0)
            bulk_wait_read<0>();
    }
}

// A matrix of `rows` (M or N) by `k`, with its contiguous dimension padded to a multiple of 16 bytes.
template <class T, Major M> struct Operand {
    int rows, k, pitch = ceil_div(M == Major::K ? k : rows, 8) * 8;
    std::vector<T> host = random_normals<T>(size_t(M == Major::K ? rows : k) * pitch);
    DeviceArray<T> device{host};

    double at(size_t row, size_t j) const { return float(host[M == Major::K ? row * pitch + j : j * pitch + row]); }
    CUtensorMap map(uint32_t tile_rows) const {
        const uint64_t inner = M == Major::K ? k : rows, outer = M == Major::K ? rows : k;
        CUtensorMap map;
        CHECK(encode_tensor_map(&map, device.data, {inner, outer}, {uint64_t(pitch)},
                                {64, M == Major::K ? tile_rows : 64}, Swizzle::B128));
        return map;
    }
};

template <class T, Major A, Major B> void test_gemm(int m, int n, int k, int blocks, bool timed = false) {
    const Operand<T, A> a{m, k};
    const Operand<T, B> b{n, k};
    DeviceArray<T> c(size_t(m) * n);
    CUtensorMap a_map = a.map(kTileM), b_map = b.map(kTileN), c_map;
    CHECK(encode_tensor_map(&c_map, c.data, {uint64_t(n), uint64_t(m)}, {uint64_t(n)}, {64, 64}, Swizzle::B128));
    const int tiles_m = ceil_div(m, kTileM), tiles_n = ceil_div(n, kTileN);
    CHECK(cudaFuncSetAttribute(gemm<T, A, B>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Storage)));
    auto run = [&] {
        LAUNCH((gemm<T, A, B>), std::min(blocks, tiles_m * tiles_n), 384, sizeof(Storage), 0, a_map, b_map, c_map,
               tiles_m, tiles_n, ceil_div(k, kTileK));
    };
    run();

    const auto all = c.read();
    std::vector<T> got;
    std::vector<double> want;
    for (size_t i = 0; i < all.size(); i += timed ? 1 + generator() % (all.size() / 500) : 1) {
        got.push_back(all[i]), want.push_back(0);
        for (int j = 0; j < k; ++j)
            want.back() += a.at(i / n, j) * b.at(i % n, j);
    }
    const double error = relative_error(got, want);
    expect(error < (is_bf16<T> ? 2e-3 : 2.5e-4), "%s GEMM %dx%dx%d, A %s-major, B %s-major: error %g", type_name<T>(),
           m, n, k, major_name(A), major_name(B), error);
    if (!timed)
        return;
    std::vector<float> times(m > 1024 ? 21 : 3);
    for (float &time : times)
        time = milliseconds(m > 1024 ? 3 : 1, run);
    std::sort(times.begin(), times.end());
    printf("wgmma GEMM %d^3, A %s-major, B %s-major: median %.4g TFLOP/s, best %.4g\n", m, major_name(A), major_name(B),
           2e-9 * m * n * k / times[times.size() / 2], 2e-9 * m * n * k / times[0]);
}

template <class T> void test_all_majors(int m, int n, int k, int blocks, bool timed = false) {
    test_gemm<T, Major::K, Major::K>(m, n, k, blocks, timed);
    test_gemm<T, Major::K, Major::MN>(m, n, k, blocks, timed);
    test_gemm<T, Major::MN, Major::K>(m, n, k, blocks, timed);
    test_gemm<T, Major::MN, Major::MN>(m, n, k, blocks, timed);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        int processors, size = atoi(argv[1]);
        CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
        test_all_majors<bf16>(size, size, size, processors, true);
    } else {
        test_all_majors<bf16>(128, 256, 64, 1);
        test_all_majors<bf16>(261, 280, 331, 2); // ragged everywhere; three tiles for each block
        test_all_majors<fp16>(70, 24, 5, 1);
    }
    return summary();
}
