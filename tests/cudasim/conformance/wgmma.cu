// Every wgmma form on operands that the host lays out by README.md's table, compared exactly.
#include "harness.cuh"

constexpr int kSteps = 4, kStepBytes = 32; // each case chains four instructions along K

// An operand of `rows` (M or N) by kSteps * kStepBytes bytes of K.
struct Layout {
    Swizzle swizzle;
    uint32_t leading, stride, steps[kSteps];

    Layout(Major major, Swizzle swizzle, int rows) : swizzle(swizzle), major_(major), width_(swizzle_bytes(swizzle)) {
        // Groups of 8 lines are a group's size apart, so that neither stride can be mistaken for an implied one.
        group_ = 2 * 8 * width_;
        panel_ = group_ * (major == Major::K ? rows / 8 : kSteps * 2);
        const bool swapped = major == Major::MN && swizzle == Swizzle::None;
        leading = swapped ? group_ : panel_, stride = swapped ? panel_ : group_;
        for (int s = 0; s < kSteps; ++s)
            steps[s] = major == Major::K ? place(0, s * kStepBytes) : place(16 * s, 0);
    }
    uint32_t offset(int row, int k, int size) const {
        return swizzled(swizzle, major_ == Major::K ? place(row, k * size) : place(k, row * size));
    }

  private:
    // Lines are `width_` bytes long; longer ones continue in the next panel.
    uint32_t place(int line, int byte) const {
        return byte / width_ * panel_ + line / 8 * group_ + line % 8 * width_ + byte % width_;
    }
    Major major_;
    uint32_t width_, group_, panel_;
};

constexpr int kABytes = 16 << 10, kBBytes = 64 << 10;

template <class T, int N, Major A, Major B, bool FromRegisters>
__global__ void multiply(const uint4 *image, const uint32_t *plain_a, Layout a, Layout b, bool accumulate, float *d) {
    char *smem = dynamic_smem();
    for (int i = threadIdx.x; i < (kABytes + kBBytes) / 16; i += 128)
        reinterpret_cast<uint4 *>(smem)[i] = image[i];
    fence_proxy_async();
    __syncthreads();
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    float sums[N / 2];
    uint32_t fragments[kSteps][4];
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
        sums[i] = d[(row + i / 2 % 2 * 8) * N + i / 4 * 8 + 2 * quad + i % 2];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
        fragments[i / 4][i % 4] = plain_a[(row + i % 2 * 8) * 8 * kSteps + i / 2 * 4 + quad];
    const uint64_t a_descriptor = smem_descriptor(smem, a.swizzle, a.leading, a.stride);
    const uint64_t b_descriptor = smem_descriptor(smem + kABytes, b.swizzle, b.leading, b.stride);
    wgmma_fence(sums, fragments);
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
        const uint64_t b_step = advance_descriptor(b_descriptor, b.steps[s]);
        if constexpr (FromRegisters)
            wgmma_rs<T, B>(sums, fragments[s], b_step, accumulate || s);
        else
            wgmma_ss<T, A, B>(sums, advance_descriptor(a_descriptor, a.steps[s]), b_step, accumulate || s);
    }
    wgmma_commit();
    wgmma_wait<0>(sums);
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
        d[(row + i / 2 % 2 * 8) * N + i / 4 * 8 + 2 * quad + i % 2] = sums[i];
}

template <class T, int N, Major A, Major B, bool FromRegisters> void test_form() {
    constexpr int K = kSteps * kStepBytes / sizeof(T);
    const auto kernel = multiply<T, N, A, B, FromRegisters>;
    CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kABytes + kBBytes));
    for (int mode = 0; mode < 4; ++mode) {
        const Layout a_layout(A, Swizzle((mode + N / 32) % 4), 64), b_layout(B, Swizzle(mode), N);
        const bool accumulate = generator() % 2;
        const auto a = random_integers<T>(64 * K, 4);
        const auto b = random_integers<std::conditional_t<sizeof(T) == 1, e4m3, T>>(N * K, 4);
        std::vector<uint8_t> image(kABytes + kBBytes, 0xff);
        for (int i = 0; i < 64 * K; ++i)
            memcpy(&image.at(a_layout.offset(i / K, i % K, sizeof(T))), &a[i], sizeof(T));
        for (int i = 0; i < N * K; ++i)
            memcpy(&image.at(kABytes + b_layout.offset(i / K, i % K, sizeof(T))), &b[i], sizeof(T));
        auto want = accumulate ? random_integers<float>(64 * N, 100) : std::vector<float>(64 * N, NAN);
        DeviceArray<uint8_t> device_image(image);
        DeviceArray<T> plain_a(a);
        DeviceArray<float> d(want);
        LAUNCH(kernel, 1, 128, kABytes + kBBytes, 0, reinterpret_cast<uint4 *>(device_image.data),
               reinterpret_cast<uint32_t *>(plain_a.data), a_layout, b_layout, accumulate, d.data);
        std::vector<float> a_values, b_values;
        for (T value : a)
            a_values.push_back(float(value));
        for (auto value : b)
            b_values.push_back(float(value));
        for (int i = 0; i < 64 * N; ++i) {
            if (!accumulate)
                want[i] = 0;
            for (int k = 0; k < K; ++k)
                want[i] += a_values[i / N * K + k] * b_values[i % N * K + k];
        }
        expect(same(d.read(), want), "wgmma %s n%d, A %s/%d, B %s/%d, accumulate %d", type_name<T>(), N,
               FromRegisters ? "registers" : major_name(A), swizzle_bytes(a_layout.swizzle), major_name(B),
               swizzle_bytes(b_layout.swizzle), accumulate);
    }
}

template <class T, int N> void test_shape() {
    test_form<T, N, Major::K, Major::K, false>();
    test_form<T, N, Major::K, Major::K, true>();
    if constexpr (sizeof(T) == 2) {
        test_form<T, N, Major::K, Major::MN, false>();
        test_form<T, N, Major::MN, Major::K, false>();
        test_form<T, N, Major::MN, Major::MN, false>();
        test_form<T, N, Major::K, Major::MN, true>();
    }
}

template <class T> void test_type() {
    test_shape<T, 32>(), test_shape<T, 64>(), test_shape<T, 96>();
    test_shape<T, 128>(), test_shape<T, 192>(), test_shape<T, 256>();
}

// Adds products of 1 to ever larger accumulators, to see how many bits the sum keeps. The operands are static.
template <class T> __global__ void sum_precision(float *out) {
    constexpr int K = 32 / sizeof(T);
    __shared__ __align__(1024) T ones[64 * K];
    for (int i = threadIdx.x; i < 64 * K; i += 128)
        ones[i] = T(1.f);
    fence_proxy_async();
    __syncthreads();
    const uint64_t descriptor = smem_descriptor(ones, Swizzle::B32, 0, 256);
    float sums[16];
#pragma unroll
    for (int i = 0; i < 16; ++i)
        sums[i] = 1 << (8 + i);
    wgmma_fence(sums);
    wgmma_ss<T>(sums, descriptor, descriptor);
    wgmma_commit();
    wgmma_wait<0>(sums);
#pragma unroll
    for (int i = 0; i < 16; ++i)
        if (threadIdx.x == 0)
            out[i] = (sums[i] - (1 << (8 + i))) / K;
}

template <class T> void test_sum_precision(int at_least) {
    DeviceArray<float> out(16);
    LAUNCH(sum_precision<T>, 1, 128, 0, 0, out.data);
    const auto got = out.read();
    int exact = 0;
    while (exact < 16 && got[exact] == 1)
        ++exact;
    printf("%s: products of 1 survive in an accumulator of up to 2^%d%s\n", type_name<T>(), 7 + exact,
           exact == 16 ? " (the largest tried)" : "");
    expect(7 + exact >= at_least, "%s sum precision", type_name<T>());
}

int main() {
    test_type<bf16>(), test_type<fp16>(), test_type<e4m3>(), test_shape<e5m2, 128>();
    test_sum_precision<bf16>(23), test_sum_precision<e4m3>(12);
    return summary();
}
