// What the attention kernels share: their entry points, the addressing of heads, and the buffers of the preprocessing.
#pragma once
#include <algorithm>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/hopper.cuh"
#include "tile_order.cuh"

namespace attention {

using Args = mg_attention_args;

int plain_forward(const Args &a);
int plain_backward(const Args &a);
// Runs the calls in a.rotary as separate kernels. Every backward pass ends with this, unless it has fused RoPE.
int rotary_backward(const Args &a);

// The tensor-core kernels need a 16-bit type, 16-byte aligned rows, a positive scale, and head sizes that are multiples
// of 8 up to MAX_TILED_HEAD. Queries and keys of LATENT_QK with values of 128 have kernels of their own.
constexpr int MAX_TILED_HEAD = 256, LATENT_QK = 192;
int mma_forward(const Args &a);
int mma_backward(const Args &a);
int decode(const Args &a);
// For a cache whose values are the first channels of its keys, up to these widths.
constexpr int MAX_CACHED_KEY = 576, MAX_CACHED_LATENT = 512;
int decode_latents(const Args &a);
// These persistent kernels run on at most `blocks` SMs, with the same results on any number. If the driver rejects a
// tensor map or the launch, they set the error and return LAUNCH_REJECTED.
int hopper_forward(const Args &a, int blocks);
int hopper_backward(const Args &a, int blocks);
int hopper_latent_backward(const Args &a, int blocks);
// Returns 1 if the Hopper kernels for a's dtype and head sizes agree with the mma.sync kernels on this GPU, 0 if they
// do not, and -1 on an error.
int hopper_passes_self_check(const Args &a);

// The padded width of the values, in a kernel that pads queries and keys to D channels.
template <int D> constexpr int V_WIDTH = D == LATENT_QK ? 128 : D;
template <int D> bool fits(const Args &a) { return a.qk_size <= D && a.v_size <= V_WIDTH<D>; }

// Returns body(T(), width). The constant `width` is the first of the widths that holds both of a's head sizes.
template <int Width, int... Wider, class Body> int with_head(const Args &a, Body body) {
    if constexpr (sizeof...(Wider) > 0)
        if (!fits<Width>(a))
            return with_head<Wider...>(a, body);
    constexpr std::integral_constant<int, Width> width;
    return a.dtype == MG_BF16 ? body(bf16(), width) : body(fp16(), width);
}

// Returns body(T(), width, capped). Soft-capping has kernels of its own, for fewer widths, so it costs the others
// nothing.
template <int... Widths, class Body> int with_head_and_cap(const Args &a, Body body) {
    if (a.softcap)
        return with_head<64, 128, MAX_TILED_HEAD>(
            a, [&](auto type, auto width) { return body(type, width, std::true_type()); });
    return with_head<Widths...>(a, [&](auto type, auto width) { return body(type, width, std::false_type()); });
}

HOST_DEVICE int head_count(const Args &a) { return a.groups * a.heads_per_group; }

// The view of a contiguous array [tokens, heads, v_size], such as the output.
HOST_DEVICE mg_head_view dense(const Args &a, const void *data) {
    const int64_t group = int64_t(a.heads_per_group) * a.v_size;
    return {const_cast<void *>(data), a.groups * group, group, a.v_size};
}

template <class T> DEVICE Matrix<T> query_head(const Args &a, const mg_head_view &x, int head) {
    return {static_cast<T *>(x.data) + head / a.heads_per_group * x.group + head % a.heads_per_group * x.head, x.token};
}
template <class T> DEVICE Matrix<T> key_head(const mg_head_view &x, int group) {
    return {static_cast<T *>(x.data) + group * x.group, x.token};
}

// The softmax statistics and dropout keys of 32 queries of one head, for the backward pass. Padding holds zeros.
struct alignas(16) QueryStats {
    static constexpr int QUERIES = 32;
    float lse[QUERIES];   // in base 2
    float delta[QUERIES]; // out . d_out, which is the sum of p * dp over the query's keys
    uint64_t dropout_key[QUERIES];
};

struct StatsBuffer {
    QueryStats *data;
    int per_head; // enough for whole tiles of 128 queries
    DEVICE QueryStats *of(int head, int query) const {
        return data + int64_t(head) * per_head + query / QueryStats::QUERIES;
    }
};
// Computes every QueryStats. The result's `data` is NULL after a failure.
StatsBuffer preprocess_backward(const Args &a);

// Entry j holds the mg_column_key of keys j, j + 1, j + 8 and j + 9: the four that one lane has in 16 columns of
// scores. There is an entry for every j, so that a tile may start at any key.
struct alignas(16) ColumnKeys {
    uint32_t keys[2][2];
};
// Sets *columns to an array that reaches a whole tile past the last key, or to NULL without dropout.
int hash_columns(const Args &a, const ColumnKeys **columns);

} // namespace attention
