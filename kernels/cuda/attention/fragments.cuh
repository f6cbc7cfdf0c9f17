// The mask, the softmax and their gradients on accumulator fragments, whose layout tiles.cuh describes.
#pragma once
#include "dropout.cuh"

namespace attention {

// The attention mask of a lane's two rows: each sees the columns [lo, hi).
struct Mask {
    int lo[2], hi[2];

    // For a warp's rows from `first_row` on. Rows from `rows` on see nothing.
    static DEVICE Mask of(const int32_t *lo, const int32_t *hi, int first_row, int rows) {
        Mask mask;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = first_row + lane_row() + 8 * r;
            mask.lo[r] = row < rows ? lo[row] : 0;
            mask.hi[r] = row < rows ? hi[row] : 0;
        }
        return mask;
    }

    DEVICE bool overlaps(int first, int end) const { return lo[0] < end && max(hi[0], hi[1]) > first; }

    // Sets the masked scores to minus infinity, in a tile whose first column is `first`. Only edge tiles have any.
    template <int R> DEVICE void apply(float (&scores)[R], int first) const {
        if (!__any_sync(ALL_LANES, max(lo[0], lo[1]) > first || min(hi[0], hi[1]) < first + 2 * R))
            return;
        const int origin = first + lane_column();
#pragma unroll
        for (int i = 0; i < R; i++)
            if (column(i) < lo[row_of(i)] - origin || column(i) >= hi[row_of(i)] - origin)
                scores[i] = -INFINITY;
    }
};

// Soft-capping, before the mask. It replaces each score by a tanh, whose scale is then the cap itself.
template <bool CAPPED, int R> DEVICE void cap_scores(const Args &a, float (&scores)[R]) {
    if constexpr (CAPPED) {
        const float factor = __fdividef(a.scale, a.softcap);
#pragma unroll
        for (int i = 0; i < R; i++)
            scores[i] = ptx::tanh_approx(factor * scores[i]);
    }
}
// The scores' scale, for a softmax in base 2.
template <bool CAPPED> DEVICE float base_2_scale(const Args &a) { return (CAPPED ? a.softcap : a.scale) * LOG2_E; }

// cap_scores for the backward pass, which takes a score's gradient back through the tanh.
template <int R, bool CAPPED> struct CapSlopes {
    float slopes[R];

    DEVICE CapSlopes(const Args &a, float (&scores)[R]) {
        cap_scores<true>(a, scores);
#pragma unroll
        for (int i = 0; i < R; i++)
            slopes[i] = fmaf(-scores[i], scores[i], 1);
    }
    DEVICE float times(int i, float gradient) const { return slopes[i] * gradient; }
};
template <int R> struct CapSlopes<R, false> {
    CapSlopes() = default;
    DEVICE CapSlopes(const Args &, float (&)[R]) {}
    DEVICE float times(int, float gradient) const { return gradient; }
};

// The online softmax of a lane's two rows, in base 2.
struct OnlineSoftmax {
    float row_max[2] = {-1e30f, -1e30f}; // finite, so that a row which has seen no key yet makes no NaN
    float row_sum[2] = {};               // over this lane's columns alone, until `finish`
    float rescale[2];                    // the factor for the output so far, after the last update

    // Replaces each score by 2^(scale * score - row_max).
    template <int R> DEVICE void update(float (&scores)[R], float scale) {
        float tile_max[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 0; i < R; i++)
            tile_max[row_of(i)] = fmaxf(tile_max[row_of(i)], scores[i]);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float new_max = fmaxf(row_max[r], scale * warp_reduce(tile_max[r], Max(), 4));
            rescale[r] = ptx::ex2_approx(row_max[r] - new_max);
            row_sum[r] *= rescale[r];
            row_max[r] = new_max;
        }
#pragma unroll
        for (int i = 0; i < R; i++) {
            scores[i] = ptx::ex2_approx(fmaf(scores[i], scale, -row_max[row_of(i)]));
            row_sum[row_of(i)] += scores[i];
        }
    }

    // Divides `out` by the denominators, and gives their natural logarithms.
    template <int R> DEVICE void finish(float (&out)[R], float factor, float (&lse)[2]) {
        float factors[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float sum = warp_reduce(row_sum[r], Sum(), 4);
            factors[r] = __fdividef(factor, sum);
            lse[r] = (row_max[r] + __log2f(sum)) * (1 / LOG2_E);
        }
        scale_rows(out, factors);
    }
};

// ---- The backward pass of a kernel that computes dq alone: rows are queries ----

// The entries of QueryStats for a lane's two queries.
struct QueryRows {
    float lse[2], delta[2];
    QueryDropout dropout;

    // For a warp's queries from `first` on.
    static DEVICE QueryRows of(const StatsBuffer &all, int head, int first) {
        const QueryStats &stats = *all.of(head, first);
        const int at = first % QueryStats::QUERIES + lane_row();
        return {{stats.lse[at], stats.lse[at + 8]},
                {stats.delta[at], stats.delta[at + 8]},
                {{stats.dropout_key[at], stats.dropout_key[at + 8]}}};
    }

    template <bool CAPPED = false, int R> DEVICE void scores_to_probabilities(const Args &a, float (&scores)[R]) const {
#pragma unroll
        for (int i = 0; i < R; i++)
            scores[i] = ptx::ex2_approx(fmaf(scores[i], base_2_scale<CAPPED>(a), -lse[row_of(i)]));
    }

    // Replaces dp by the gradient of the scaled scores.
    template <int R, bool CAPPED = false>
    DEVICE void score_gradients(const Args &a, const float (&p)[R], float (&dp)[R], const ColumnKeys *columns,
                                const CapSlopes<R, CAPPED> &cap = {}) const {
        dropout.drop(a, dp, columns);
#pragma unroll
        for (int i = 0; i < R; i++)
            dp[i] = cap.times(i, p[i] * fmaf(dp[i], dropout_scale(a), -delta[row_of(i)]));
    }
};

// ---- The others work on transposed scores: rows are keys, and columns are the queries of `stats` ----

// The lane's entry for value i, from an array of QueryStats.
#define STAT(stats, field, i) \
    (stats)[column(i) / QueryStats::QUERIES].field[column(i) % QueryStats::QUERIES + lane_column()]

// Replaces scores by probabilities, and marks the dropped ones by negating them. It does not need dp, so it can overlap
// the GEMM that computes dp.
template <bool CAPPED = false, int R>
DEVICE void scores_to_probabilities(const Args &a, float (&scores)[R], const QueryStats *stats,
                                    const KeyDropout &dropout) {
#pragma unroll
    for (int i = 0; i < R; i++)
        scores[i] = ptx::ex2_approx(fmaf(scores[i], base_2_scale<CAPPED>(a), -STAT(stats, lse, i)));
    if (!a.dropout.threshold)
        return;
    with_dropout_hash(a.dropout, [&](auto keeps) {
#pragma unroll
        for (int i = 0; i < R; i++)
            if (!keeps(STAT(stats, dropout_key, i), dropout.column_keys[row_of(i)]))
                scores[i] = -scores[i];
    });
}

// The operands of the dv, dk and dq GEMMs: the probabilities after dropout, and the gradient of the scaled scores.
template <class T, int R> struct ScoreGradients {
    uint32_t kept[R / 8][4], d_scores[R / 8][4];

    template <bool CAPPED = false>
    DEVICE ScoreGradients(const Args &a, float (&p)[R], float (&dp)[R], const QueryStats *stats,
                          const CapSlopes<R, CAPPED> &cap = {}) {
        if (a.dropout.threshold) {
#pragma unroll
            for (int i = 0; i < R; i++) {
                const float keeps = fmaxf(p[i], 0);
                dp[i] = cap.times(i, keeps * a.dropout.scale * dp[i] - fabsf(p[i]) * STAT(stats, delta, i));
                p[i] = keeps;
                round_pair(p, dp, i);
            }
        } else {
#pragma unroll
            for (int i = 0; i < R; i++) {
                dp[i] = cap.times(i, p[i] * (dp[i] - STAT(stats, delta, i)));
                round_pair(p, dp, i);
            }
        }
    }

    // Rounds each pair to 16 bits as soon as it is computed, which halves the registers that it needs.
    DEVICE void round_pair(const float (&p)[R], const float (&dp)[R], int i) {
        if (i % 2) {
            kept[i / 8][i / 2 % 4] = ptx::pack<T>(p[i - 1], p[i]);
            d_scores[i / 8][i / 2 % 4] = ptx::pack<T>(dp[i - 1], dp[i]);
        }
    }
};
#undef STAT

// ---- Writing accumulators out ----

// Rounds x to T. Every 16 columns become the left operand of one MMA step of the next GEMM.
template <class T, int R> DEVICE void to_operand(uint32_t (&operand)[R / 8][4], const float (&x)[R]) {
#pragma unroll
    for (int i = 0; i < R / 2; i++)
        operand[i / 4][i % 4] = ptx::pack<T>(x[2 * i], x[2 * i + 1]);
}

// Normalizes the output of a warp's 16 queries, and stores it and their log-sum-exp.
template <class T, int R>
DEVICE void epilogue(const Args &a, float (&out)[R], OnlineSoftmax &softmax, int head, int first) {
    float lse[2];
    softmax.finish(out, dropout_scale(a), lse);
    store_rows(query_head<T>(a, dense(a, a.out), head), first, a.queries, a.v_size, out);
    const int r = lane() % 4, query = first + lane_row() + 8 * r;
    if (r < 2 && query < a.queries)
        a.lse[head * a.queries + query] = r ? lse[1] : lse[0];
}

} // namespace attention
