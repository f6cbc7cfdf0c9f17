// What the grouped GEMM's kernels share: the order of their tiles. Only the device knows how many tiles there are, so
// every kernel is persistent. A block starts at tile blockIdx.x, and adds to `index` until `seek` is false.
#pragma once
#include "kernels/cuda/elementwise.cuh"

namespace experts {

struct Tile {
    int expert, begin, end; // the expert, and its rows
    int row, column;        // the tile's first
};

// Tiles run down bands of this many, so that those in flight together share both operands in the L2 cache.
constexpr int BAND = 8;

DEVICE int2 position_in_bands(int index, int down, int across) {
    const int first = index / (BAND * across) * BAND, height = min(BAND, down - first), rest = index - first * across;
    return make_int2(first + rest % height, rest / height);
}

// The tiles of [capacity, cols], expert by expert.
template <int ROWS, int COLS> struct RowTiles {
    const int32_t *offsets;
    int experts, across;
    int index = blockIdx.x; // counts from the first tile of `expert`
    int expert = -1, begin = 0, end = 0;

    static int64_t most(const mg_expert_rows &rows, int64_t cols) {
        return (rows.capacity / ROWS + mg_min(rows.experts, rows.capacity)) * mg_ceil_div(cols, COLS);
    }
    DEVICE RowTiles(const mg_expert_rows &rows, int64_t cols)
        : offsets(rows.offsets), experts(rows.experts), across(int(mg_ceil_div(cols, COLS))) {}
    DEVICE int down() const { return (end - begin + ROWS - 1) / ROWS; }
    DEVICE bool seek() {
        while (index >= down() * across) {
            if (expert + 1 == experts)
                return false;
            index -= down() * across;
            begin = end;
            end = offsets[++expert + 1];
        }
        return true;
    }
    DEVICE Tile tile() const {
        const int2 at = position_in_bands(index, down(), across);
        return {expert, begin, end, begin + at.x * ROWS, at.y * COLS};
    }
};

// The tiles of the matrices' gradient [experts, m, n].
template <int ROWS, int COLS> struct WeightTiles {
    const int32_t *offsets;
    int experts, down, across;
    int index = blockIdx.x;

    static int64_t count(const mg_grouped_wgrad_args &g) {
        return g.rows.experts * mg_ceil_div(g.m, ROWS) * mg_ceil_div(g.n, COLS);
    }
    DEVICE WeightTiles(const mg_grouped_wgrad_args &g)
        : offsets(g.rows.offsets), experts(g.rows.experts), down(int(mg_ceil_div(g.m, ROWS))),
          across(int(mg_ceil_div(g.n, COLS))) {}
    DEVICE bool seek() const { return index < experts * down * across; }
    DEVICE Tile tile() const {
        const int expert = index / (down * across);
        const int2 at = position_in_bands(index % (down * across), down, across);
        return {expert, offsets[expert], offsets[expert + 1], at.x * ROWS, at.y * COLS};
    }
};

inline int grid_size(int64_t tiles, int blocks_per_sm) { return int(mg_min(tiles, blocks_per_sm * gpu.sm_count)); }

int run_plain(const mg_grouped_gemm_args &g);
int run_plain(const mg_grouped_wgrad_args &g);
// These give the same results with any number of blocks. They return 0 or LAUNCH_REJECTED.
int run_mma(const mg_grouped_gemm_args &g, int max_blocks);
int run_mma(const mg_grouped_wgrad_args &g, int max_blocks);
int run_hopper(const mg_grouped_gemm_args &g, int max_blocks);
int run_hopper(const mg_grouped_wgrad_args &g, int max_blocks);

enum Kernel { FAILED = -1, PLAIN, MMA, HOPPER };

template <class Args> int run(Kernel kernel, const Args &g, int max_blocks) {
    return kernel == HOPPER ? run_hopper(g, max_blocks) : kernel == MMA ? run_mma(g, max_blocks) : run_plain(g);
}

// Returns 1 if a tensor-core kernel agrees with the plain one on this GPU, for a small problem with the dtypes and
// options of `like`; 0 if it does not; and -1 on an error.
int agrees_with_plain(Kernel kernel, const mg_grouped_gemm_args &like);
int agrees_with_plain(Kernel kernel, const mg_grouped_wgrad_args &like);

} // namespace experts
