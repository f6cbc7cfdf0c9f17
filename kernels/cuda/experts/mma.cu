// The grouped GEMMs on mma.sync, for GPUs other than Hopper. A block is one warpgroup, and copies the next step's
// panels while it multiplies. FP8 is widened to fp16 in registers, which gives the right sums and no gain in speed.
#include "forms.cuh"

namespace experts {
namespace {

struct Shared {
    Stage stages[2];
    Staging staging[WARPGROUP / WARP];
};

// Loads 16 lines by 32 bytes of k, as four 8 x 8 matrices. Matrix i is the second in k if `i & K_BIT`, and the second
// in lines if i has the other bit.
template <Major MAJOR, int K_BIT>
DEVICE void load_fragment(uint32_t (&x)[4], const Panel &panel, int line, int k_bytes) {
    const int matrix = lane() / 8;
    line += matrix & (3 - K_BIT) ? 8 : 0;
    k_bytes += matrix & K_BIT ? 16 : 0;
    const int at = MAJOR == Major::K ? (line + lane() % 8) * LINE_BYTES + k_bytes
                                     : (k_bytes / 2 + lane() % 8) * LINE_BYTES + 2 * line;
    ptx::ldmatrix<MAJOR == Major::MN>(x, panel.bytes + ptx::swizzled(ptx::Swizzle::B128, at));
}

// The even or the odd bytes of each word as fp16; the order of k is free if both operands agree on it. E5M2 is the top
// byte of an fp16. E4M3 moves down one bit, and so comes out 256 times too small. Its NaN needs that bit set.
template <class T> DEVICE void widen(uint32_t (&halves)[4], const uint32_t (&bytes)[4], bool odd) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t top = odd ? bytes[i] : bytes[i] << 8, size = top & 0x7f007f00;
        halves[i] = std::is_same_v<T, ptx::e5m2>
                        ? top & 0xff00ff00
                        : (top & 0x80008000) | (size | ((size + 0x01000100) & 0x80008000)) >> 1;
    }
}

// Adds one step's products to HALVES halves of the tile, from number `first` on.
template <class Form, int HALVES> DEVICE void multiply(Sums (&sums)[HALVES], const Stage &stage, int first) {
    using T = typename Form::Input;
#pragma unroll(sizeof(T) == 1 ? 1 : 4)
    for (int k = 0; k < LINE_BYTES; k += 32) {
        uint32_t a[HALVES][4], b[4];
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            load_fragment<Form::A_MAJOR, 2>(a[half], stage.panels[0][first + half], first_row_of_warp(0), k);
#pragma unroll
        for (int n = 0; n < TILE; n += 16) {
            load_fragment<Form::B_MAJOR, 1>(b, stage.panels[1][n / PANEL], n % PANEL, k);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                if constexpr (is_fp8<T>) {
                    uint32_t wide_a[4], wide_b[4];
                    widen<T>(wide_a, a[0], i), widen<ptx::e4m3>(wide_b, b, i);
                    mma_16<fp16>(sums[0], n, wide_a, wide_b);
                } else {
                    mma_16<T>(sums[i], n, a[i], b);
                }
            }
        }
    }
}

template <class Form> __global__ void __launch_bounds__(WARPGROUP, 2) mma_gemm(const __grid_constant__ Form form) {
    using T = typename Form::Input;
    Shared &shared = *ptx::dynamic_smem<Shared>();
    Scales *scales = reinterpret_cast<Scales *>(&shared + 1);
    int stage = 0;
    for (auto tiles = form.tiles(); tiles.seek(); tiles.index += gridDim.x) {
        Loader<Form> loader(form, form.work(tiles.tile()));
        Sums sums[2] = {};
        for (int step = 0; step <= loader.work.steps; step++) {
            ptx::cp_async_wait<0>();
            __syncthreads();
            stage ^= 1;
            // FP8 has no registers to keep the tokens in, so it fetches them anew.
            if (step < loader.work.steps && is_fp8<T>)
                Loader<Form>(form, loader.work).load(shared.stages[stage ^ 1], scales[stage ^ 1], step, nullptr);
            else if (step < loader.work.steps)
                loader.load(shared.stages[stage ^ 1], scales[stage ^ 1], step, nullptr);
            ptx::cp_async_commit();
            if (step == 0)
                continue;
            if constexpr (is_fp8<T>) {
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    Sums products[1] = {};
                    multiply<Form>(products, shared.stages[stage], half);
                    add_scaled<Form::SCALES_EACH_COLUMN>(sums[half], products[0], scales[stage], half,
                                                         std::is_same_v<T, ptx::e5m2> ? 0x1p8f : 0x1p16f);
                }
            } else {
                multiply<Form>(sums, shared.stages[stage], 0);
            }
        }
        form.finish(tiles.tile(), sums, shared.staging[threadIdx.x / WARP]);
    }
}

template <class Form> int run(const Form &form, int max_blocks) {
    const int shared_bytes = sizeof(Shared) + (is_fp8<typename Form::Input> ? 2 * sizeof(Scales) : 0);
    const int resident = gpu.shared_bytes >= 2 * shared_bytes ? 2 : 1;
    const int blocks = int(mg_min(grid_size(form.most_tiles(), resident), max_blocks));
    return launch("mma grouped GEMM", mma_gemm<Form>, blocks, WARPGROUP, shared_bytes, form) < 0 ? LAUNCH_REJECTED : 0;
}

} // namespace

int run_mma(const mg_grouped_gemm_args &g, int max_blocks) {
    return with_form(g, [&](const auto &form) { return run(form, max_blocks); });
}
int run_mma(const mg_grouped_wgrad_args &g, int max_blocks) {
    return with_form(g, [&](const auto &form) { return run(form, max_blocks); });
}

} // namespace experts
