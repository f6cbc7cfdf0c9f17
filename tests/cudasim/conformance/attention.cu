// Causal flash attention, forward, head size 128: 4-D TMA, P as a register operand, and two wgmma groups in flight.
#include "harness.cuh"

constexpr int kHead = 128, kTile = 64, kPanelBytes = 64 * 128; // a tile is two panels of 64 rows by 64 channels
struct Storage {
    char q[2 * kPanelBytes], k[2][2 * kPanelBytes], v[2][2 * kPanelBytes];
    uint64_t q_full, k_full[2], v_full[2];
};

__device__ uint64_t operand(const char *tile, int offset) {
    return advance_descriptor(smem_descriptor(tile, Swizzle::B128, kPanelBytes, 1024), offset);
}

// qkv is [batch][sequence][3 * heads][kHead]; out is [batch][sequence][heads][kHead].
__global__ void __launch_bounds__(128) attention(const __grid_constant__ CUtensorMap qkv, bf16 *out, int sequence) {
    Storage &smem = *dynamic_smem<Storage>();
    const int last = blockIdx.x, head = blockIdx.y, heads = gridDim.y, batch = blockIdx.z;
    const int row = last * kTile + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    auto load = [&](char *tile, uint64_t *bar, int which, int block) {
        if (threadIdx.x || block > last)
            return;
        mbarrier_arrive_expect_tx(bar, 2 * kPanelBytes);
        for (int i = 0; i < 2; ++i)
            tma_load(tile + i * kPanelBytes, qkv, {64 * i, which * heads + head, block * kTile, batch}, bar);
    };
    if (threadIdx.x == 0) {
        for (uint64_t *bar : {&smem.q_full, smem.k_full, smem.k_full + 1, smem.v_full, smem.v_full + 1})
            mbarrier_init(bar, 1);
        fence_proxy_async();
    }
    __syncthreads();
    load(smem.q, &smem.q_full, 0, last);
    for (int j = 0; j < 2; ++j)
        load(smem.k[j], &smem.k_full[j], 1, j), load(smem.v[j], &smem.v_full[j], 2, j);

    float scores[kTile / 2], o[kHead / 2] = {}, maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {}, rescale[2];
    uint32_t p[kTile / 16][4];
    auto issue_scores = [&](int j) {
        mbarrier_wait(&smem.k_full[j % 2], j / 2 & 1);
        wgmma_fence(scores);
#pragma unroll
        for (int s = 0; s < kHead / 16; ++s) {
            const int offset = s / 4 * kPanelBytes + s % 4 * 32;
            wgmma_ss<bf16>(scores, operand(smem.q, offset), operand(smem.k[j % 2], offset), s > 0);
        }
        wgmma_commit();
    };
    auto issue_output = [&](int j) {
        mbarrier_wait(&smem.v_full[j % 2], j / 2 & 1);
        wgmma_fence(o, p);
#pragma unroll
        for (int s = 0; s < kTile / 16; ++s)
            wgmma_rs<bf16, Major::MN>(o, p[s], operand(smem.v[j % 2], s * 16 * 128));
        wgmma_commit();
    };
    auto softmax = [&](int j) {
        float top[2] = {maxima[0], maxima[1]};
#pragma unroll
        for (int i = 0; i < kTile / 2; ++i) {
            const bool visible = j * kTile + i / 4 * 8 + 2 * quad + i % 2 <= row + i / 2 % 2 * 8;
            scores[i] = visible ? scores[i] * (1.44269504f * rsqrtf(float(kHead))) : -INFINITY;
            top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            for (int step : {1, 2})
                top[r] = fmaxf(top[r], __shfl_xor_sync(~0u, top[r], step));
            rescale[r] = ex2_approx(maxima[r] - top[r]), totals[r] *= rescale[r], maxima[r] = top[r];
        }
#pragma unroll
        for (int i = 0; i < kTile / 2; ++i)
            totals[i / 2 % 2] += scores[i] = ex2_approx(scores[i] - maxima[i / 2 % 2]);
    };
    auto pack_probabilities = [&] { // 16 accumulator columns are exactly one A fragment
#pragma unroll
        for (int i = 0; i < kTile / 4; ++i)
            p[i / 4][i % 4] = pack<bf16>(scores[2 * i], scores[2 * i + 1]);
    };

    mbarrier_wait(&smem.q_full, 0);
    issue_scores(0);
    wgmma_wait<0>(scores);
    softmax(0);
    pack_probabilities();
    for (int j = 1; j <= last; ++j) {
        __syncthreads(); // every warp has finished with K[j - 1] and V[j - 2]
        load(smem.k[(j + 1) % 2], &smem.k_full[(j + 1) % 2], 1, j + 1);
        if (j > 1)
            load(smem.v[j % 2], &smem.v_full[j % 2], 2, j);
        issue_scores(j);
        issue_output(j - 1);
        wgmma_wait<1>(scores);
        softmax(j); // overlaps P * V
        wgmma_wait<0>(o);
        pack_probabilities();
#pragma unroll
        for (int i = 0; i < kHead / 2; ++i)
            o[i] *= rescale[i / 2 % 2];
    }
    issue_output(last);
    wgmma_wait<0>(o);

#pragma unroll
    for (int r = 0; r < 2; ++r) {
        for (int step : {1, 2})
            totals[r] += __shfl_xor_sync(~0u, totals[r], step);
        uint32_t *line =
            reinterpret_cast<uint32_t *>(out + ((size_t(batch) * sequence + row + 8 * r) * heads + head) * kHead);
#pragma unroll
        for (int i = 0; i < kHead / 8; ++i)
            if (row + 8 * r < sequence)
                line[4 * i + quad] = pack<bf16>(o[4 * i + 2 * r] / totals[r], o[4 * i + 2 * r + 1] / totals[r]);
    }
}

void test_attention(uint64_t batches, uint64_t sequence, uint64_t heads) {
    const uint64_t token = 3 * heads * kHead;
    const auto qkv = random_normals<bf16>(batches * sequence * token);
    DeviceArray<bf16> device_qkv(qkv), out(qkv.size() / 3);
    CUtensorMap map;
    CHECK(encode_tensor_map(&map, device_qkv.data, {kHead, 3 * heads, sequence, batches},
                            {kHead, token, sequence * token}, {64, 1, kTile, 1}, Swizzle::B128));
    CHECK(cudaFuncSetAttribute(attention, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Storage)));
    LAUNCH(attention, dim3(ceil_div(sequence, kTile), heads, batches), 128, sizeof(Storage), 0, map, out.data,
           sequence);

    std::vector<double> want(out.size);
    for (size_t line = 0; line < want.size() / kHead; ++line) {
        const size_t query = line / heads, head = line % heads;
        auto at = [&](size_t t, int which, int c) {
            return double(float(qkv[t * token + (which * heads + head) * kHead + c]));
        };
        double total = 0;
        for (size_t key = query - query % sequence; key <= query; ++key) {
            double score = 0;
            for (int c = 0; c < kHead; ++c)
                score += at(query, 0, c) * at(key, 1, c);
            const double weight = exp(score / sqrt(kHead));
            for (int c = 0; c < kHead; ++c)
                want[line * kHead + c] += weight * at(key, 2, c);
            total += weight;
        }
        for (int c = 0; c < kHead; ++c)
            want[line * kHead + c] /= total;
    }
    const double error = relative_error(out.read(), want);
    printf("attention over %d tokens: error %.4e\n", int(sequence), error);
    expect(error < 3e-3, "attention");
}

int main() {
    test_attention(2, 50, 3);
    test_attention(2, 301, 2);
    return summary();
}
