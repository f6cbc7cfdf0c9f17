// Attention's dropout on accumulators. A score costs one multiply-add, a comparison and a selection: the hashes of its
// query and of its key are computed once, outside the loops.
#pragma once
#include "attention.cuh"

namespace attention {

DEVICE float dropout_scale(const Args &a) { return a.dropout.threshold ? a.dropout.scale : 1; }

// Calls body(keeps), where keeps(row key, column key) is the dropout hash in use. This keeps the branch out of loops.
template <class Body> DEVICE void with_dropout_hash(const mg_dropout &dropout, Body body) {
    if (dropout.legacy_mask)
        body([&](uint64_t row, uint32_t column) { return mg_dropout_keeps(dropout, row, column); });
    else
        body([&](uint64_t row, uint32_t column) { return mg_keeps_product(dropout, row, column); });
}

DEVICE uint64_t row_key(const Args &a, int head, int query) {
    return a.dropout.threshold ? mg_row_key(a.dropout, min(query, a.queries - 1), a.first_head + head) : 0;
}

// Dropout for accumulators whose rows are queries. It holds the row keys of a lane's two queries.
struct QueryDropout {
    uint64_t row_keys[2] = {};

    // For a warp's queries from `first` on.
    static DEVICE QueryDropout of(const Args &a, int head, int first) {
        return {{row_key(a, head, first + lane_row()), row_key(a, head, first + lane_row() + 8)}};
    }

    // Zeroes the dropped values; the caller scales the others. `columns` starts at the first column's key.
    template <int R> DEVICE void drop(const Args &a, float (&x)[R], const ColumnKeys *columns) const {
        if (!a.dropout.threshold)
            return;
        with_dropout_hash(a.dropout, [&](auto keeps) {
#pragma unroll
            for (int first = 0; first < R; first += 8) {
                const ColumnKeys four = columns[lane_column() + column(first)];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    if (!keeps(row_keys[row_of(i)], four.keys[i / 4][i % 2]))
                        x[first + i] = 0;
            }
        });
    }
};

// Dropout for accumulators whose rows are keys. It holds the column keys of a lane's two keys.
struct KeyDropout {
    uint32_t column_keys[2] = {};

    // For a warp's keys from `first` on.
    static DEVICE KeyDropout of(const Args &a, int first) {
        KeyDropout mine;
#pragma unroll
        for (int r = 0; r < 2; r++)
            if (a.dropout.threshold)
                mine.column_keys[r] = mg_column_key(a.dropout, min(first + lane_row() + 8 * r, a.keys - 1));
        return mine;
    }
};

} // namespace attention
