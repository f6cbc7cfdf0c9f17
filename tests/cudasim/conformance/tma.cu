// TMA and bulk copies (checked byte by byte in shared memory), mbarriers, named barriers and tensor-map encoding.
#include <algorithm>

#include "harness.cuh"

constexpr int kImageBytes = 16384; // how much shared memory each case compares
template <int Rank> struct Case {
    uint64_t sizes[Rank], strides[Rank - 1];
    uint32_t box[Rank];
    int at[Rank];
    Swizzle swizzle;
    int offset; // of the box from a 1024-byte boundary
};

template <int Rank>
__global__ void load_box(const __grid_constant__ CUtensorMap map, Case<Rank> c, int bytes, uint8_t *image) {
    __shared__ uint64_t bar;
    uint8_t *smem = dynamic_smem<uint8_t>();
    for (int i = threadIdx.x; i < kImageBytes; i += blockDim.x)
        smem[i] = 0xee;
    if (threadIdx.x == 0)
        mbarrier_init(&bar, 1);
    fence_proxy_async();
    __syncthreads();
    if (threadIdx.x < 32 && elect_one()) {
        mbarrier_arrive_expect_tx(&bar, bytes);
        tma_load(smem + c.offset, map, c.at, &bar);
    }
    mbarrier_wait(&bar, 0);
    for (int i = threadIdx.x; i < kImageBytes; i += blockDim.x)
        image[i] = smem[i];
}

template <int Rank>
__global__ void store_box(const __grid_constant__ CUtensorMap map, Case<Rank> c, const uint8_t *image, bool add) {
    uint8_t *smem = dynamic_smem<uint8_t>();
    for (int i = threadIdx.x; i < kImageBytes; i += blockDim.x)
        smem[i] = image[i];
    fence_proxy_async();
    __syncthreads();
    if (threadIdx.x)
        return;
    add ? tma_reduce_add(map, c.at, smem + c.offset) : tma_store(map, c.at, smem + c.offset);
    bulk_commit();
    bulk_wait_read<0>();
}

// Calls visit(index in shared memory, index in the tensor or -1) for each element of the box.
template <class T, int Rank, class Visit> int for_each_element(const Case<Rank> &c, Visit visit) {
    int count = 1;
    for (uint32_t size : c.box)
        count *= size;
    const int pitch = std::max<int>(c.box[0] * sizeof(T), swizzle_bytes(c.swizzle));
    for (int i = 0; i < count; ++i) {
        long index = 0;
        for (int d = 0, rest = i; d < Rank; rest /= c.box[d++]) {
            const long x = c.at[d] + int(rest % c.box[d]);
            index = index < 0 || x < 0 || x >= long(c.sizes[d]) ? -1 : index + x * long(d ? c.strides[d - 1] : 1);
        }
        visit(swizzled(c.swizzle, c.offset + i / c.box[0] * pitch + i % c.box[0] * sizeof(T)) / sizeof(T), index);
    }
    return count;
}

template <class T, int Rank> void test_box(const char *name, const Case<Rank> &c) {
    auto random_values = [](size_t count) {
        std::vector<T> values(count);
        for (T &value : values)
            value = 1 + generator() % 200;
        return values;
    };
    auto tensor = random_values(c.sizes[Rank - 1] * c.strides[Rank - 2] + 64);
    DeviceArray<T> device_tensor(tensor), image(kImageBytes / sizeof(T));
    CUtensorMap map;
    CHECK(encode_tensor_map(&map, device_tensor.data, c.sizes, c.strides, c.box, c.swizzle));

    std::vector<T> want(image.size);
    memset(want.data(), 0xee, kImageBytes);
    const int count =
        for_each_element<T>(c, [&](int shared, long global) { want[shared] = global < 0 ? 0 : tensor[global]; });
    LAUNCH(load_box<Rank>, 1, 128, kImageBytes, 0, map, c, count * sizeof(T), reinterpret_cast<uint8_t *>(image.data));
    expect(same(image.read(), want), "tma_load, %s, swizzle %d", name, swizzle_bytes(c.swizzle));

    if (*std::min_element(c.at, c.at + Rank) < 0)
        return;
    for (int add = 0; add <= std::is_same_v<T, float>; ++add) {
        const auto source = random_values(image.size);
        DeviceArray<T> device_source(source);
        Case<Rank> widened = c; // a store runs on to the end of a row's last 16 bytes
        widened.sizes[0] = ceil_div(c.sizes[0] * sizeof(T), 16) * 16 / sizeof(T);
        for_each_element<T>(widened, [&](int shared, long global) {
            if (global >= 0)
                tensor[global] = source[shared] + (add ? tensor[global] : 0);
        });
        LAUNCH(store_box<Rank>, 1, 128, kImageBytes, 0, map, c, reinterpret_cast<uint8_t *>(device_source.data), add);
        expect(same(device_tensor.read(), tensor), "%s, %s, swizzle %d", add ? "tma_reduce_add" : "tma_store", name,
               swizzle_bytes(c.swizzle));
    }
}

void test_boxes(Swizzle s) {
    const uint32_t bytes = s == Swizzle::None ? 96 : swizzle_bytes(s), halves = bytes / 2, floats = bytes / 4;
    test_box<uint16_t, 2>("interior", {{200, 100}, {208}, {halves, 32}, {8, 5}, s, 0});
    test_box<uint16_t, 2>("far corner", {{200, 100}, {208}, {halves, 32}, {192, 90}, s, 0});
    test_box<uint16_t, 2>("odd width", {{197, 100}, {208}, {halves, 32}, {184, 90}, s, 0});
    test_box<uint16_t, 2>("near corner", {{200, 100}, {208}, {halves, 32}, {-8, -3}, s, 0});
    test_box<uint16_t, 2>("wholly outside", {{200, 100}, {208}, {halves, 32}, {0, 128}, s, 0});
    test_box<uint16_t, 2>("box larger than tensor", {{8, 5}, {8}, {halves, 32}, {0, 0}, s, 0});
    test_box<uint16_t, 2>("off the 1024-byte grid", {{200, 100}, {208}, {halves, 13}, {8, 5}, s, 384});
    test_box<uint8_t, 2>("bytes", {{301, 40}, {304}, {bytes, 16}, {288, 30}, s, 0});
    test_box<float, 2>("fp32", {{50, 40}, {52}, {floats, 16}, {44, 30}, s, 0});
    test_box<float, 3>("3-D", {{48, 10, 6}, {48, 480}, {floats, 5, 3}, {16, 7, 4}, s, 0});
    test_box<float, 4>("4-D", {{32, 6, 5, 4}, {32, 192, 960}, {floats, 4, 3, 2}, {4, 3, 1, 3}, s, 0});
    test_box<uint16_t, 4>("4-D, strides out of order",
                          {{64, 20, 3, 2}, {192, 64, 3840}, {halves, 16, 1, 1}, {0, 8, 2, 1}, s, 0});
}

// Each block loads 1 KB in two halves, stores it, and adds it into `sum`.
__global__ void bulk_copies(const float *in, float *copy, float *sum, int *new_barrier) {
    __shared__ __align__(16) float staged[256];
    __shared__ uint64_t bar;
    mbarrier_init(&bar, 1);
    fence_proxy_async();
    new_barrier[0] = mbarrier_try_wait(&bar, 0), new_barrier[1] = mbarrier_try_wait(&bar, 1);
    for (int half = 0; half < 256; half += 128) {
        mbarrier_expect_tx(&bar, 512);
        bulk_load(staged + half, in + 256 * blockIdx.x + half, 512, &bar);
    }
    mbarrier_arrive(&bar);
    while (!mbarrier_try_wait(&bar, 0)) {
    }
    bulk_store(copy + 256 * blockIdx.x, staged, 1024);
    bulk_commit();
    bulk_reduce_add(sum, staged, 1024);
    bulk_commit();
    bulk_wait<0>();
}

void test_bulk_copies() {
    const auto in = random_integers<float>(8 * 256, 100);
    std::vector<float> want(256, 1);
    DeviceArray<float> device_in(in), copy(in.size()), sum(want);
    DeviceArray<int> new_barrier(2);
    LAUNCH(bulk_copies, 8, 1, 0, 0, device_in.data, copy.data, sum.data, new_barrier.data);
    for (size_t i = 0; i < in.size(); ++i)
        want[i % 256] += in[i];
    expect(same(copy.read(), in), "bulk_load and bulk_store");
    expect(same(sum.read(), want), "bulk_reduce_add");
    expect(same(new_barrier.read(), {0, 1}), "a new mbarrier's parities");
}

// Warps 0-1 hand 20 rounds of values to warps 2-3 through one slot.
template <bool UseMBarriers> __global__ void hand_over(int *sums) {
    __shared__ int slot[64];
    __shared__ uint64_t full, empty;
    if (threadIdx.x == 0)
        mbarrier_init(&full, 64), mbarrier_init(&empty, 64);
    __syncthreads();
    int sum = 0;
    for (int round = 0; round < 20; ++round) {
        if (threadIdx.x < 64) {
            if (round)
                UseMBarriers ? mbarrier_wait(&empty, (round - 1) & 1) : barrier_sync(15, 128);
            slot[threadIdx.x] = round * threadIdx.x;
            UseMBarriers ? mbarrier_arrive(&full) : barrier_arrive(1, 128);
        } else {
            UseMBarriers ? mbarrier_wait(&full, round & 1) : barrier_sync(1, 128);
            sums[127 - threadIdx.x] = sum += slot[127 - threadIdx.x];
            if (round < 19)
                UseMBarriers ? mbarrier_arrive(&empty) : barrier_arrive(15, 128);
        }
    }
}

template <bool UseMBarriers> void test_hand_over() {
    DeviceArray<int> sums(64);
    LAUNCH(hand_over<UseMBarriers>, 1, 128, 0, 0, sums.data);
    std::vector<int> want;
    for (int i = 0; i < 64; ++i)
        want.push_back(190 * i);
    expect(same(sums.read(), want), UseMBarriers ? "mbarrier hand-over" : "named-barrier hand-over");
}

void test_encoding() {
    DeviceArray<uint16_t> tensor(1024);
    CUtensorMap map;
    auto accepts = [&](int skew, const Case<3> &c) {
        return encode_tensor_map(&map, tensor.data + skew, c.sizes, c.strides, c.box, c.swizzle) == CUDA_SUCCESS;
    };
    auto shaped = [](uint64_t size, uint64_t stride, uint32_t x, uint32_t y, uint32_t z, Swizzle s = Swizzle::None) {
        return Case<3>{{size, 8, 8}, {stride, 8192}, {x, y, z}, {}, s, 0};
    };
    expect(accepts(8, shaped(64, 64, 64, 8, 1, Swizzle::B128)), "a valid map");
    expect(!accepts(4, shaped(64, 64, 64, 8, 1)), "misaligned tensor");
    expect(!accepts(0, shaped(0, 64, 64, 8, 1)), "empty tensor");
    expect(accepts(0, shaped(1ull << 32, 64, 64, 8, 1)), "largest size, overlapping rows");
    expect(!accepts(0, shaped((1ull << 32) + 1, 64, 64, 8, 1)), "size over 2^32");
    expect(accepts(0, shaped(64, 0, 64, 8, 1)), "zero stride");
    expect(!accepts(0, shaped(60, 60, 64, 8, 1)), "stride not a multiple of 16 bytes");
    expect(!accepts(0, shaped(64, 1ull << 39, 64, 8, 1)), "stride of 2^40 bytes");
    expect(!accepts(0, shaped(64, 64, 64, 0, 1)), "empty box");
    expect(!accepts(0, shaped(64, 64, 64, 257, 1)), "box side over 256");
    expect(!accepts(0, shaped(64, 64, 12, 8, 1)), "box row not a multiple of 16 bytes");
    expect(!accepts(0, shaped(64, 64, 72, 8, 1, Swizzle::B128)), "box row wider than a 128-byte swizzle");
    expect(!accepts(0, shaped(64, 64, 64, 8, 1, Swizzle::B64)), "box row wider than a 64-byte swizzle");
    expect(accepts(0, shaped(64, 64, 256, 228, 2)), "box of 228 KB");
    expect(!accepts(0, shaped(64, 64, 256, 229, 2)), "box of 229 KB");
}

int main() {
    test_encoding();
    test_bulk_copies();
    test_hand_over<false>(), test_hand_over<true>();
    for (Swizzle s : {Swizzle::None, Swizzle::B32, Swizzle::B64, Swizzle::B128})
        test_boxes(s);
    for (Swizzle s : {Swizzle::B32, Swizzle::B64, Swizzle::B128})
        test_box<uint16_t, 2>("rows narrower than the swizzle", {{200, 100}, {208}, {8, 32}, {8, 5}, s, 0});
    return summary();
}
