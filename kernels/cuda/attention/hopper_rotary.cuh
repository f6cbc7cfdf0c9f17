// RoPE's backward pass, fused into attention's epilogue: the block that has just stored dq or dk reads it back from the
// L2 cache and rotates it. That saves the rotary kernel's pass over memory, and rounds exactly as that kernel does.
#pragma once
#include "hopper.cuh"
#include "kernels/cuda/rotary.cuh"

namespace attention {

inline bool can_fuse_rotary(const Args &a) { return a.rotary[0].pairs % PACK == 0 && aligned(a.rotary[0].table); }

// Rotates ROWS tokens of one head, with CONSUMERS threads. A thread takes one pack of pairs in each of two tokens.
template <class T, int D> struct Rotation {
    static constexpr int LANES = D / (2 * PACK), GAP = CONSUMERS / LANES, ROWS = 2 * GAP;
    int token, axis, pair, positions[2];

    // For the tokens from `first` on. Construct it before storing them, so that the stores hide the load of the
    // positions.
    DEVICE Rotation(const Args &a, int first, int thread) : token(first + thread / LANES), positions{} {
        axis = thread % LANES * PACK >= a.rotary[0].pairs;
        pair = thread % LANES * PACK - axis * a.rotary[0].pairs;
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (has_pairs(a))
                positions[i] = a.rotary[axis].positions[token_of(a, i)];
    }

    // Every thread calls it, after its stores to x.
    DEVICE void apply(const Args &a, Matrix<T> x) const {
        if (!a.rotary_axes)
            return;
        ptx::barrier_sync(1, CONSUMERS);
        if (!has_pairs(a))
            return;
        if (a.rotary[0].interleaved)
            rotate<true>(a, x);
        else
            rotate<false>(a, x);
    }

  private:
    DEVICE bool has_pairs(const Args &a) const {
        return axis < a.rotary_axes && pair < a.rotary[0].pairs && token < a.queries;
    }
    // Where the second token is past the end, the thread does the first twice, from the same values.
    DEVICE int token_of(const Args &a, int i) const { return token + i * GAP < a.queries ? token + i * GAP : token; }

    template <bool INTERLEAVED> DEVICE void rotate(const Args &a, Matrix<T> x) const {
        const mg_rotary_args &rotary = a.rotary[0];
        x.data += axis * 2 * rotary.pairs;
        RotaryPairs<T, PACK> pairs[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            pairs[i].template load_from<INTERLEAVED>(rotary, x[token_of(a, i)], pair);
            pairs[i].load_angles(rotary, positions[i], pair);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            pairs[i].template rotate_into<INTERLEAVED>(rotary, x[token_of(a, i)], pair);
    }
};

} // namespace attention
