// Each memory-bound kernel's bytes a second, beside a device copy in the same run: memory_bound [TOKENS].
// A kernel's bytes are the least it must move: each input read once, and each output written once.
#include "program.cuh"

namespace {

constexpr int64_t HIDDEN = 2048, FFN = 8192, CLASSES = 50304, POSITIONS = 4096;
constexpr int GROUPS = 8, HEADS_PER_GROUP = 4, HEAD_SIZE = 64;
constexpr int64_t QKV = GROUPS * (HEADS_PER_GROUP + 2) * HEAD_SIZE;

int repeats;
double copy_rate;

// 0, step, 2 * step... modulo `end`.
int32_t *indices(int64_t n, int64_t step, int64_t end) {
    std::vector<int32_t> values(n);
    for (int64_t i = 0; i < n; i++)
        values[i] = int32_t(i * step % end);
    void *data = allocate(4 * n);
    kernels->upload(data, values.data(), 4 * n);
    return static_cast<int32_t *>(data);
}

double measure(const char *name, int64_t bytes, const Work &work) {
    const double seconds = seconds_of(name, {work}, repeats)[0], rate = bytes / seconds;
    printf("| %-36s | %8.1f | %8.1f | %6.0f | %5.2f |\n", name, bytes / 1e6, seconds * 1e6, rate / 1e9,
           copy_rate ? rate / copy_rate : 1);
    return rate;
}

template <class Args> void measure(const char *name, int64_t bytes, int (*kernel)(const Args *), const Args &args) {
    measure(name, bytes, [&] { return kernel(&args); });
}

void norms(int64_t tokens) {
    const int64_t n = tokens * HIDDEN;
    mg_add_norm_args a = {MG_BF16, tokens, HIDDEN,     bfloats(n), bfloats(n),
                          1,       {},     bfloats(n), bfloats(n), bfloats(HIDDEN)};
    a.eps = 1e-5f, a.rstd = floats(tokens), a.d_weight = floats(HIDDEN);
    a.dy = bfloats(n), a.dx_skip = bfloats(n), a.dx = bfloats(n);
    measure("add + RMSNorm", 8 * n, kernels->add_norm_forward, a);
    measure("add + RMSNorm, backward", 8 * n, kernels->add_norm_backward, a);
    a.dropout = {UINT32_MAX / 10, 1 / 0.9f};
    a.mean = floats(tokens), a.bias = bfloats(HIDDEN), a.d_bias = floats(HIDDEN), a.d_branch = a.y;
    measure("dropout + add + LayerNorm", 8 * n, kernels->add_norm_forward, a);
    measure("the same, backward", 10 * n, kernels->add_norm_backward, a);
    a.d_branch_sums = floats(HIDDEN);
    measure("the same, with a bias gradient", 10 * n, kernels->add_norm_backward, a);
}

void heads(int64_t tokens) {
    const int64_t n = tokens * QKV, group = QKV / GROUPS;
    void *qkv = bfloats(n), *weight = bfloats(HEAD_SIZE), *out = bfloats(n);
    const mg_head_norm_args a = {MG_BF16,
                                 tokens * GROUPS,
                                 HEADS_PER_GROUP,
                                 HEAD_SIZE,
                                 true,
                                 1e-5f,
                                 0,
                                 qkv,
                                 {weight, weight},
                                 {},
                                 bfloats(n),
                                 out,
                                 out,
                                 {floats(HEAD_SIZE), floats(HEAD_SIZE)}};
    const int64_t turned = tokens * GROUPS * (HEADS_PER_GROUP + 1) * HEAD_SIZE;
    measure("head norm", 4 * n, kernels->head_norm_forward, a);
    measure("head norm, backward", 4 * n + 2 * turned, kernels->head_norm_backward, a);
    measure("rotary", 4 * turned, kernels->rotary,
            {MG_BF16,
             {qkv, QKV, group, HEAD_SIZE},
             tokens,
             GROUPS,
             HEADS_PER_GROUP + 1,
             0,
             HEAD_SIZE / 2,
             false,
             false,
             indices(tokens, 1, POSITIONS),
             floats(POSITIONS * HEAD_SIZE)});
}

void activations(int64_t tokens) {
    const int64_t n = tokens * FFN;
    mg_activation_args a = {MG_BF16, MG_SILU, MG_GATE_FIRST, tokens, FFN, bfloats(2 * n), bfloats(n)};
    measure("bias gradient", 2 * n, kernels->reduce, {MG_SUM, MG_BF16, MG_F32, 1, tokens, FFN, a.y, floats(FFN), true});
    measure("SwiGLU", 6 * n, kernels->activation_forward, a);
    measure("SwiGLU, backward", 12 * n, kernels->activation_backward, a);
    a.function = MG_GELU_TANH, a.gate = MG_UNGATED, a.x = bfloats(n);
    measure("GELU", 4 * n, kernels->activation_forward, a);
    measure("GELU, backward", 8 * n, kernels->activation_backward, a);
    a.skips_value = true, a.dx_sums = floats(FFN);
    measure("the same, kept, with a bias gradient", 6 * n, kernels->activation_backward, a);
}

void fp8(int64_t tokens) {
    const int64_t n = tokens * HIDDEN, padded = mg_fp8_padded(tokens);
    const auto cast_of = [&](int64_t cols) {
        mg_fp8_cast_args cast = {MG_BF16, MG_E4M3, MG_PER_TENSOR, tokens, cols};
        cast.q = allocate(padded * cols), cast.transposed = allocate(padded * cols);
        cast.scale_inv = floats(mg_fp8_scale_count(MG_BLOCKS_1D, tokens, cols));
        cast.transposed_scale_inv = floats(mg_fp8_scale_count(MG_BLOCKS_1D, cols, tokens));
        cast.scale = floats(1), cast.amax = floats(1);
        return cast;
    };
    mg_fp8_cast_args cast = cast_of(HIDDEN);
    cast.x = bfloats(n);
    measure("FP8 amax", 2 * n, kernels->fp8_amax, {MG_BF16, n, cast.x, cast.amax});
    measure("FP8 cast and transpose", 4 * n, kernels->fp8_cast, cast);
    measure("FP8 transpose", 2 * n, kernels->fp8_transpose, {tokens, HIDDEN, cast.q, cast.transposed});
    cast.scaling = MG_BLOCKS_1D, cast.amax = nullptr;
    measure("FP8 cast and transpose, in blocks", 4 * n, kernels->fp8_cast, cast);

    const int64_t outputs = tokens * FFN;
    mg_fp8_activation_args a = {{MG_BF16, MG_SILU, MG_GATE_FIRST, tokens, FFN, bfloats(2 * outputs)}};
    a.saved = allocate(mg_fp8_saved_bytes(&a.activation));
    a.saved_scale_inv = floats(mg_fp8_saved_scales(&a.activation));
    a.y_cast = cast_of(FFN), a.dx_cast = cast_of(2 * FFN), a.dy = bfloats(outputs);
    measure("SwiGLU with FP8 casts", 8 * outputs, kernels->fp8_activation_forward, a);
    a.activation.x = nullptr, a.y_cast = {};
    measure("SwiGLU with FP8 casts, backward", 8 * outputs, kernels->fp8_activation_backward, a);
}

void vocabulary(int64_t tokens) {
    const int64_t n = tokens * HIDDEN;
    mg_loss_args a = {MG_BF16,
                      tokens,
                      CLASSES,
                      CLASSES - 47,
                      bfloats(tokens * CLASSES),
                      indices(tokens, 7, CLASSES - 47),
                      floats(tokens),
                      floats(tokens),
                      floats(tokens)};
    measure("loss", 2 * tokens * CLASSES, kernels->loss_forward, a);
    measure("loss, backward", 4 * tokens * CLASSES, kernels->loss_backward, a);
    a.with_gradient = true;
    measure("loss with its gradient", 4 * tokens * CLASSES, kernels->loss_forward, a);
    const int32_t *in_order = indices(tokens + 1, 1, tokens + 1), *shuffled = indices(tokens, 1000003, tokens);
    void *rows = bfloats(n);
    measure("embedding", 4 * n, kernels->gather_rows, {tokens, 2 * HIDDEN, bfloats(n), shuffled, rows});
    measure("embedding, backward", 10 * n, kernels->scatter_add_rows,
            {MG_BF16, tokens, HIDDEN, in_order, in_order, shuffled, rows, floats(n), 1});
}

// The mixer of hybrid-450m, whose projection gives rows of [z | v | steps].
void mamba(int64_t tokens) {
    constexpr int HEADS = HIDDEN / HEAD_SIZE, STATE = 128, CHANNELS = HIDDEN + 2 * GROUPS * STATE;
    const int64_t stride = HIDDEN + CHANNELS + HEADS, n = tokens * HIDDEN;
    void *wide = bfloats(tokens * stride), *d_wide = bfloats(tokens * stride);
    mg_conv_args conv = {MG_BF16, tokens, CHANNELS, stride, MG_MAX_CONV_WIDTH, indices(tokens, 0, 1), wide};
    conv.weight = bfloats(CHANNELS * MG_MAX_CONV_WIDTH), conv.bias = bfloats(CHANNELS),
    conv.out = bfloats(tokens * CHANNELS);
    conv.dv = d_wide, conv.d_weight = floats(CHANNELS * MG_MAX_CONV_WIDTH), conv.d_bias = floats(CHANNELS);
    measure("convolution", 4 * tokens * CHANNELS, kernels->conv_forward, conv);
    measure("convolution, backward", 6 * tokens * CHANNELS, kernels->conv_backward, conv);
    mg_gated_norm_args norm = {MG_BF16, tokens, HIDDEN, HIDDEN / GROUPS, stride, 1e-5f, wide, bfloats(HIDDEN)};
    norm.y = bfloats(n), norm.out = bfloats(n), norm.dz = d_wide, norm.d_weight = floats(HIDDEN);
    measure("gated norm", 6 * n, kernels->gated_norm_forward, norm);
    measure("gated norm, backward", 12 * n, kernels->gated_norm_backward, norm);
}

void optimizer(int64_t n) {
    mg_optimizer_args a = {MG_ADAMW, n, MG_F32, MG_BF16, floats(n), floats(1), {MG_STATE_FP32, floats(n)}};
    a.moments[0].data = floats(n), a.moments[1].data = floats(n), a.model_weights = bfloats(n);
    a.lr = 1e-4f, a.weight_decay = 0.1f, a.eps = 1e-8f, a.bias_correction1 = a.bias_correction2 = 1;
    a.beta1 = 0.9f, a.beta2 = 0.95f, a.one_minus_beta1 = 0.1f, a.one_minus_beta2 = 0.05f;
    float *total = floats(1);
    measure("gradient norm", 4 * n, kernels->sum_squares, {MG_F32, a.grad, n, total});
    measure("clip + AdamW + cast", 30 * n, kernels->optimizer_step, a);
    measure("cast to bf16", 6 * n, kernels->map,
            {MG_COPY, false, 1, {n}, dense(a.model_weights, MG_BF16), {dense(a.master.data, MG_F32)}});
}

} // namespace

int main(int count, char **words) {
    const int64_t tokens = count > 1 ? atoi(words[1]) : 32768;
    if (tokens < 1)
        fail(MG_EVALUE, "usage: %s [TOKENS]", words[0]);
    repeats = tokens < 1024 ? 1 : 20;
    open_backend();
    setvbuf(stdout, nullptr, _IOLBF, 0);
    printf("%s; %ld tokens in bf16\n\n", kernels->description, long(tokens));
    printf("| %-36s | %8s | %8s | %6s | Ratio |\n|---|--:|--:|--:|--:|\n", "Kernel", "MB", "us", "GB/s");
    const int64_t n = tokens * HIDDEN;
    void *from = floats(n), *to = floats(n);
    copy_rate =
        measure("device copy", 8 * n, [&] { return cudaMemcpyAsync(to, from, 4 * n, cudaMemcpyDeviceToDevice); });
    norms(tokens);
    heads(tokens);
    activations(tokens);
    fp8(tokens);
    vocabulary(tokens);
    mamba(tokens);
    optimizer(n);
}
