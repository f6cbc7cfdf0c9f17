// Multi-latent attention: joining and splitting its keys, and the GEMM with a weight for each head. All are bound by
// memory, the GEMM because decoding gives it few tokens. Every sum has a fixed order.
#include "elementwise.cuh"

namespace {

// A thread copies N channels of one head's key.
template <class T, int N> __global__ void __launch_bounds__(THREADS) join_keys(const mg_latent_keys_args a) {
    const int width = a.nope_size + a.rope_size;
    const int64_t at = global_thread() * N, row = at / width, channel = at % width;
    if (row >= a.tokens * a.heads)
        return;
    const bool is_own = channel < a.nope_size;
    const int64_t from = is_own ? row * (a.nope_size + a.v_size) : row / a.heads * a.rope_size - a.nope_size;
    store(a.k, at, load<T, N>(is_own ? a.kv : a.shared, from + channel));
}

// The first threads, which take longest, each sum N shared channels over the heads. The others each copy N channels.
template <class T, int N> __global__ void __launch_bounds__(THREADS) split_keys(const mg_latent_keys_args a) {
    const int width = a.nope_size + a.rope_size;
    const int64_t at = global_thread() * N, copied = at - a.tokens * a.rope_size;
    if (copied >= 0) {
        const int64_t row = copied / a.nope_size, channel = copied % a.nope_size;
        if (row < a.tokens * a.heads)
            store(a.kv, row * (a.nope_size + a.v_size) + channel, load<T, N>(a.k, row * width + channel));
        return;
    }
    const int64_t first = at / a.rope_size * a.heads * width + a.nope_size + at % a.rope_size;
    float sums[N] = {};
#pragma unroll 4
    for (int head = 0; head < a.heads; head++) {
        const auto part = load<T, N>(a.k, first + int64_t(head) * width);
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] += part[i];
    }
    store<T>(a.shared, at, sums);
}

bool is_vectorized(const mg_latent_keys_args &a) {
    return (a.nope_size | a.rope_size | a.v_size) % PACK == 0 && aligned(a.kv, a.shared, a.k);
}

// A block of the GEMM takes this many tokens of one head. Past the last token, it repeats that one and stores nothing.
constexpr int TOKENS = 4;

DEVICE int64_t block_token(int number) { return int64_t(blockIdx.x) * TOKENS + number; }
DEVICE int64_t head_offset(const mg_head_gemm_args &a, const mg_head_view &view, int number) {
    return mg_min(block_token(number), a.tokens - 1) * view.token + blockIdx.y * view.head;
}

// y = x W. A lane has N columns, and the block's slices divide the rows.
template <class T, int N> __global__ void __launch_bounds__(THREADS) head_gemm(const mg_head_gemm_args a) {
    const int column = (blockIdx.z * WARP + threadIdx.x) * N;
    float sums[TOKENS * N] = {};
#pragma unroll 4
    for (int row = threadIdx.y; column < a.cols && row < a.rows; row += SLICES) {
        const auto w = load<T, N>(a.weight, blockIdx.y * a.weight_head + int64_t(row) * a.cols + column);
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            const float x = load<T, 1>(a.x.data, head_offset(a, a.x, t) + row)[0];
#pragma unroll
            for (int i = 0; i < N; i++)
                sums[t * N + i] = fmaf(x, w[i], sums[t * N + i]);
        }
    }
    reduce_slices<SLICES>(sums);
#pragma unroll
    for (int t = 0; t < TOKENS; t++)
        if (threadIdx.y == 0 && column < a.cols && block_token(t) < a.tokens)
            store<T>(a.y.data, head_offset(a, a.y, t) + column, reinterpret_cast<float(&)[N]>(sums[t * N]));
}

// y = x W^T. A warp has one row, and its lanes divide the columns.
template <class T, int N> __global__ void __launch_bounds__(THREADS) transposed_head_gemm(const mg_head_gemm_args a) {
    const int row = blockIdx.z * SLICES + threadIdx.y;
    if (row >= a.rows)
        return;
    float sums[TOKENS] = {};
    for (int column = threadIdx.x * N; column < a.cols; column += WARP * N) {
        const auto w = load<T, N>(a.weight, blockIdx.y * a.weight_head + int64_t(row) * a.cols + column);
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            const auto x = load<T, N>(a.x.data, head_offset(a, a.x, t) + column);
#pragma unroll
            for (int i = 0; i < N; i++)
                sums[t] = fmaf(x[i], w[i], sums[t]);
        }
    }
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        const float total[] = {warp_reduce(sums[t], Sum())};
        if (threadIdx.x == 0 && block_token(t) < a.tokens)
            store<T>(a.y.data, head_offset(a, a.y, t) + row, total);
    }
}

} // namespace

int cuda_join_keys(const mg_latent_keys_args *a) {
    return with_type_and_width(a->dtype, is_vectorized(*a), [&](auto type, auto width) {
        const int64_t elements = a->tokens * a->heads * (a->nope_size + a->rope_size);
        return launch("MLA keys", join_keys<decltype(type), width>, blocks_for(elements / width), THREADS, 0, *a);
    });
}

int cuda_split_keys(const mg_latent_keys_args *a) {
    return with_type_and_width(a->dtype, is_vectorized(*a), [&](auto type, auto width) {
        const int64_t elements = a->tokens * (int64_t(a->heads) * a->nope_size + a->rope_size);
        return launch("MLA keys backward", split_keys<decltype(type), width>, blocks_for(elements / width), THREADS, 0,
                      *a);
    });
}

int cuda_head_gemm(const mg_head_gemm_args *a) {
    const mg_head_view &wide = a->transposed ? a->x : a->y; // the operand with `cols` channels
    const bool vectorized =
        (a->cols | a->weight_head | wide.token | wide.head) % PACK == 0 && aligned(a->weight, wide.data);
    return with_type_and_width(a->dtype, vectorized, [&](auto type, auto width) {
        using T = decltype(type);
        const int64_t parts = a->transposed ? mg_ceil_div(a->rows, SLICES) : mg_ceil_div(a->cols, WARP * width);
        return launch("MLA absorbed GEMM", a->transposed ? transposed_head_gemm<T, width> : head_gemm<T, width>,
                      dim3(mg_ceil_div(a->tokens, TOKENS), a->heads, parts), dim3(WARP, SLICES), 0, *a);
    });
}
