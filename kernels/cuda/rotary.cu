// Rotary positions, in place. A block takes a token; a thread keeps N angles and turns them in one head after another.
#include "elementwise.cuh"

namespace {

template <class T, int N, bool INTERLEAVED> __global__ void __launch_bounds__(THREADS) rotary(mg_rotary_args a) {
    const int64_t token = blockIdx.x;
    const float *table = a.table + 2 * int64_t(a.pairs) * a.positions[token], sign = a.inverse ? -1.f : 1.f;
    T *channels = static_cast<T *>(a.x.data) + token * a.x.token + a.first_channel;
    for (int pair = threadIdx.x * N; pair < a.pairs; pair += blockDim.x * N) {
        const Pack<float, N> cosine = load<float, N>(table, pair), sine = load<float, N>(table, a.pairs + pair);
        const int gap = INTERLEAVED ? N : a.pairs;
        for (int head = threadIdx.y; head < a.groups * a.heads; head += blockDim.y) {
            const int64_t at = head / a.heads * a.x.group + head % a.heads * a.x.head + (INTERLEAVED ? 2 : 1) * pair;
            const Pack<T, N> x[] = {load<T, N>(channels, at), load<T, N>(channels, at + gap)};
            float y[2][N];
#pragma unroll
            for (int i = 0; i < N; i++) {
                const int p = INTERLEAVED ? 2 * i : i, q = INTERLEAVED ? p + 1 : i + N;
                const float first = x[p / N][p % N], second = x[q / N][q % N];
                y[p / N][p % N] = first * cosine[i] - second * (sign * sine[i]);
                y[q / N][q % N] = second * cosine[i] + first * (sign * sine[i]);
            }
            store<T>(channels, at, y[0]);
            store<T>(channels, at + gap, y[1]);
        }
    }
}

} // namespace

int cuda_rotary(const mg_rotary_args *a) {
    const int64_t offsets = a->x.token | a->x.group | a->x.head | a->first_channel | a->pairs;
    const bool packs = offsets % PACK == 0 && aligned(a->x.data, a->table);
    return with_type_and_width(a->dtype, packs, [&](auto type, auto width) {
        using T = decltype(type);
        const int across = int(mg_min(a->pairs / width, WARP)), heads = a->groups * a->heads;
        const dim3 block(across, mg_ceil_div(heads, mg_ceil_div(heads, THREADS / across))); // equal shares of heads
        return launch("rotary", a->interleaved ? rotary<T, width, true> : rotary<T, width, false>, a->tokens, block, 0,
                      *a);
    });
}
