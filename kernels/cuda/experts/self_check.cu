// The self-check of the tensor-core kernels, against the plain ones. Its problems have whole and ragged panels, an
// expert without rows, and spare rows. They run in one block, so that it wraps around its pipeline and uses both of its
// consumers.
#include "kernels/cuda/self_check.cuh"

#include "experts.cuh"
#include "kernels/cuda/hopper.cuh"

namespace experts {
namespace {

constexpr int TOKENS = 72, TOP_K = 2, SLOTS = TOKENS * TOP_K, EXPERTS = 3;
constexpr int32_t OFFSETS[EXPERTS + 1] = {0, 3, 3, 136};

// Makes random inputs on the device. If one fails, the error is set and so is `failed`.
struct Inputs {
    uint64_t key = 0;
    bool failed = false;

    template <class T, class Draw> T *array(int64_t count, Draw draw) {
        std::vector<T> values(count);
        key++;
        for (int64_t i = 0; i < count; i++)
            values[i] = T(draw(i));
        T *copy = failed ? nullptr : uploaded(values);
        failed = !copy;
        return copy;
    }

    template <class T> T *uniform(int64_t count, float low = -1) {
        return array<T>(count, [&](int64_t i) { return low + 2 * mg_uniform(key, i); });
    }

    mg_expert_rows rows() {
        mg_expert_rows rows = {TOKENS, TOP_K, EXPERTS, SLOTS};
        rows.offsets = array<int32_t>(EXPERTS + 1, [](int64_t i) { return OFFSETS[i]; });
        rows.token = array<int32_t>(SLOTS, [&](int64_t i) { return mg_fold_in(key, i) % TOKENS; });
        rows.weight = uniform<float>(SLOTS, 0.5f);
        return rows;
    }

    // Replaces a matrix by one of this shape. `is_padding(col)` says which of an FP8 matrix's columns must be zeros.
    template <class T, class Padding>
    void matrix(const void *&data, mg_fp8_matrix &fp8, int64_t rows, int64_t cols, Padding is_padding) {
        if (!fp8.data) {
            data = uniform<T>(rows * cols);
            return;
        }
        fp8.data = array<uint8_t>(rows * cols, [&](int64_t i) {
            return is_padding(i % cols) ? 0 : mg_to_fp8(fp8.format, mg_uniform(key, i) - 0.5f);
        });
        fp8.scale_inv = uniform<float>(mg_fp8_scale_count(fp8.scaling, rows, cols), 0.25f);
    }
};

// Runs the kernel and the plain one, each on its own copy of the outputs, at which `point(g, copy)` points g. The
// outputs start as random values, and are one array of `count`.
template <class T, class Args, class Point> int compare(Kernel kernel, Args g, int64_t count, Point point) {
    std::vector<T> results[2];
    for (const Kernel which : {PLAIN, kernel}) {
        T *outputs = Inputs{1 << 16}.uniform<T>(count);
        if (!outputs)
            return -1;
        const int status = point(g, outputs, [&] { return run(which, g, 1); });
        if (status == LAUNCH_REJECTED) { // a failed call must not be blamed on the next launch
            cudaGetLastError();
            return 0;
        }
        std::vector<T> &result = results[which != PLAIN];
        result.resize(count);
        const char *what = "the first use of the experts' fast kernels, which MEGAC_CUDA_EXPERTS=mma or plain avoids";
        if (status < 0 || check(cudaStreamSynchronize(stream), what) < 0 ||
            cuda_download(result.data(), outputs, count * sizeof(T)) < 0)
            return -1;
    }
    return agree(results[1], results[0], PACK);
}

// The least size above `size` that the kernels take.
int64_t size_above(const mg_fp8_matrix &fp8, int64_t size) {
    return mg_round_up(size + 1, !fp8.data                      ? PACK
                                 : fp8.scaling == MG_PER_TENSOR ? MG_FP8_ALIGNMENT
                                                                : int(MG_FP8_BLOCK));
}

template <class T> int compare_rows(Kernel kernel, mg_grouped_gemm_args g) {
    Inputs inputs;
    const auto never = [](int64_t) { return false; };
    g.rows = inputs.rows();
    g.n = size_above(g.fp8_a, 64);
    g.k = size_above(g.fp8_a, 128);
    const int64_t cols = mg_product_cols(&g), c_size = SLOTS * g.n, hidden_size = SLOTS * mg_hidden_cols(&g);
    const int64_t dots_size = SLOTS * mg_ceil_div(g.n, MG_DOT_COLS);
    inputs.matrix<T>(g.a, g.fp8_a, g.gathers ? TOKENS : SLOTS, g.k, never);
    inputs.matrix<T>(g.b, g.fp8_b, g.trans_b ? EXPERTS * cols : cols, g.trans_b ? g.k : EXPERTS * g.k, never);
    g.bias = g.bias ? inputs.uniform<T>(EXPERTS * cols) : nullptr;
    if (inputs.failed)
        return -1;
    return compare<T>(kernel, g, c_size + hidden_size + dots_size, [&](auto &args, T *outputs, auto run) {
        args.c = outputs;
        args.hidden = outputs + c_size;
        args.dots = Inputs().uniform<float>(dots_size);
        const mg_operand rounded_dots = {outputs + c_size + hidden_size, 0, args.dtype, {1}};
        const mg_map_args copy = {MG_COPY, false, 1, {dots_size}, rounded_dots, {{args.dots, 0, MG_F32, {1}}}};
        const int status = args.dots ? run() : -1;
        return status < 0 ? status : cuda_map(&copy);
    });
}

template <class T> int compare_wgrad(Kernel kernel, mg_grouped_wgrad_args g) {
    Inputs inputs;
    const auto is_padding = [](int64_t col) {
        for (int e = 0; e < EXPERTS; e++)
            if (const int64_t row = col - mg_padded_row(e, OFFSETS[e]); row >= 0 && row < OFFSETS[e + 1] - OFFSETS[e])
                return false;
        return true;
    };
    g.rows = inputs.rows();
    g.m = 144, g.n = 80;
    g.accumulate = true;
    const int64_t padded = mg_padded_slots(&g.rows);
    inputs.matrix<T>(g.a, g.fp8_a, g.m, g.fp8_a.data ? padded : SLOTS, is_padding);
    inputs.matrix<T>(g.b, g.fp8_b, g.n, g.fp8_b.data ? padded : SLOTS, is_padding);
    if (inputs.failed)
        return -1;
    return compare<float>(kernel, g, EXPERTS * g.m * g.n, [](auto &args, float *outputs, auto run) {
        args.c = outputs;
        return run();
    });
}

} // namespace

int agrees_with_plain(Kernel kernel, const mg_grouped_gemm_args &like) {
    return like.dtype == MG_BF16 ? compare_rows<bf16>(kernel, like) : compare_rows<fp16>(kernel, like);
}
int agrees_with_plain(Kernel kernel, const mg_grouped_wgrad_args &like) {
    return like.dtype == MG_BF16 ? compare_wgrad<bf16>(kernel, like) : compare_wgrad<fp16>(kernel, like);
}

} // namespace experts
