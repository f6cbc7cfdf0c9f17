// What the attention kernels share: their entry points, the addresses of heads, and what is computed for them.
#pragma once
#include <algorithm>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/tiles.cuh"
#include "tile_order.cuh"

namespace attention {

using Args = mg_attention_args;

int plain_forward(const Args &a);
int plain_backward(const Args &a);
// The calls in a.rotary, as passes of their own. Each backward pass ends with this, unless its kernels have done it.
int rotate_gradients(const Args &a);

// The tensor-core kernels need a 16-bit type, 16-byte aligned rows, a positive scale, and head sizes that are multiples
// of 8 up to MAX_TILED_HEAD. The mma.sync and decode kernels also take wider queries and keys, up to MAX_TILED_QK.
constexpr int MAX_TILED_HEAD = 128, MAX_TILED_QK = 192;
int mma_forward(const Args &a);
int mma_backward(const Args &a);
int decode(const Args &a);
// These run on at most `blocks` multiprocessors, with the same results on any number. Where the driver will not
// take them, they set the error and return REFUSED.
constexpr int REFUSED = -2;
int hopper_forward(const Args &a, int blocks);
int hopper_backward(const Args &a, int blocks);
// Whether the Hopper kernels for a's type and head size agree with the mma.sync ones on this card: 1, 0, or -1.
int hopper_is_sound(const Args &a);

// Returns body(T(), width), where the constant `width` is the first of Widths that holds a head.
template <int Width, int... Wider, class Body> int with_head(const Args &a, Body body) {
    if constexpr (sizeof...(Wider) > 0)
        if (std::max(a.qk_size, a.v_size) > Width)
            return with_head<Wider...>(a, body);
    constexpr std::integral_constant<int, Width> width;
    return a.dtype == MG_BF16 ? body(bf16(), width) : body(fp16(), width);
}

// The padded width of the values, in a kernel that pads queries and keys to D channels.
template <int D> constexpr int V_WIDTH = D < MAX_TILED_HEAD ? D : MAX_TILED_HEAD;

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

// What the backward pass needs of 32 queries of one head. Queries past the last hold zeros.
struct alignas(16) QueryNotes {
    static constexpr int QUERIES = 32;
    float lse[QUERIES];   // in base 2
    float delta[QUERIES]; // out . d_out, which is the sum of p * dp over the query's keys
    uint64_t dropout_key[QUERIES];
};

struct Notes {
    QueryNotes *data;
    int per_head; // enough for whole tiles of 128 queries
    DEVICE QueryNotes *of(int head, int query) const {
        return data + int64_t(head) * per_head + query / QueryNotes::QUERIES;
    }
};
// `data` is NULL after a failure.
Notes take_notes(const Args &a);

// Entry j holds the mg_column_key of keys j, j + 1, j + 8 and j + 9, which are a lane's four in 16 columns of scores.
// With an entry for every j, a tile may start at any key.
struct alignas(16) ColumnKeys {
    uint32_t keys[2][2];
};
// Sets *columns to an array that reaches a whole tile past the last key, or to NULL without dropout.
int hash_columns(const Args &a, const ColumnKeys **columns);

} // namespace attention
