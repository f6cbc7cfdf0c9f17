// Selects the attention kernel for a problem. MEGAC_CUDA_ATTENTION names the most specialized kernel allowed.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "attention.cuh"

namespace attention {
namespace {

enum Kernel { FAILED = -1, PLAIN, DECODE_LATENTS, DECODE, MMA, HOPPER };

Kernel kernel_limit() {
    const char *name = getenv("MEGAC_CUDA_ATTENTION");
    if (!name || !*name || !strcmp(name, "hopper"))
        return HOPPER;
    if (!strcmp(name, "mma"))
        return MMA;
    if (!strcmp(name, "plain"))
        return PLAIN;
    core->fail(MG_EVALUE, "MEGAC_CUDA_ATTENTION is '%s', expected hopper, mma or plain", name);
    return FAILED;
}

bool rows_aligned(const Args &a, const mg_head_view &x, int tokens, int heads) {
    const int64_t strides = (tokens > 1 ? x.token : 0) | (a.groups > 1 ? x.group : 0) | (heads > 1 ? x.head : 0);
    return aligned(x.data) && strides % PACK == 0;
}

bool is_tiled_head(int qk_size, int v_size) {
    return (qk_size | v_size) % PACK == 0 && std::max(qk_size, v_size) <= MAX_TILED_HEAD;
}
// The Hopper kernels pad heads to 64 channels, so a narrower head would be at least half padding.
constexpr int MIN_HOPPER_HEAD = 40;
bool is_hopper_head(int qk_size, int v_size) {
    return v_size >= MIN_HOPPER_HEAD && (qk_size == v_size || qk_size > std::max(v_size, 128));
}

// Whether this is the cache of multi-latent attention, with rows too wide for the ordinary kernels.
bool is_wide_latent_cache(const Args &a) {
    const bool shares_rows = a.v.data == a.k.data && a.v.token == a.k.token && a.groups == 1 && a.v_size <= a.qk_size;
    return shares_rows && a.keys > a.queries && (a.qk_size | a.v_size) % PACK == 0 && a.qk_size > MAX_TILED_HEAD &&
           a.qk_size <= MAX_CACHED_KEY && a.v_size <= MAX_CACHED_LATENT;
}

// The tensor-core kernels mask the scores and take their maximum before scaling them, so the scale must be positive.
bool can_use_tensor_cores(const Args &a) {
    return a.dtype != MG_F32 && a.scale > 0 && aligned(a.out, a.d_out) &&
           rows_aligned(a, a.q, a.queries, a.heads_per_group) && rows_aligned(a, a.dq, a.queries, a.heads_per_group) &&
           rows_aligned(a, a.k, a.keys, 1) && rows_aligned(a, a.dk, a.keys, 1) && rows_aligned(a, a.v, a.keys, 1) &&
           rows_aligned(a, a.dv, a.keys, 1);
}

// Whether each sequence has only a few queries over a KV cache, so that a tile of queries would be nearly empty.
bool is_decoding(const Args &a) {
    constexpr int64_t FEW = 4;
    if (a.keys <= a.queries || a.d_out || a.dropout.threshold)
        return false;
    int sequences = 1;
    for (int t = 1; t < a.queries; t++)
        sequences += a.host_ranges.lo[t] >= a.host_ranges.hi[t - 1];
    return a.queries <= FEW * sequences;
}

Kernel select_kernel(const Args &a) {
    if (int64_t(a.queries) * head_count(a) > INT_MAX) {
        core->fail(MG_EVALUE, "attention: %d tokens of %d heads, expected fewer than 2^31 in all", a.queries,
                   head_count(a));
        return FAILED;
    }
    const Kernel limit = kernel_limit();
    if (limit <= PLAIN || !can_use_tensor_cores(a))
        return std::min(limit, PLAIN);
    if (!is_tiled_head(a.qk_size, a.v_size))
        return is_wide_latent_cache(a) && !a.softcap ? DECODE_LATENTS : PLAIN;
    if (is_decoding(a))
        return DECODE;
    if (limit == MMA || !is_sm90() || !is_hopper_head(a.qk_size, a.v_size))
        return MMA;
    const int passed = hopper_passes_self_check(a);
    return passed < 0 ? FAILED : passed ? HOPPER : MMA;
}

} // namespace

int rotary_backward(const Args &a) {
    for (int axis = 0; axis < a.rotary_axes; axis++)
        if (cuda_rotary(&a.rotary[axis]) < 0)
            return -1;
    return 0;
}

} // namespace attention

using namespace attention;

const char *cuda_why_slow_attention(mg_dtype dtype, int qk_size, int v_size) {
    static char message[400];
    const char *const SLOW = "without tensor cores, which is many times slower";
    char heads[96];
    if (qk_size == v_size)
        snprintf(heads, sizeof heads, "a head size of %d", qk_size);
    else
        snprintf(heads, sizeof heads, "query and key heads of %d and value heads of %d", qk_size, v_size);
    if (!is_tiled_head(qk_size, v_size))
        snprintf(message, sizeof message,
                 "attention with %s runs %s. Tensor cores need %sa head size that is a multiple of %d, up to %d", heads,
                 SLOW, dtype == MG_F32 ? "--bf16 or --fp16, and " : "", PACK, MAX_TILED_HEAD);
    else if (dtype == MG_F32)
        snprintf(message, sizeof message, "attention in float32 runs %s. Tensor cores need --bf16 or --fp16", SLOW);
    else if (is_sm90() && !is_hopper_head(qk_size, v_size))
        snprintf(message, sizeof message,
                 "attention with %s runs on the slower mma.sync kernels. The Hopper kernels need head sizes from %d to "
                 "%d, which are equal unless queries and keys are wider than both the values and 128. They are fastest "
                 "at 64 and 128",
                 heads, MIN_HOPPER_HEAD, MAX_TILED_HEAD);
    else
        return nullptr;
    return message;
}

int cuda_attention_forward(const mg_attention_args *a) {
    switch (select_kernel(*a)) {
    case PLAIN:
        return plain_forward(*a);
    case DECODE_LATENTS:
        return decode_latents(*a);
    case DECODE:
        return decode(*a);
    case MMA:
        return mma_forward(*a);
    case HOPPER:
        return std::max(hopper_forward(*a, gpu.sm_count), -1);
    default:
        return -1;
    }
}

int cuda_attention_backward(const mg_attention_args *a) {
    switch (select_kernel(*a)) {
    case PLAIN:
        return plain_backward(*a);
    case MMA:
        return mma_backward(*a);
    case HOPPER:
        return std::max(hopper_backward(*a, gpu.sm_count), -1);
    default:
        return -1;
    }
}
