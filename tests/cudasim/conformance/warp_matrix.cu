// ldmatrix, stmatrix, mma.sync and cp.async, one instruction at a time.
#include "harness.cuh"

// Row r of matrix i is tile row 5 * (8i + r) % 32: scattered, to show that each lane's address counts.
template <int N, bool Transpose> __global__ void load_then_store(uint16_t *fragments, uint16_t *stored) {
    __shared__ __align__(16) uint16_t in[32][8], out[32][8];
    const int lane = threadIdx.x;
    for (int c = 0; c < 8; ++c)
        in[lane][c] = lane * 8 + c, out[lane][c] = 0;
    __syncwarp();
    uint32_t r[N];
    ldmatrix<Transpose>(r, in[5 * lane % 32]);
    for (int i = 0; i < N; ++i)
        reinterpret_cast<uint32_t *>(fragments)[lane * N + i] = r[i];
    stmatrix<Transpose>(out[lane], r);
    __syncwarp();
    for (int c = 0; c < 8; ++c)
        stored[lane * 8 + c] = out[lane][c];
}

template <int N, bool Transpose> void test_matrix_moves() {
    DeviceArray<uint16_t> fragments(64 * N), stored(256);
    LAUNCH((load_then_store<N, Transpose>), 1, 32, 0, 0, fragments.data, stored.data);
    std::vector<uint16_t> want_fragments, want_stored(256);
    auto element = [](int matrix, int row, int column) { return 5 * (8 * matrix + row) % 32 * 8 + column; };
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < N; ++i)
            for (int c : {lane % 4 * 2, lane % 4 * 2 + 1})
                want_fragments.push_back(Transpose ? element(i, c, lane / 4) : element(i, lane / 4, c));
    for (int i = 0; i < 64 * N; ++i)
        want_stored[i] = element(i / 64, i / 8 % 8, i % 8);
    expect(same(fragments.read(), want_fragments), "ldmatrix x%d, transpose %d", N, Transpose);
    expect(same(stored.read(), want_stored), "stmatrix x%d, transpose %d", N, Transpose);
}

// a is [16][16], b is [8][16] (K contiguous in both) and d is [16][8].
template <class T> __global__ void one_mma(const uint32_t *a, const uint32_t *b, float *d) {
    const int row = threadIdx.x / 4, pair = threadIdx.x % 4;
    const uint32_t a_fragment[4] = {a[row * 8 + pair], a[(row + 8) * 8 + pair], a[row * 8 + pair + 4],
                                    a[(row + 8) * 8 + pair + 4]};
    float *top = d + row * 8 + 2 * pair, *bottom = top + 64, sums[4] = {top[0], top[1], bottom[0], bottom[1]};
    mma_m16n8k16<T>(sums, a_fragment, b[row * 8 + pair], b[row * 8 + pair + 4]);
    top[0] = sums[0], top[1] = sums[1], bottom[0] = sums[2], bottom[1] = sums[3];
}

template <class T> void test_mma() {
    const auto a = random_integers<T>(256, 50), b = random_integers<T>(128, 50);
    auto want = random_integers<float>(128, 1000);
    DeviceArray<T> device_a(a), device_b(b);
    DeviceArray<float> d(want);
    LAUNCH(one_mma<T>, 1, 32, 0, 0, reinterpret_cast<uint32_t *>(device_a.data),
           reinterpret_cast<uint32_t *>(device_b.data), d.data);
    for (int i = 0; i < 128; ++i)
        for (int k = 0; k < 16; ++k)
            want[i] += float(a[i / 8 * 16 + k]) * float(b[i % 8 * 16 + k]);
    expect(same(d.read(), want), "mma %s", type_name<T>());
}

// Two groups: whole copies, then partial ones. Each is read by the neighbouring thread after its own wait.
template <int Bytes> __global__ void copy_in_two_groups(const uint8_t *in, uint8_t *out) {
    __shared__ __align__(16) uint8_t staged[2][64][Bytes];
    const int t = threadIdx.x;
    cp_async<Bytes>(staged[0][t], in + t * Bytes);
    cp_async_commit();
    cp_async<Bytes>(staged[1][t], in + t * Bytes, t % (Bytes + 1));
    cp_async_commit();
    for (int group = 0; group < 2; ++group) {
        group == 0 ? cp_async_wait<1>() : cp_async_wait<0>();
        __syncthreads();
        for (int i = 0; i < Bytes; ++i)
            out[(group * 64 + 63 - t) * Bytes + i] = staged[group][63 - t][i];
    }
}

template <int Bytes> void test_cp_async() {
    std::vector<uint8_t> in(64 * Bytes);
    for (auto &byte : in)
        byte = 1 + generator() % 250;
    DeviceArray<uint8_t> device_in(in), out(2 * in.size());
    LAUNCH(copy_in_two_groups<Bytes>, 1, 64, 0, 0, device_in.data, out.data);
    auto want = in;
    for (int i = 0; i < 64 * Bytes; ++i)
        want.push_back(i % Bytes < i / Bytes % (Bytes + 1) ? in[i] : 0);
    expect(same(out.read(), want), "cp_async of %d bytes", Bytes);
}

int main() {
    test_matrix_moves<1, false>(), test_matrix_moves<2, false>(), test_matrix_moves<4, false>();
    test_matrix_moves<1, true>(), test_matrix_moves<2, true>(), test_matrix_moves<4, true>();
    test_mma<bf16>(), test_mma<fp16>();
    test_cp_async<4>(), test_cp_async<8>(), test_cp_async<16>();
    return summary();
}
