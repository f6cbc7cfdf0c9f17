// Helpers for the self-checks, which compare a fast kernel with a simpler one before its first use.
#pragma once
#include <vector>

#include "backend.cuh"

template <class T> T *uploaded(const std::vector<T> &values) {
    T *copy = workspace<T>(values.size());
    return copy && cuda_upload(copy, values.data(), values.size() * sizeof(T)) == 0 ? copy : nullptr;
}

// Compares rows of `size` by their relative error. Attention's largest in the simulator is 0.0074, in bf16.
template <class T> bool agree(const std::vector<T> &got, const std::vector<T> &want, int size) {
    constexpr float TOLERANCE = 0.05f;
    for (size_t row = 0; row < want.size(); row += size) {
        float error = 0, norm = 1e-2f * size; // allows for rounding in a row that should be zero
        for (size_t i = row; i < row + size; i++) {
            error += (float(got[i]) - float(want[i])) * (float(got[i]) - float(want[i]));
            norm += float(want[i]) * float(want[i]);
        }
        if (!(error <= TOLERANCE * TOLERANCE * norm))
            return false;
    }
    return true;
}
