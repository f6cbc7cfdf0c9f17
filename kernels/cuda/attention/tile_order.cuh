// The tile scheduler: the order in which a kernel's tiles start. It is plain C++, so that a test can run it on the
// host.
#pragma once
#include "kernels/kernels.h"

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace attention {

// The tokens are divided into spans of `span` tiles, and a row is one span of one head. Rows are grouped into sections.
// Within a section, the first tile of every row starts, then the second, and so on. Kernels put their longest tiles
// first, so a section ends with short ones and no SM idles for long. A section's tokens are in use together, so they
// should fit in the L2 cache.
struct TileOrder {
    int heads, tiles, span, section_rows;

    // All the tokens form one span. A section has about two tiles of 128 for each SM, which is an untuned estimate.
    static TileOrder by_heads(const mg_attention_args &a, int heads, int tile) {
        return {a, heads, tile, int(mg_ceil_div(a.queries, tile)), 256 * 128};
    }

    // The same for tiles of keys.
    static TileOrder keys_by_heads(mg_attention_args a, int heads, int tile) {
        if (a.keys != a.queries) {
            a.queries = a.keys;
            a.host_ranges = {a.host_ranges.query_lo, a.host_ranges.query_hi};
        }
        return by_heads(a, heads, tile);
    }

    // The size of a section's q, d_out and fp32 dq in the backward pass: an untuned estimate for an H100's 50 MB of L2.
    static constexpr int SECTION_MEGABYTES = 32;

    // The order for kernels in which a tile waits for the previous tile of its row, which started one section's worth
    // of rows earlier. With a row for each sequence, that is early enough even if sequences are short and heads are
    // few. No key range crosses from one span into the next, so a tile only waits for tiles with smaller numbers.
    static TileOrder by_sequences(const mg_attention_args &a, int heads, int tile, int channels, int megabytes) {
        if (a.keys != a.queries)
            return keys_by_heads(a, heads, tile);
        const int tiles = int(mg_ceil_div(a.queries, tile));
        int span = 1;
        while (tiles % span || is_crossed(a, int64_t(span) * tile))
            span++;
        return {a, heads, tile, span, (int64_t(megabytes) << 20) / (channels * (2 + 2 + 4))};
    }

    HOST_DEVICE int count() const { return heads * tiles; }

    struct Pair {
        int head, tile;
    };
    HOST_DEVICE Pair operator[](int number) const {
        const int first = number / (section_rows * span) * section_rows, rest = number - first * span;
        const int left = count() / span - first, width = left < section_rows ? left : section_rows;
        const int row = first + rest % width;
        return {row % heads, row / heads * span + rest / width};
    }

  private:
    TileOrder(const mg_attention_args &a, int heads, int tile, int span, int64_t section_tokens)
        : heads(heads), tiles(int(mg_ceil_div(a.queries, tile))), span(span) {
        int64_t longest = tile;
        for (int first = 0; first < a.queries; first += tile)
            longest = mg_max(longest, a.host_ranges.hi[mg_min(first + tile, a.queries) - 1] - a.host_ranges.lo[first]);
        const int rows = count() / span;
        section_rows = int(mg_ceil_div(rows, mg_ceil_div(rows, mg_ceil_div(section_tokens, longest))));
    }

    // Whether some key range crosses a multiple of `tokens`.
    static bool is_crossed(const mg_attention_args &a, int64_t tokens) {
        for (int64_t boundary = tokens; boundary < a.queries; boundary += tokens)
            if (a.host_ranges.lo[boundary] < boundary || a.host_ranges.hi[boundary - 1] > boundary)
                return true;
        return false;
    }
};

} // namespace attention
