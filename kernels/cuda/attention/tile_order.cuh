// The order in which a kernel's tiles start. Plain C++, so that a test can run it on the host.
#pragma once
#include "kernels/kernels.h"

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace attention {

// The tokens are cut into spans of `span` tiles, and a row is one span under one head. Tiles start a section of rows
// at a time, tile by tile. With a kernel's longest tiles first, a section ends in short ones, and no multiprocessor
// idles long. A section's tokens are in use together, so they should fit the L2 cache.
struct TileOrder {
    int heads, tiles, span, section_rows;

    // One span of all the tokens. A section is twice a card's multiprocessors in tiles of 128. Not tuned on a card.
    static TileOrder by_heads(const mg_attention_args &a, int heads, int tile) {
        return {a, heads, tile, int(mg_ceil_div(a.queries, tile)), 256 * 128};
    }

    // Of the backward pass's q, d_out and fp32 sums, for an H100's 50 MB of L2 cache. Not tuned on a card.
    static constexpr int SECTION_MEGABYTES = 32;

    // For tiles that wait for the tile before them, which starts a section's rows earlier. With a row for each
    // sequence, that is early enough even where sequences are short and heads are few. No run crosses from one span
    // into the next, so a tile still waits only for tiles with smaller numbers.
    static TileOrder by_sequences(const mg_attention_args &a, int heads, int tile, int channels, int megabytes) {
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

    // Whether some run crosses a multiple of `tokens`.
    static bool is_crossed(const mg_attention_args &a, int64_t tokens) {
        for (int64_t border = tokens; border < a.queries; border += tokens)
            if (a.host_ranges.lo[border] < border || a.host_ranges.hi[border - 1] > border)
                return true;
        return false;
    }
};

} // namespace attention
