// What the Hopper kernels share. They are persistent and warp-specialized: a block stays on its SM and fetches tiles
// through an atomic counter. Its first warpgroup, the producer, loads with TMA and gives its registers to the other
// two, the consumers, which run the GEMMs with wgmma.
#pragma once
#include "fragments.cuh"
#include "kernels/cuda/tensor_map.cuh"

namespace attention {

constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;
static_assert(PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS == 3 * HOPPER_REGISTERS);
constexpr int PANEL = 64; // channels in the 128 bytes of a swizzled row

// Encodes the TMA tensor map of x, which has `heads` in each group, for loads of `rows` tokens. TMA pads a head
// with zeros to the width of its tile.
inline int map_heads(CUtensorMap *map, const Args &a, const mg_head_view &x, int heads, uint64_t size, int tokens,
                     int rows) {
    // An axis of one entry may have any stride, which the driver would refuse.
    const uint64_t head = heads > 1 ? x.head : size, group = a.groups > 1 ? x.group : head * heads;
    const uint64_t token = tokens > 1 ? x.token : group * a.groups;
    const CUresult status = ptx::encode_tensor_map(
        map, static_cast<const uint16_t *>(x.data), {size, uint64_t(heads), uint64_t(a.groups), uint64_t(tokens)},
        {head, group, token}, {PANEL, 1, 1, uint32_t(rows)}, ptx::Swizzle::B128);
    return status == CUDA_SUCCESS ? 0
                                  : core->fail(MG_EDEVICE, "attention: the driver refused a tensor map (%d)", status);
}

// ROWS tokens of one head, as TMA writes them and wgmma reads them.
template <class T, int D, int ROWS> struct alignas(1024) Tile {
    T panels[D / PANEL][ROWS][PANEL];

    DEVICE void load(const CUtensorMap &map, int group, int head, int token, uint64_t *arrived) {
#pragma unroll
        for (int i = 0; i < D / PANEL; i++)
            ptx::tma_load(panels[i], map, {i * PANEL, head, group, token}, arrived);
    }
    // The wgmma descriptor of the rows from `row` on, whose K dimension is the 16 channels from `channel` on.
    DEVICE uint64_t over_channels(int row, int channel) const {
        return ptx::advance_descriptor(ptx::smem_descriptor(panels[0][row], ptx::Swizzle::B128, 16, 1024),
                                       channel / PANEL * sizeof panels[0] + channel % PANEL * sizeof(T));
    }
    // The wgmma descriptor of the panels from `panel` on, whose K dimension is the 16 rows from `row` on.
    DEVICE uint64_t over_rows(int row, int panel = 0) const {
        return ptx::advance_descriptor(ptx::smem_descriptor(panels[panel], ptx::Swizzle::B128, sizeof panels[0], 1024),
                                       row * sizeof panels[0][0]);
    }
};

// Starts x = left[row : row + 64] * right^T as one group of wgmmas.
template <class T, int D, int LEFT, int RIGHT>
DEVICE void start_gemm_nt(float (&x)[RIGHT / 2], const Tile<T, D, LEFT> &left, int row,
                          const Tile<T, D, RIGHT> &right) {
    ptx::wgmma_fence(x);
#pragma unroll
    for (int k = 0; k < D; k += 16)
        ptx::wgmma_ss<T>(x, left.over_channels(row, k), right.over_channels(0, k), k > 0);
    ptx::wgmma_commit();
}

// Starts x += weights * right as one group of wgmmas.
template <class T, int D, int ROWS>
DEVICE void start_gemm(float (&x)[D / 2], uint32_t (&weights)[ROWS / 16][4], const Tile<T, D, ROWS> &right) {
    ptx::wgmma_fence(x, weights);
#pragma unroll
    for (int k = 0; k < ROWS; k += 16)
        ptx::wgmma_rs<T, ptx::Major::MN>(x, weights[k / 16], right.over_rows(k));
    ptx::wgmma_commit();
}

// A tile that the producer has fetched, and the tokens that its main loop visits. Zero steps means no more tiles.
struct WorkTile {
    int head, first_owned, first_streamed, steps;
};

} // namespace attention
