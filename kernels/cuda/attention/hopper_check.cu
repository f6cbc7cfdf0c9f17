// The self-check of the Hopper kernels. Before their first use, two small problems run through them and through the
// mma.sync kernels. The problems have full and edge tiles, a ragged end, first, middle and last partials of dq, and
// enough steps to wrap around every pipeline. Between them they take both sides of the kernels' branches: see Variant.
#include <stdio.h>

#include "attention.cuh"
#include "kernels/cuda/self_check.cuh"

namespace attention {
namespace {

constexpr int TOKENS = 301, FIRST_DOCUMENT = 280, BLOCKS = 4, POSITIONS = 7;

struct Variant {
    int heads; // of the one group
    bool dropout;
    int rotary_axes;
    bool interleaved;
};
constexpr Variant VARIANTS[] = {{2, true, 1, false}, {1, false, 2, true}};

mg_key_ranges ranges_at(const int32_t *ranges) {
    return {ranges, ranges + TOKENS, ranges + 2 * TOKENS, ranges + 3 * TOKENS};
}

// A token's heads, from number `first` on, in an array [TOKENS, heads + 2, qk_size]. Values may be narrower.
template <class T> mg_head_view heads_from(const Args &a, T *data, int first) {
    return {data + first * a.qk_size, (a.heads_per_group + 2) * a.qk_size, 0, a.qk_size};
}

// Fills `results` with the gradients [TOKENS, heads + 2, qk_size], and then `out` [TOKENS, heads, v_size].
template <class T> int run(Args a, bool hopper, std::vector<T> &results) {
    const int heads = a.heads_per_group;
    const int width = (heads + 2) * a.qk_size, written = width - a.qk_size + a.v_size;
    results.assign(TOKENS * (width + heads * a.qk_size), T(0.f));
    for (int t = 0; t < TOKENS; t++)
        std::fill_n(&results[t * width], written, T(NAN));
    std::fill_n(&results[TOKENS * width], TOKENS * heads * a.v_size, T(NAN));
    T *data = uploaded(results);
    if (!data || !(a.lse = workspace<float>(heads * TOKENS)))
        return -1;
    a.rotary[0].x = a.rotary[1].x = a.dq = heads_from(a, data, 0);
    a.dk = heads_from(a, data, heads);
    a.dv = heads_from(a, data, heads + 1);
    a.out = data + TOKENS * a.dq.token;
    int status = hopper ? hopper_forward(a, BLOCKS) : mma_forward(a);
    if (status == 0)
        status = hopper ? hopper_backward(a, BLOCKS) : mma_backward(a);
    if (status == LAUNCH_REJECTED) // the results stay NaN, and a failed call must not be blamed on the next launch
        cudaGetLastError();
    else if (status < 0)
        return -1;
    if (hopper && check(cudaStreamSynchronize(stream),
                        "the first use of Hopper attention, which MEGAC_CUDA_ATTENTION=mma avoids") < 0)
        return -1;
    return cuda_download(results.data(), data, results.size() * sizeof(T));
}

// Gives `a` random angles and positions.
int add_rotary(Args &a, Variant variant) {
    const int pairs = a.qk_size / (2 * variant.rotary_axes) / PACK * PACK;
    std::vector<float> table(POSITIONS * 2 * pairs);
    for (int i = 0; i < POSITIONS * pairs; i++) {
        table[i / pairs * 2 * pairs + i % pairs] = cosf(6 * mg_uniform(2, i));
        table[i / pairs * 2 * pairs + i % pairs + pairs] = sinf(6 * mg_uniform(2, i));
    }
    std::vector<int32_t> positions(2 * TOKENS);
    for (size_t i = 0; i < positions.size(); i++)
        positions[i] = int(mg_fold_in(3, i) % POSITIONS);
    const float *device_table = uploaded(table);
    const int32_t *device_positions = uploaded(positions);
    if (!device_table || !device_positions)
        return -1;
    a.rotary_axes = variant.rotary_axes;
    for (int axis = 0; axis < a.rotary_axes; axis++)
        a.rotary[axis] = {a.dtype,
                          {},
                          TOKENS,
                          1,
                          variant.heads + 1,
                          2 * pairs * axis,
                          pairs,
                          variant.interleaved,
                          true,
                          device_positions + axis * TOKENS,
                          device_table};
    return 0;
}

// Compares the two kernels with the dtype, head sizes, dropout hash and soft-capping of `like`. Returns 1 if they
// agree.
template <class T> int compare(const Args &like, Variant variant) {
    const int size = like.qk_size, heads = variant.heads;
    std::vector<int32_t> ranges(4 * TOKENS);
    std::vector<int64_t> coords(TOKENS);
    for (int t = 0; t < TOKENS; t++) {
        ranges[t] = t < FIRST_DOCUMENT ? 0 : FIRST_DOCUMENT;
        ranges[TOKENS + t] = t + 1;
        ranges[2 * TOKENS + t] = coords[t] = t;
        ranges[3 * TOKENS + t] = t < FIRST_DOCUMENT ? FIRST_DOCUMENT : TOKENS;
    }
    std::vector<T> inputs(TOKENS * (2 * heads + 2) * size), got, want;
    for (size_t i = 0; i < inputs.size(); i++)
        inputs[i] = T(mg_normal(1, i));
    T *data = uploaded(inputs);
    const int32_t *device_ranges = uploaded(ranges);
    const mg_dropout dropout = {variant.dropout ? 1u << 29 : 0, 8 / 7.f, 1, uploaded(coords), like.dropout.legacy_mask};
    if (!data || !device_ranges || !dropout.coords)
        return -1;
    Args a = {like.dtype,
              TOKENS,
              TOKENS,
              1,
              heads,
              size,
              like.v_size,
              0,
              1 / sqrtf(size),
              ranges_at(device_ranges),
              ranges_at(ranges.data()),
              dropout};
    a.softcap = like.softcap ? 2 : 0; // near the scores' size, so that it changes them
    a.q = heads_from(a, data, 0);
    a.k = heads_from(a, data, heads);
    a.v = heads_from(a, data, heads + 1);
    a.d_out = data + TOKENS * a.q.token;
    return add_rotary(a, variant) < 0 || run(a, false, want) < 0 || run(a, true, got) < 0 ? -1 : agree(got, want, size);
}

int compare_variants(const Args &like) {
    for (const Variant variant : VARIANTS)
        if (const int same = like.dtype == MG_BF16 ? compare<bf16>(like, variant) : compare<fp16>(like, variant);
            same < 1)
            return same;
    return 1;
}

} // namespace

int hopper_passes_self_check(const Args &a) {
    enum Verdict : char { UNTRIED, PASSED, FAILED };
    static Verdict verdicts[2][2][2][MAX_TILED_HEAD / PACK + 1][MAX_TILED_HEAD / PACK + 1];
    Verdict &verdict =
        verdicts[a.softcap != 0][a.dropout.legacy_mask][a.dtype == MG_BF16][a.qk_size / PACK][a.v_size / PACK];
    if (verdict == UNTRIED) {
        if (cuda_synchronize() < 0) // so that an earlier kernel's fault is not blamed on this check
            return -1;
        const int same = compare_variants(a);
        if (same < 0)
            return -1;
        verdict = same ? PASSED : FAILED;
        if (!same)
            fprintf(stderr,
                    "megac: Hopper attention (%s, head size %d) disagrees with the mma.sync kernels on this GPU. "
                    "Using those, which are slower. Please report this.\n",
                    a.dtype == MG_BF16 ? "bf16" : "fp16", a.qk_size);
    }
    return verdict == PASSED;
}

} // namespace attention
