// For kernels that sum columns in a fixed order: a block is WARP lanes across and blockDim.y slices of rows deep.
#pragma once
#include "elementwise.cuh"

constexpr int SLICES = THREADS / WARP;

// Gives the threads of slice 0 the total over all slices.
template <int MAX_SLICES, int N> DEVICE void join_slices(float (&sums)[N]) {
    __shared__ float slices[MAX_SLICES][N][WARP];
#pragma unroll
    for (int i = 0; i < N; i++)
        slices[threadIdx.y][i][threadIdx.x] = sums[i];
    __syncthreads();
    for (unsigned slice = 1; threadIdx.y == 0 && slice < blockDim.y; slice++) {
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] += slices[slice][i][threadIdx.x];
    }
}
