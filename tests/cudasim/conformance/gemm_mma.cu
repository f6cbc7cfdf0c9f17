// C[M][N] = A[M][K] * B[K][N] with mma.sync, ldmatrix and a three-stage cp.async pipeline.
#include "harness.cuh"

constexpr int kTile = 64, kStages = 3; // 64x64x64 tiles; four warps of 32x32

// Rows of 128 bytes, swizzled against bank conflicts.
template <class T> __device__ T *cell(T *tile, int row, int column) {
    return tile + swizzled(Swizzle::B128, row * 128 + column * 2) / 2;
}

template <class T> __device__ void load_tile(T *tile, const T *matrix, int rows, int columns, int row0, int column0) {
    for (int i = threadIdx.x; i < kTile * 8; i += 128) {
        const int row = row0 + i / 8, column = column0 + i % 8 * 8;
        const bool inside = row < rows && column < columns;
        cp_async(cell(tile, i / 8, i % 8 * 8), inside ? matrix + size_t(row) * columns + column : matrix,
                 inside ? 16 : 0);
    }
}

template <class T> __global__ void __launch_bounds__(128) gemm(const T *a, const T *b, float *c, int m, int n, int k) {
    __shared__ __align__(16) T a_tiles[kStages][kTile * kTile], b_tiles[kStages][kTile * kTile];
    const int lane = threadIdx.x % 32, warp_m = threadIdx.x / 64 * 32, warp_n = threadIdx.x / 32 % 2 * 32;
    const int m0 = blockIdx.y * kTile, n0 = blockIdx.x * kTile, steps = ceil_div(k, kTile);
    auto prefetch = [&](int step) {
        if (step < steps) {
            load_tile(a_tiles[step % kStages], a, m, k, m0, step * kTile);
            load_tile(b_tiles[step % kStages], b, k, n, step * kTile, n0);
        }
        cp_async_commit();
    };
    float sums[2][4][4] = {};
    for (int step = 0; step < kStages - 1; ++step)
        prefetch(step);
    for (int step = 0; step < steps; ++step) {
        cp_async_wait<kStages - 2>();
        __syncthreads();
        prefetch(step + kStages - 1);
#pragma unroll
        for (int k0 = 0; k0 < kTile; k0 += 16) {
            uint32_t a_fragments[2][4], b_fragments[2][4];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                ldmatrix(a_fragments[i],
                         cell(a_tiles[step % kStages], warp_m + 16 * i + lane % 16, k0 + lane / 16 * 8));
                ldmatrix<true>(b_fragments[i],
                               cell(b_tiles[step % kStages], k0 + lane % 16, warp_n + 16 * i + lane / 16 * 8));
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const uint32_t *pair = &b_fragments[i % 4 / 2][i % 2 * 2];
                mma_m16n8k16<T>(sums[i / 4][i % 4], a_fragments[i / 4], pair[0], pair[1]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int row = m0 + warp_m + i / 8 * 16 + i % 2 * 8 + lane / 4,
                  column = n0 + warp_n + i / 2 % 4 * 8 + lane % 4 * 2;
        const float *pair = &sums[i / 8][i / 2 % 4][i % 2 * 2];
        if (row < m && column < n)
            *reinterpret_cast<float2 *>(c + size_t(row) * n + column) = make_float2(pair[0], pair[1]);
    }
}

template <class T> void test_gemm(int m, int n, int k, bool timed = false) {
    const auto a = random_normals<T>(m * k), b = random_normals<T>(k * n);
    DeviceArray<T> device_a(a), device_b(b);
    DeviceArray<float> c(m * n);
    auto run = [&] {
        LAUNCH(gemm<T>, dim3(ceil_div(n, kTile), ceil_div(m, kTile)), 128, 0, 0, device_a.data, device_b.data, c.data,
               m, n, k);
    };
    run();
    if (timed)
        return (void)printf("mma.sync GEMM %dx%dx%d: %.1f GFLOP/s\n", m, n, k, 2e-6 * m * n * k / milliseconds(3, run));
    std::vector<double> want(m * n);
    for (int i = 0; i < m * n; ++i)
        for (int j = 0; j < k; ++j)
            want[i] += double(float(a[i / n * k + j])) * float(b[j * n + i % n]);
    const double error = relative_error(c.read(), want);
    expect(error < 1e-5, "%s GEMM %dx%dx%d: error %g", type_name<T>(), m, n, k, error);
}

int main(int argc, char **argv) {
    if (argc > 1)
        return test_gemm<bf16>(atoi(argv[1]), atoi(argv[1]), atoi(argv[1]), true), 0;
    test_gemm<bf16>(128, 128, 512);
    test_gemm<bf16>(77, 136, 328);
    test_gemm<fp16>(130, 72, 40);
    return summary();
}
