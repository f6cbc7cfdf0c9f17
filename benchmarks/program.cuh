// What the CUDA benchmark programs share: megac's backend, random arrays on the card, and a clock.
#pragma once
#include <cuda_runtime.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

#include "kernels/kernels.h"

namespace {

const mg_kernels *kernels;

int fail(mg_error_kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(1);
}

void *allocate(int64_t bytes) {
    void *data = kernels->allocate(bytes);
    if (!data)
        fail(MG_EMEMORY, "out of memory on the card");
    return data;
}

// Workspace comes from a ring buffer, which holds many times what one kernel asks for.
void *scratch(const mg_core_api *, size_t bytes) {
    constexpr size_t RING_BYTES = 256 << 20;
    static char *const ring = static_cast<char *>(allocate(RING_BYTES));
    static size_t used;
    if (bytes > RING_BYTES / 4)
        fail(MG_EMEMORY, "a kernel asks for %zu bytes of scratch memory, and the limit is %zu", bytes, RING_BYTES / 4);
    const size_t start = used + bytes > RING_BYTES ? 0 : used;
    used = start + mg_round_up(bytes, MG_ALIGNMENT);
    return ring + start;
}

void open_backend() {
    static const mg_core_api core = {fail, scratch};
    kernels = mg_open_backend(&core, 0);
}

// Normal, or uniform from 0.5 to 1.5. A card runs faster on zeros than on real data.
float *floats(int64_t n, bool normal = false) {
    static uint64_t key;
    const mg_random_args fill = {normal, ++key, normal ? 0 : 0.5f, 1, static_cast<float *>(allocate(4 * n)), n};
    kernels->random_fill(&fill);
    return fill.out;
}

mg_operand dense(void *data, mg_dtype dtype) { return {data, 0, dtype, {1}}; }

void *bfloats(int64_t n) {
    const mg_operand wide = dense(floats(n, true), MG_F32);
    const mg_map_args cast = {MG_COPY, false, 1, {n}, dense(allocate(2 * n), MG_BF16), {wide}};
    kernels->map(&cast);
    kernels->synchronize();
    kernels->release(wide.data, 4 * n);
    return cast.out.data;
}

using Work = std::function<int()>; // returns 0 if it was launched

// Each one's median seconds, after a round that warms up. They alternate, because a card slows down as it heats.
std::vector<double> seconds_of(const char *name, const std::vector<Work> &works, int repeats) {
    const int rounds = repeats > 1 ? 6 : 2;
    std::vector<std::vector<double>> times(works.size());
    for (int round = 0; round < rounds; round++)
        for (size_t i = 0; i < works.size(); i++) {
            const auto start = std::chrono::steady_clock::now();
            int status = 0;
            for (int repeat = 0; repeat < repeats; repeat++)
                status |= works[i]();
            if (status || cudaDeviceSynchronize() != cudaSuccess)
                fail(MG_EDEVICE, "%s failed", name);
            const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
            times[i].push_back(took.count() / repeats);
        }
    std::vector<double> medians;
    for (std::vector<double> &each : times) {
        std::sort(each.begin() + 1, each.end());
        medians.push_back(each[rounds / 2]);
    }
    return medians;
}

} // namespace
