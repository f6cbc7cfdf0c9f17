// The tensor-core kernels' epilogues. A warp rounds its 16 rows of a half tile into shared memory, and reads them back
// as packs along the rows. So global accesses are coalesced, and the activation's code is not unrolled for every sum.
#pragma once
#include "kernels/cuda/activation.cuh"
#include "operands.cuh"

namespace experts {

using Staging = Row<uint16_t, TILE>[16];

// Whether a tile's two panels of columns are the same 64 of each half of `hidden`, as a gate needs.
__host__ DEVICE bool pairs_halves(const mg_grouped_gemm_args &g) { return g.gate && g.epilogue == MG_ACTIVATE; }

// What a lane does with a warp's staged rows: one pack of every `stride`th row, from number `first` on.
struct LaneRows {
    int lanes, first, stride, at; // `lanes` share a row, and this one's pack is `at` columns into it
    int64_t top, column;          // the warp's first row, and the pack's column
    int rows;                     // how many of the 16 exist; 0 if the column does not
    float weights;                // lane i has row i's

    DEVICE LaneRows(const mg_grouped_gemm_args &g, const Tile &tile, int half)
        : lanes(pairs_halves(g) ? 8 : 16), first(lane() / lanes), stride(WARP / lanes), at(lane() % lanes * PACK),
          top(tile.row + first_row_of_warp(half)), column(tile.column + at),
          rows(column < g.n ? int(tile.end - top) : 0),
          weights(g.epilogue != MG_STORE && top + lane() < tile.end ? g.rows.weight[top + lane()] : 0) {}
    DEVICE float weight(int row) const { return __shfl_sync(ALL_LANES, weights, row); }
};

template <class T>
DEVICE void store_products(const mg_grouped_gemm_args &g, const LaneRows &own, const Staging &staged) {
#pragma unroll
    for (int i = 0; i < 16; i += 2)
        if (const int row = own.first + i; row < own.rows)
            store(g.c, (own.top + row) * g.n + own.column, load<T>(staged[row].channels, own.at));
}

template <class T>
DEVICE void activate_rows(const mg_grouped_gemm_args &g, const LaneRows &own, const Staging &staged) {
#pragma unroll 1
    for (int row = own.first; row < 16; row += own.stride) {
        const float weight = own.weight(row);
        if (row >= own.rows)
            continue;
        const Pack<T> first = load<T>(staged[row].channels, own.at);
        const Pack<T> second = g.gate ? load<T>(staged[row].channels, own.at + PANEL) : first;
        const int64_t at = (own.top + row) * mg_hidden_cols(&g) + own.column;
        store(g.hidden, at, first);
        if (g.gate)
            store(g.hidden, at + g.n, second);
        const Pack<T> x = g.gate == MG_GATE_SECOND ? second : first, other = g.gate == MG_GATE_SECOND ? first : second;
        mg_activated f[PACK];
        activate(g.function, x, f);
        float y[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            y[i] = weight * (f[i].value * (g.gate ? other[i] : 1.f));
        store<T>(g.c, (own.top + row) * g.n + own.column, y);
    }
}

template <class T>
DEVICE void activate_rows_backward(const mg_grouped_gemm_args &g, const LaneRows &own, const Staging &staged) {
    constexpr int AHEAD = 4; // rows whose loads are in flight
    const int64_t width = mg_hidden_cols(&g), to_other = g.gate == MG_GATE_FIRST ? g.n : -g.n;
    const int64_t origin = own.top * width + own.column + (g.gate == MG_GATE_SECOND ? g.n : 0);
#pragma unroll 1
    for (int first = own.first; first < 16; first += 2 * AHEAD) {
        Pack<T> x[AHEAD] = {}, other[AHEAD] = {};
#pragma unroll
        for (int k = 0, row = first; k < AHEAD; k++, row += 2) {
            if (row < own.rows)
                x[k] = load<T>(g.hidden, origin + row * width);
            if (row < own.rows && g.gate)
                other[k] = load<T>(g.hidden, origin + row * width + to_other);
        }
#pragma unroll
        for (int k = 0, row = first; k < AHEAD; k++, row += 2) {
            const float weight = own.weight(row);
            float dot = 0;
            if (row < own.rows) {
                const Pack<T> product = load<T>(staged[row].channels, own.at);
                mg_activated f[PACK];
                activate(g.function, x[k], f);
                float y[PACK], dx[PACK], d_other[PACK];
#pragma unroll
                for (int i = 0; i < PACK; i++) {
                    const float factor = g.gate ? other[k][i] : 1.f, dy = weight * product[i];
                    dot += product[i] * (f[i].value * factor);
                    y[i] = weight * (f[i].value * factor);
                    dx[i] = dy * factor * f[i].slope;
                    d_other[i] = dy * f[i].value;
                }
                store<T>(g.c, (own.top + row) * g.n + own.column, y);
                store<T>(g.hidden, origin + row * width, dx);
                if (g.gate)
                    store<T>(g.hidden, origin + row * width + to_other, d_other);
            }
            dot = warp_reduce(dot, Sum(), 16);
            if (own.at == 0 && row < own.rows)
                g.dots[(own.top + row) * mg_ceil_div(g.n, TILE) + own.column / TILE] = dot;
        }
    }
}

// FORWARD and BACKWARD say which of the activation's epilogues the kernel needs.
template <class T, bool FORWARD, bool BACKWARD>
DEVICE void finish_rows(const mg_grouped_gemm_args &g, const Tile &tile, const Sums (&sums)[2], Staging &staging) {
    uint32_t words[2][TILE / 4];
#pragma unroll
    for (int i = 0; i < TILE / 2; i += 4) {
        const bool is_second = column(i) >= PANEL && pairs_halves(g);
        const int at = tile.column + lane_column() + column(i) - (is_second ? PANEL : 0);
        Pack<T, 2> bias = {};
        if (FORWARD && g.bias && at < g.n)
            bias = load<T, 2>(g.bias, tile.expert * mg_hidden_cols(&g) + at + (is_second ? g.n : 0));
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float *pair = &sums[j / 2][i + j % 2 * 2];
            words[j / 2][i / 2 + j % 2] =
                FORWARD ? ptx::pack<T>(pair[0] + bias[0], pair[1] + bias[1]) : ptx::pack<T>(pair[0], pair[1]);
        }
    }
#pragma unroll 1
    for (int half = 0; half < 2 && tile.row + first_row_of_warp(half) < tile.end; half++) {
        const LaneRows own(g, tile, half);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < TILE / 2; i += 2) {
            store(staging[lane_row() + 8 * row_of(i)].channels, lane_column() + column(i), Pack<T, 2>{words[0][i / 2]});
            words[0][i / 2] = words[1][i / 2];
        }
        __syncwarp();
        if (FORWARD && g.epilogue == MG_ACTIVATE)
            activate_rows<T>(g, own, staging);
        else if (BACKWARD && g.epilogue == MG_ACTIVATE_BACKWARD)
            activate_rows_backward<T>(g, own, staging);
        else
            store_products<T>(g, own, staging);
    }
}

// A quad of lanes covers a whole sector of an fp32 row, so this needs no staging.
DEVICE void finish_wgrad(const mg_grouped_wgrad_args &g, const Tile &tile, const Sums (&sums)[2]) {
    if (g.accumulate && tile.begin == tile.end)
        return;
#pragma unroll
    for (int part = 0; part < 4; part++) {
        const int row = tile.row + first_row_of_warp(part / 2) + lane_row() + part % 2 * 8;
        const int cols = row < g.m ? int(g.n) - tile.column : 0;
        float2 *c = reinterpret_cast<float2 *>(g.c + (tile.expert * g.m + row) * g.n + tile.column + lane_column());
        float2 before[TILE / 8] = {};
#pragma unroll
        for (int j = 0; j < TILE / 8; j++)
            if (g.accumulate && 8 * j < cols)
                before[j] = c[4 * j];
#pragma unroll
        for (int j = 0; j < TILE / 8; j++)
            if (const float *pair = &sums[part / 2][4 * j + part % 2 * 2]; 8 * j < cols)
                c[4 * j] = make_float2(before[j].x + pair[0], before[j].y + pair[1]);
    }
}

} // namespace experts
