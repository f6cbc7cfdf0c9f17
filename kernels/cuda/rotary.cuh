// The arithmetic of RoPE, shared by the rotary kernel and attention's fused epilogue.
#pragma once
#include "common.cuh"

// N pairs of one head's channels, and their angles. A kernel can load several of these before it stores the first.
template <class T, int N> struct RotaryPairs {
    Pack<float, N> cosine, sine;
    Pack<T, N> x[2];

    DEVICE void load_angles(const mg_rotary_args &a, int position, int pair) {
        const float *table = a.table + 2 * int64_t(a.pairs) * position;
        cosine = load<float, N>(table, pair);
        sine = load<float, N>(table, a.pairs + pair);
    }

    // The first channel of x[half] within its head.
    template <bool INTERLEAVED> static DEVICE int channel(const mg_rotary_args &a, int pair, int half) {
        return a.first_channel + (INTERLEAVED ? 2 * pair + half * N : pair + half * a.pairs);
    }

    template <bool INTERLEAVED> DEVICE void load_from(const mg_rotary_args &a, const T *head, int pair) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            x[half] = load<T, N>(head, channel<INTERLEAVED>(a, pair, half));
    }

    template <bool INTERLEAVED> DEVICE void rotate_into(const mg_rotary_args &a, T *head, int pair) const {
        const float sign = a.inverse ? -1.f : 1.f;
        float y[2][N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            const int p = INTERLEAVED ? 2 * i : i, q = INTERLEAVED ? p + 1 : i + N;
            const float first = x[p / N][p % N], second = x[q / N][q % N];
            y[p / N][p % N] = first * cosine[i] - second * (sign * sine[i]);
            y[q / N][q % N] = second * cosine[i] + first * (sign * sine[i]);
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            store<T>(head, channel<INTERLEAVED>(a, pair, half), y[half]);
    }
};
