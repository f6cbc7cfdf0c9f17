// Before a Hopper kernel's first use, a small problem runs through it and through the mma.sync kernels. The problem
// has grouped heads, dropout, whole and edge tiles, a ragged end, and enough steps to go round every ring of buffers.
#include <stdio.h>

#include <vector>

#include "attention.cuh"

namespace attention {
namespace {

constexpr int TOKENS = 301, FIRST_DOCUMENT = 280, HEADS = 2, BLOCKS = 4;
// Of the difference in one token of one head, over its norm. In the simulator the largest is 0.0074, in bf16.
constexpr float TOLERANCE = 0.05f;

template <class T> T *uploaded(const std::vector<T> &values) {
    T *copy = scratch<T>(values.size());
    return copy && cuda_upload(copy, values.data(), values.size() * sizeof(T)) == 0 ? copy : nullptr;
}

mg_runs runs_at(const int32_t *runs) { return {runs, runs + TOKENS, runs + 2 * TOKENS, runs + 3 * TOKENS}; }

// A token's heads, from number `first` on, in an array [TOKENS, HEADS + 2, size].
template <class T> mg_heads heads_from(T *data, int first, int size) {
    return {data + first * size, (HEADS + 2) * size, 0, size};
}

// Fills `results` with the gradients [TOKENS, HEADS + 2, size], and then `out` [TOKENS, HEADS, size].
template <class T> int run(Args a, bool hopper, std::vector<T> &results) {
    results.assign(TOKENS * (2 * HEADS + 2) * a.head_size, T(NAN));
    T *data = uploaded(results);
    if (!data || !(a.lse = scratch<float>(HEADS * TOKENS)))
        return -1;
    a.dq = heads_from(data, 0, a.head_size);
    a.dk = heads_from(data, HEADS, a.head_size);
    a.dv = heads_from(data, HEADS + 1, a.head_size);
    a.out = data + TOKENS * a.dq.token;
    int status = hopper ? hopper_forward(a, BLOCKS) : mma_forward(a);
    if (status == 0)
        status = hopper ? hopper_backward(a, BLOCKS) : mma_backward(a);
    if (status == REFUSED) // the results stay NaN, and a failed call must not be blamed on the next launch
        cudaGetLastError();
    else if (status < 0)
        return -1;
    if (hopper && check(cudaStreamSynchronize(stream),
                        "the first use of Hopper attention, which MEGAC_CUDA_ATTENTION=mma avoids") < 0)
        return -1;
    return cuda_download(results.data(), data, results.size() * sizeof(T));
}

template <class T> bool agree(const std::vector<T> &got, const std::vector<T> &want, int size) {
    for (size_t row = 0; row < want.size(); row += size) {
        float error = 0, norm = 1e-2f * size; // a row that should be zero is left some rounding
        for (size_t i = row; i < row + size; i++) {
            error += (float(got[i]) - float(want[i])) * (float(got[i]) - float(want[i]));
            norm += float(want[i]) * float(want[i]);
        }
        if (!(error <= TOLERANCE * TOLERANCE * norm))
            return false;
    }
    return true;
}

template <class T> int compare(mg_dtype dtype, int size) {
    std::vector<int32_t> runs(4 * TOKENS);
    std::vector<int64_t> place(TOKENS);
    for (int t = 0; t < TOKENS; t++) {
        runs[t] = t < FIRST_DOCUMENT ? 0 : FIRST_DOCUMENT;
        runs[TOKENS + t] = t + 1;
        runs[2 * TOKENS + t] = place[t] = t;
        runs[3 * TOKENS + t] = t < FIRST_DOCUMENT ? FIRST_DOCUMENT : TOKENS;
    }
    std::vector<T> inputs(TOKENS * (2 * HEADS + 2) * size), got, want;
    for (size_t i = 0; i < inputs.size(); i++)
        inputs[i] = T(mg_normal(1, i));
    T *data = uploaded(inputs);
    const int32_t *device_runs = uploaded(runs);
    const mg_dropout dropout = {1u << 29, 8 / 7.f, 1, uploaded(place)};
    if (!data || !device_runs || !dropout.place)
        return -1;
    Args a = {dtype,  TOKENS, TOKENS, 1, HEADS, size, 0, 1 / sqrtf(size), runs_at(device_runs), runs_at(runs.data()),
              dropout};
    a.q = heads_from(data, 0, size);
    a.k = heads_from(data, HEADS, size);
    a.v = heads_from(data, HEADS + 1, size);
    a.d_out = data + TOKENS * a.q.token;
    return run(a, false, want) < 0 || run(a, true, got) < 0 ? -1 : agree(got, want, size);
}

} // namespace

int hopper_is_sound(const Args &a) {
    enum Verdict : char { UNTRIED, SOUND, UNSOUND };
    static Verdict verdicts[2][MAX_TILED_HEAD / PACK + 1];
    Verdict &verdict = verdicts[a.dtype == MG_BF16][a.head_size / PACK];
    if (verdict == UNTRIED) {
        if (cuda_synchronize() < 0) // an earlier kernel's fault
            return -1;
        const int same = a.dtype == MG_BF16 ? compare<bf16>(a.dtype, a.head_size) : compare<fp16>(a.dtype, a.head_size);
        if (same < 0)
            return -1;
        verdict = same ? SOUND : UNSOUND;
        if (!same)
            fprintf(stderr,
                    "megac: Hopper attention (%s, head size %d) disagrees with the mma.sync kernels on this card. "
                    "Using those, which are slower. Please report this.\n",
                    a.dtype == MG_BF16 ? "bf16" : "fp16", a.head_size);
    }
    return verdict == SOUND;
}

} // namespace attention
