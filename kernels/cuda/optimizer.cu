// The gradient norm, and a fused optimizer step that clips, updates and casts in one pass. AdamW with 16-bit model
// weights moves 30 bytes for each weight, and 14 with bf16 gradients, remainders and FP8 moments.
#include "elementwise.cuh"

namespace {

constexpr int N = 4, UNROLL = 4;
static_assert(N * WARP == MG_STATE_BLOCK, "a warp finds a block's amax");

template <class T> __global__ void __launch_bounds__(THREADS) sum_squares(const void *x, int64_t n, float *partials) {
    constexpr int WIDTH = 16 / sizeof(T);
    float sums[N] = {};
    for (int64_t first = item(0, UNROLL) * WIDTH; first < n; first += global_threads() * UNROLL * WIDTH) {
        Pack<T, WIDTH> values[UNROLL] = {};
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            if (first + k * THREADS * WIDTH < n)
                values[k] = load<T, WIDTH>(x, first + k * THREADS * WIDTH);
#pragma unroll
        for (int i = 0; i < UNROLL * WIDTH; i++)
            sums[i % N] += values[i / WIDTH][i % WIDTH] * values[i / WIDTH][i % WIDTH];
    }
    const float sum = block_reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
    if (threadIdx.x == 0)
        partials[blockIdx.x] = sum;
}

// N elements of a state as they are stored. Loading and decoding are separate, so that a thread's loads overlap.
struct Stored {
    uint32_t words[N]; // a remainder's model weights are the last two
    float scale;
};

template <int COUNT> DEVICE void load_words(const void *array, int64_t at, uint32_t *words) {
    const Pack<uint32_t, COUNT> packed = load<uint32_t, COUNT>(array, at / N * COUNT);
    memcpy(words, &packed, sizeof packed);
}

DEVICE Stored load_state(mg_state_format format, const void *data, const float *scales, const void *model_weights,
                         int64_t at) {
    Stored stored = {{}, mg_is_scaled(format) ? scales[at / MG_STATE_BLOCK] : 1.f};
    if (format == MG_STATE_FP32)
        load_words<4>(data, at, stored.words);
    else if (format == MG_STATE_FP8)
        load_words<1>(data, at, stored.words);
    else
        load_words<2>(data, at, stored.words);
    if (format == MG_STATE_REMAINDER)
        load_words<2>(model_weights, at, stored.words + 2);
    return stored;
}

DEVICE void decode(mg_state_format format, const Stored &stored, float (&values)[N]) {
    const uint32_t *words = stored.words;
#pragma unroll
    for (int i = 0; i < N; i++) {
        const int shift = i % 2 * 16;
        if (format == MG_STATE_FP32)
            values[i] = __uint_as_float(words[i]);
        else if (format == MG_STATE_BF16)
            values[i] = Pack<bf16, 2>{{words[i / 2]}}[i % 2];
        else if (format == MG_STATE_FP16)
            values[i] = Pack<fp16, 2>{{words[i / 2]}}[i % 2] * stored.scale;
        else if (format == MG_STATE_FP8)
            values[i] = mg_from_fp8(MG_E4M3, uint8_t(words[0] >> 8 * i)) * stored.scale;
        else
            values[i] = mg_join_master(uint16_t(words[2 + i / 2] >> shift), uint16_t(words[i / 2] >> shift));
    }
}

template <class Convert> DEVICE void store_halves(void *array, int64_t at, const float (&values)[N], Convert convert) {
    const auto pair = [&](int i) { return convert(values[i]) | uint32_t(convert(values[i + 1])) << 16; };
    store(array, at / 2, Pack<uint32_t, 2>{{pair(0), pair(2)}});
}

// Leaves `values` as they would be loaded. For a scaled format the whole warp calls it.
DEVICE void store_state(mg_state_format format, const mg_state_array &state, void *model_weights, int64_t at,
                        const uint32_t (&indices)[N], float (&values)[N]) {
    if (format == MG_STATE_FP32)
        return store<float>(state.data, at, values);
    if (format == MG_STATE_REMAINDER) {
        store_halves(model_weights, at, values, [](float x) { return mg_weight_of_master(x); });
        return store_halves(state.data, at, values, [](float x) { return mg_remainder_of_master(x); });
    }
    float scale = 1, rounded[N];
    if (mg_is_scaled(format)) {
        const float amax = fmaxf(fmaxf(fabsf(values[0]), fabsf(values[1])), fmaxf(fabsf(values[2]), fabsf(values[3])));
        scale = mg_state_scale(format, warp_reduce(amax, Max()));
        if (at % MG_STATE_BLOCK == 0)
            state.scales[at / MG_STATE_BLOCK] = scale;
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
        rounded[i] = mg_round_state(&state, values[i] * mg_invert_power_of_two(scale), indices[i]);
        values[i] = rounded[i] * scale;
    }
    if (format != MG_STATE_FP8)
        return store_floats(format == MG_STATE_BF16 ? MG_BF16 : MG_F16, state.data, at, rounded);
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        word |= uint32_t(mg_to_fp8(MG_E4M3, rounded[i])) << 8 * i;
    static_cast<uint32_t *>(state.data)[at / N] = word;
}

// FP32_ADAMW compiles the usual case without the branches on the rule and the formats.
template <bool FP32_ADAMW>
__global__ void __launch_bounds__(THREADS, 4) update(const __grid_constant__ mg_optimizer_args a) {
    const int64_t at = global_thread() * N;
    if (at >= a.n)
        return;
    const mg_update_rule rule = FP32_ADAMW ? MG_ADAMW : a.rule;
    const auto format_of = [](const mg_state_array &state) { return FP32_ADAMW ? MG_STATE_FP32 : state.format; };
    const auto load_array = [&](const mg_state_array &state, bool is_read) {
        return is_read ? load_state(format_of(state), state.data, state.scales, a.model_weights, at) : Stored{};
    };
    const mg_state_format grad_format = FP32_ADAMW || a.grad_dtype == MG_F32 ? MG_STATE_FP32 : MG_STATE_BF16;
    const float scale = *a.grad_scale;
    const Stored stored[] = {load_state(grad_format, a.grad, nullptr, nullptr, at),
                             load_array(a.master, rule != MG_MUON), load_array(a.moments[0], mg_moment_count(rule) > 0),
                             load_array(a.moments[1], mg_moment_count(rule) > 1)};
    float grad[N], weight[N], exp_avg[N], exp_avg_sq[N];
    decode(grad_format, stored[0], grad);
    decode(format_of(a.master), stored[1], weight);
    decode(format_of(a.moments[0]), stored[2], exp_avg);
    decode(format_of(a.moments[1]), stored[3], exp_avg_sq);
#pragma unroll
    for (int i = 0; i < N; i++)
        weight[i] = rule == MG_ADAMW  ? mg_adamw(&a, weight[i], grad[i] * scale, exp_avg + i, exp_avg_sq + i)
                    : rule == MG_SGD  ? mg_sgd(&a, weight[i], grad[i] * scale, exp_avg + i)
                    : rule == MG_LION ? mg_lion(&a, weight[i], grad[i] * scale, exp_avg + i)
                    : rule == MG_MUON ? mg_muon_momentum(&a, grad[i] * scale, exp_avg + i)
                                      : mg_apply_update(&a, weight[i], grad[i]);
    if (!isfinite(scale)) // tested last, so that no load waits for it
        return;
    uint32_t indices[N] = {};
    if (!FP32_ADAMW)
        mg_global_indices(&a.coords, at, N, indices);
    store_state(format_of(a.master), a.master, a.model_weights, at, indices, weight);
    if (mg_moment_count(rule) > 0)
        store_state(format_of(a.moments[0]), a.moments[0], nullptr, at, indices, exp_avg);
    if (mg_moment_count(rule) > 1)
        store_state(format_of(a.moments[1]), a.moments[1], nullptr, at, indices, exp_avg_sq);
    if (a.model_weights && format_of(a.master) != MG_STATE_REMAINDER)
        store_floats(a.model_dtype, a.model_weights, at, weight);
}

__global__ void __launch_bounds__(THREADS) convert_state(const __grid_constant__ mg_convert_state_args a) {
    const int64_t at = global_thread() * N;
    if (at >= a.n)
        return;
    float values[N];
    if (a.stores) {
        unpack(load<float, N>(a.values, at), values);
        store_state(a.state.format, a.state, a.model_weights, at, {}, values);
    } else {
        decode(a.state.format, load_state(a.state.format, a.state.data, a.state.scales, a.model_weights, at), values);
        store<float>(a.values, at, values);
    }
}

} // namespace

int cuda_sum_squares(const mg_sum_squares_args *a) {
    const int blocks = int(mg_min(blocks_for(a->n * mg_dtype_size(a->dtype) / 16, UNROLL), 4 * gpu.sm_count));
    const auto kernel = a->dtype == MG_F32 ? sum_squares<float> : sum_squares<bf16>;
    float *partials = workspace<float>(blocks);
    if (!partials || launch("sum_squares", kernel, blocks, THREADS, 0, a->x, a->n, partials) < 0)
        return -1;
    return reduce_partials({partials, blocks, 1, 1, {a->total}});
}

int cuda_optimizer_step(const mg_optimizer_args *a) {
    const auto kernel = mg_is_all_fp32(a) && a->rule == MG_ADAMW ? update<true> : update<false>;
    return launch("optimizer step", kernel, blocks_for(a->n / N), THREADS, 0, *a);
}

int cuda_convert_state(const mg_convert_state_args *a) {
    return launch("optimizer state", convert_state, blocks_for(a->n / N), THREADS, 0, *a);
}
