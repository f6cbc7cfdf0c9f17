// How the tensor-core kernels read their operands. A warpgroup computes a tile of 128 x 128, as two halves of 64 rows.
// Each step along k takes two panels of each operand. A panel is 64 rows of 128 bytes of a row-major matrix, swizzled
// as TMA does it. An operand is K-major if k runs along those rows, and MN-major if it runs across them.
#pragma once
#include "experts.cuh"
#include "kernels/cuda/hopper.cuh"

namespace experts {

using ptx::Major;
constexpr int TILE = 128, PANEL = 64, LINE_BYTES = 128;
static_assert(TILE == MG_DOT_COLS && TILE == MG_FP8_BLOCK);

// The elements in a panel's row, which is also the depth of a step.
template <class T> constexpr int LINE = LINE_BYTES / sizeof(T);
template <class T> constexpr bool is_fp8 = sizeof(T) == 1;

struct alignas(1024) Panel {
    char bytes[PANEL * LINE_BYTES];
};
struct Stage {
    Panel panels[2][2]; // of a, and of b
};
// In FP8, one step's 1 / s for each row of the tile, and for each column.
struct alignas(8) Scales {
    float of[2][TILE];
};

struct Operand {
    const void *data;
    int rows, cols;
    bool gathers;
    mg_fp8_scaling scaling;
    const float *scale_inv;
};

// Where a tile starts in an operand. What lies past the ends is not read, and counts as zero.
struct Window {
    int row, end_row, column, end_column;
    int gap = PANEL; // from the first panel to the second
};

struct Work {
    Window windows[2];
    int steps;
};

DEVICE int group_thread() { return threadIdx.x % WARPGROUP; }

// A warpgroup's copies of one tile's operands. A thread takes 16 bytes of every sixteenth row of a panel.
template <class Form> struct Loader {
    using T = typename Form::Input;
    static constexpr int STRIDE = WARPGROUP / (LINE_BYTES / 16), EACH = PANEL / STRIDE;
    static constexpr bool GATHERS_ALONG_K = Form::A_MAJOR == Major::MN;

    const Form &form;
    const Work work;
    int tokens[GATHERS_ALONG_K ? 1 : 2][EACH] = {}, scale_token = 0;

    DEVICE Loader(const Form &form, const Work &work) : form(form), work(work) {
        if (Form::MAY_GATHER && (form.operands[0].gathers || GATHERS_ALONG_K))
            fetch_tokens(0);
    }

    // Starts the copies of a step. Unless it is null, `load_by_tma(side, panel, row, column)` takes the whole panels.
    template <class Tma> DEVICE void load(Stage &stage, Scales &scales, int step, Tma load_by_tma) {
        load_operand<0, Form::A_MAJOR>(stage, scales, step, load_by_tma);
        load_operand<1, Form::B_MAJOR>(stage, scales, step, load_by_tma);
        if (GATHERS_ALONG_K)
            fetch_tokens(step + 1);
    }

  private:
    DEVICE int token_of(int row) const { return row < work.windows[0].end_row ? form.g.rows.token[row] : 0; }

    DEVICE void fetch_tokens(int step) {
        const int first = work.windows[0].row + step * PANEL;
#pragma unroll
        for (int i = 0; i < (GATHERS_ALONG_K ? 1 : 2) * EACH; i++)
            tokens[i / EACH][i % EACH] = token_of(first + group_thread() / 8 + STRIDE * i);
        if (is_fp8<T>)
            scale_token = token_of(first + group_thread());
    }

    template <int SIDE, Major MAJOR, class Tma>
    DEVICE void load_operand(Stage &stage, Scales &scales, int step, [[maybe_unused]] Tma load_by_tma) const {
        constexpr bool HAS_TMA = !std::is_null_pointer_v<Tma>;
        const Operand &x = form.operands[SIDE];
        const Window &w = work.windows[SIDE];
        const bool gathers = Form::MAY_GATHER && (SIDE == 0 || GATHERS_ALONG_K) && x.gathers;
        const int line = group_thread() / 8, chunk = group_thread() % 8 * 16;
#pragma unroll
        for (int p = 0; p < 2; p++) {
            const int row = w.row + (MAJOR == Major::K ? p * w.gap : step * PANEL);
            const int column = w.column + (MAJOR == Major::K ? step * LINE<T> : p * PANEL);
            Panel &panel = stage.panels[SIDE][p];
            if constexpr (HAS_TMA) {
                if (!gathers && row + PANEL <= w.end_row && column + LINE<T> <= w.end_column) {
                    load_by_tma(SIDE, panel, row, column);
                    continue;
                }
            }
            const int own_column = column + chunk / int(sizeof(T));
            const int rows_left = own_column < w.end_column ? w.end_row - row - line : 0;
            char *to = panel.bytes + ptx::swizzled(ptx::Swizzle::B128, line * LINE_BYTES + chunk);
            const auto copy = [&](int i, int64_t source) {
                ptx::cp_async(to + i * STRIDE * LINE_BYTES,
                              static_cast<const T *>(x.data) + source * x.cols + own_column,
                              STRIDE * i < rows_left ? 16 : 0);
            };
            if (gathers) {
#pragma unroll
                for (int i = 0; i < EACH; i++)
                    copy(i, tokens[GATHERS_ALONG_K ? 0 : p][i]);
            } else {
#pragma unroll(HAS_TMA || sizeof(T) == 1 ? 1 : EACH) // those kernels have no registers for the addresses
                for (int i = 0; i < EACH; i++)
                    copy(i, row + line + STRIDE * i);
            }
        }
        if constexpr (is_fp8<T>) {
            const int row = w.row + group_thread() / PANEL * w.gap + group_thread() % PANEL;
            const int64_t at =
                mg_fp8_scale_index(x.scaling, x.rows, x.cols, gathers ? scale_token : row, w.column + step * LINE<T>);
            ptx::cp_async<4>(&scales.of[SIDE][group_thread()], x.scale_inv + at, row < w.end_row ? 4 : 0);
        }
    }
};

// A warp's 16 rows of one half of a tile, laid out as tiles.cuh says.
using Sums = float[TILE / 2];
DEVICE int first_row_of_warp(int half) { return half * PANEL + group_thread() / WARP * 16; }

// sums += factor * one step's products of FP8 values, scaled back. Unless EACH_COLUMN, a panel of b has one scale.
template <bool EACH_COLUMN>
DEVICE void add_scaled(Sums &sums, const Sums &products, const Scales &scales, int half, float factor = 1) {
    const float *of_rows = scales.of[0] + first_row_of_warp(half) + lane_row();
    const float rows[2] = {factor * of_rows[0], factor * of_rows[8]};
#pragma unroll
    for (int i = 0; i < TILE / 2; i++)
        sums[i] += rows[row_of(i)] * scales.of[1][EACH_COLUMN ? lane_column() + column(i) : column(i) / PANEL * PANEL] *
                   products[i];
}

} // namespace experts
