// The forms of grouped GEMM that the tensor-core kernels run. A form says which parts of its operands a tile
// multiplies, and what becomes of the sums; the kernels' main loops are the same for all. T is the type of a's
// elements.
#pragma once
#include "epilogue.cuh"

namespace experts {

inline Operand operand_of(const void *data, const mg_fp8_matrix &fp8, int64_t rows, int64_t cols, bool gathers) {
    return {fp8.data ? fp8.data : data, int(rows), int(cols), gathers, fp8.scaling, fp8.scale_inv};
}

// Rows by their experts' matrices. In FP8, b is K-major in the backward pass too.
template <class T, Major B> struct RowsForm {
    using Input = T;
    using Output = std::conditional_t<is_fp8<T>, bf16, T>;
    using Tiles = RowTiles<TILE, TILE>;
    static constexpr Major A_MAJOR = Major::K, B_MAJOR = B;
    static constexpr bool MAY_GATHER = true, SCALES_EACH_COLUMN = false;

    mg_grouped_gemm_args g;
    Operand operands[2];

    explicit RowsForm(const mg_grouped_gemm_args &args) : g(args) {
        const int64_t stacked = g.rows.experts * (g.trans_b ? mg_product_cols(&g) : g.k);
        operands[0] = operand_of(g.a, g.fp8_a, g.gathers ? g.rows.tokens : g.rows.capacity, g.k, g.gathers);
        operands[1] = !g.trans_b && is_fp8<T> ? operand_of(g.b, g.fp8_b, g.n, stacked, false)
                                              : operand_of(g.b, g.fp8_b, stacked, g.trans_b ? g.k : g.n, false);
    }

    __host__ __device__ int64_t tiled_cols() const { return pairs_halves(g) ? 2 * mg_round_up(g.n, PANEL) : g.n; }
    int64_t most_tiles() const { return Tiles::most(g.rows, tiled_cols()); }
    DEVICE Tiles tiles() const { return Tiles(g.rows, tiled_cols()); }
    DEVICE int steps(const Tile &) const { return (int(g.k) + LINE<T> - 1) / LINE<T>; }
    DEVICE int first_column(const Tile &tile) const { return pairs_halves(g) ? tile.column / 2 : tile.column; }

    DEVICE Work work(const Tile &tile) const {
        const int n = int(g.n), k = int(g.k), cols = int(mg_product_cols(&g)), first = first_column(tile);
        const int e = tile.expert;
        const Window b = B == Major::MN ? Window{e * k, (e + 1) * k, first, n}
                         : g.trans_b    ? Window{e * cols + first, (e + 1) * cols, 0, k, pairs_halves(g) ? n : PANEL}
                                        : Window{first, n, e * k, (e + 1) * k};
        return {{{tile.row, tile.end, 0, k}, b}, steps(tile)};
    }

    DEVICE void finish(Tile tile, const Sums (&sums)[2], Staging &staging) const {
        tile.column = first_column(tile);
        finish_rows<Output, B == Major::K && !std::is_same_v<T, ptx::e5m2>, B == Major::MN || is_fp8<T>>(g, tile, sums,
                                                                                                         staging);
    }
};

// The matrices' gradient. k runs along the expert's rows.
template <class T> struct WgradForm {
    using Input = T;
    using Tiles = WeightTiles<TILE, TILE>;
    static constexpr Major A_MAJOR = is_fp8<T> ? Major::K : Major::MN, B_MAJOR = A_MAJOR;
    static constexpr bool MAY_GATHER = !is_fp8<T>, SCALES_EACH_COLUMN = true;

    mg_grouped_wgrad_args g;
    Operand operands[2];

    explicit WgradForm(const mg_grouped_wgrad_args &args) : g(args) {
        const auto of = [&](const void *data, const mg_fp8_matrix &fp8, int64_t width, bool gathers) {
            return is_fp8<T> ? operand_of(data, fp8, width, mg_padded_slots(&g.rows), false)
                             : operand_of(data, fp8, gathers ? g.rows.tokens : g.rows.capacity, width, gathers);
        };
        operands[0] = of(g.a, g.fp8_a, g.m, g.gathers_a);
        operands[1] = of(g.b, g.fp8_b, g.n, !g.gathers_a);
    }

    int64_t most_tiles() const { return Tiles::count(g); }
    DEVICE Tiles tiles() const { return Tiles(g); }
    DEVICE int steps(const Tile &tile) const { return (tile.end - tile.begin + LINE<T> - 1) / LINE<T>; }

    DEVICE Work work(const Tile &tile) const {
        const int m = int(g.m), n = int(g.n), count = steps(tile);
        if (!is_fp8<T>)
            return {{{tile.begin, tile.end, tile.row, m}, {tile.begin, tile.end, tile.column, n}}, count};
        const int first = int(mg_padded_row(tile.expert, tile.begin)), end = first + count * LINE<T>;
        return {{{tile.row, m, first, end}, {tile.column, n, first, end}}, count};
    }

    DEVICE void finish(const Tile &tile, const Sums (&sums)[2], Staging &) const { finish_wgrad(g, tile, sums); }
};

// Returns body(the form of this GEMM).
template <class Body> int with_form(const mg_grouped_gemm_args &g, Body body) {
    if (g.fp8_a.data)
        return g.fp8_a.format == MG_E4M3 ? body(RowsForm<ptx::e4m3, Major::K>(g))
                                         : body(RowsForm<ptx::e5m2, Major::K>(g));
    if (g.trans_b)
        return g.dtype == MG_BF16 ? body(RowsForm<bf16, Major::K>(g)) : body(RowsForm<fp16, Major::K>(g));
    return g.dtype == MG_BF16 ? body(RowsForm<bf16, Major::MN>(g)) : body(RowsForm<fp16, Major::MN>(g));
}

template <class Body> int with_form(const mg_grouped_wgrad_args &g, Body body) {
    if (g.fp8_a.data)
        return g.fp8_a.format == MG_E4M3 ? body(WgradForm<ptx::e4m3>(g)) : body(WgradForm<ptx::e5m2>(g));
    return g.dtype == MG_BF16 ? body(WgradForm<bf16>(g)) : body(WgradForm<fp16>(g));
}

} // namespace experts
