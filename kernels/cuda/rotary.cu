// RoPE, in place. A block takes one token. A thread keeps N angles, and applies them to one head after another.
#include "elementwise.cuh"
#include "rotary.cuh"

namespace {

// Without a minimum number of blocks (0), ptxas spills the fp32 kernel on sm_120.
template <class T, int N, bool INTERLEAVED>
__global__ void __launch_bounds__(THREADS, sizeof(T) == 4 ? 4 : 0) rotary(mg_rotary_args a) {
    const int64_t token = blockIdx.x;
    const int position = a.positions[token];
    T *heads = static_cast<T *>(a.x.data) + token * a.x.token;
    for (int pair = threadIdx.x * N; pair < a.pairs; pair += blockDim.x * N) {
        RotaryPairs<T, N> pairs;
        pairs.load_angles(a, position, pair);
        for (int head = threadIdx.y; head < a.groups * a.heads; head += blockDim.y) {
            T *x = heads + (head / a.heads * a.x.group + head % a.heads * a.x.head);
            pairs.template load_from<INTERLEAVED>(a, x, pair);
            pairs.template rotate_into<INTERLEAVED>(a, x, pair);
        }
    }
}

} // namespace

int cuda_rotary(const mg_rotary_args *a) {
    const int64_t offsets = a->x.token | a->x.group | a->x.head | a->first_channel | a->pairs;
    const bool vectorized = offsets % PACK == 0 && aligned(a->x.data, a->table);
    return with_type_and_width(a->dtype, vectorized, [&](auto type, auto width) {
        using T = decltype(type);
        const int across = int(mg_min(a->pairs / width, WARP)), heads = a->groups * a->heads;
        const dim3 block(across, mg_ceil_div(heads, mg_ceil_div(heads, THREADS / across))); // divides heads evenly
        return launch("rotary", a->interleaved ? rotary<T, width, true> : rotary<T, width, false>, a->tokens, block, 0,
                      *a);
    });
}
