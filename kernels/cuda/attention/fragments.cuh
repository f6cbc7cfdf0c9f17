// Attention's arithmetic on accumulators, whose layout tiles.cuh describes.
#pragma once
#include "dropout.cuh"

namespace attention {

// The runs of columns that a lane's two rows see.
struct Visible {
    int lo[2], hi[2];

    // For a warp's rows from `first_row` on. Rows from `rows` on see nothing.
    static DEVICE Visible of(const int32_t *lo, const int32_t *hi, int first_row, int rows) {
        Visible visible;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = first_row + lane_row() + 8 * r;
            visible.lo[r] = row < rows ? lo[row] : 0;
            visible.hi[r] = row < rows ? hi[row] : 0;
        }
        return visible;
    }

    DEVICE bool meets(int first, int end) const { return lo[0] < end && max(hi[0], hi[1]) > first; }

    // Sets the hidden scores of the columns from `first` on to minus infinity. Only an edge tile has any.
    template <int R> DEVICE void mask(float (&scores)[R], int first) const {
        if (!__any_sync(ALL_LANES, max(lo[0], lo[1]) > first || min(hi[0], hi[1]) < first + 2 * R))
            return;
        const int origin = first + lane_column();
#pragma unroll
        for (int i = 0; i < R; i++)
            if (column(i) < lo[row_of(i)] - origin || column(i) >= hi[row_of(i)] - origin)
                scores[i] = -INFINITY;
    }
};

// A running softmax of a lane's two rows, in base 2.
struct Softmax {
    float top[2] = {-1e30f, -1e30f}; // finite, so that a row which has seen no key yet makes no NaN
    float total[2] = {};             // over this lane's columns alone, until `finish`
    float decay[2];                  // what the last update asks of earlier sums

    // Turns scores into 2^(scale * score - top).
    template <int R> DEVICE void update(float (&scores)[R], float scale) {
        float highest[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 0; i < R; i++)
            highest[row_of(i)] = fmaxf(highest[row_of(i)], scores[i]);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float new_top = fmaxf(top[r], scale * warp_reduce(highest[r], Max(), 4));
            decay[r] = ptx::ex2_approx(top[r] - new_top);
            total[r] *= decay[r];
            top[r] = new_top;
        }
#pragma unroll
        for (int i = 0; i < R; i++) {
            scores[i] = ptx::ex2_approx(fmaf(scores[i], scale, -top[row_of(i)]));
            total[row_of(i)] += scores[i];
        }
    }

    // Divides `out` by the denominators, and gives their natural logarithms.
    template <int R> DEVICE void finish(float (&out)[R], float factor, float (&lse)[2]) {
        float factors[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float sum = warp_reduce(total[r], Sum(), 4);
            factors[r] = __fdividef(factor, sum);
            lse[r] = (top[r] + __log2f(sum)) * (1 / LOG2_E);
        }
        scale_rows(out, factors);
    }
};

// ---- Backward, transposed: rows are keys, and columns the queries of `notes` ----

// The lane's entry for value i, from an array of QueryNotes.
#define NOTE(notes, field, i) \
    (notes)[column(i) / QueryNotes::QUERIES].field[column(i) % QueryNotes::QUERIES + lane_column()]

// Turns scores into probabilities, and negates those that dropout takes. None of this needs dp, so it can run while
// that product does.
template <int R>
DEVICE void scores_to_probabilities(const Args &a, float (&scores)[R], const QueryNotes *notes,
                                    const KeyDropout &dropout) {
#pragma unroll
    for (int i = 0; i < R; i++)
        scores[i] = ptx::ex2_approx(fmaf(scores[i], a.scale * LOG2_E, -NOTE(notes, lse, i)));
    if (!a.dropout.threshold)
        return;
    with_mask(a.dropout, [&](auto keeps) {
#pragma unroll
        for (int i = 0; i < R; i++)
            if (!keeps(NOTE(notes, dropout_key, i), dropout.column_keys[row_of(i)]))
                scores[i] = -scores[i];
    });
}

// The operands of the last products: the probabilities that dropout keeps, and the gradient of the scaled scores.
template <class T, int R> struct ScoreGradients {
    uint32_t kept[R / 8][4], d_scores[R / 8][4];

    DEVICE ScoreGradients(const Args &a, float (&p)[R], float (&dp)[R], const QueryNotes *notes) {
        if (a.dropout.threshold) {
#pragma unroll
            for (int i = 0; i < R; i++) {
                const float keeps = fmaxf(p[i], 0);
                dp[i] = keeps * a.dropout.scale * dp[i] - fabsf(p[i]) * NOTE(notes, delta, i);
                p[i] = keeps;
                round_pair(p, dp, i);
            }
        } else {
#pragma unroll
            for (int i = 0; i < R; i++) {
                dp[i] = p[i] * (dp[i] - NOTE(notes, delta, i));
                round_pair(p, dp, i);
            }
        }
    }

    // As soon as a pair is done, which halves the registers that it needs.
    DEVICE void round_pair(const float (&p)[R], const float (&dp)[R], int i) {
        if (i % 2) {
            kept[i / 8][i / 2 % 4] = ptx::pack<T>(p[i - 1], p[i]);
            d_scores[i / 8][i / 2 % 4] = ptx::pack<T>(dp[i - 1], dp[i]);
        }
    }
};
#undef NOTE

// ---- Out of the accumulators ----

// Rounds to T. Each 16 columns make the left operand of one step of the next product.
template <class T, int R> DEVICE void to_operand(uint32_t (&operand)[R / 8][4], const float (&x)[R]) {
#pragma unroll
    for (int i = 0; i < R / 2; i++)
        operand[i / 4][i % 4] = ptx::pack<T>(x[2 * i], x[2 * i + 1]);
}

// Finishes a warp's 16 queries, and writes their `out` and `lse`.
template <class T, int R>
DEVICE void store_queries(const Args &a, float (&out)[R], Softmax &softmax, int head, int first) {
    float lse[2];
    softmax.finish(out, dropout_scale(a), lse);
    store_rows(query_head<T>(a, dense(a, a.out), head), first, a.queries, a.v_size, out);
    const int r = lane() % 4, query = first + lane_row() + 8 * r;
    if (r < 2 && query < a.queries)
        a.lse[head * a.queries + query] = r ? lse[1] : lse[0];
}

} // namespace attention
