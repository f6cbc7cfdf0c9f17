/* The formats in which an optimizer stores master weights and moments, shared by every backend. */
#pragma once
#include "fp8.h"
#include "random.h"

/* FP16 and FP8 (E4M3) store values divided by a power of two, one for each block of MG_STATE_BLOCK. So a value converts
 * to fp32 and back exactly, and a run resumes bit for bit from a checkpoint in fp32.
 * REMAINDER is an fp32 master weight minus its bf16 model weight, counted in fp32 steps as an int16. */
#define MG_STATE_FORMATS(X) X(MG_STATE_FP32) X(MG_STATE_BF16) X(MG_STATE_FP16) X(MG_STATE_FP8) X(MG_STATE_REMAINDER)
typedef enum { MG_STATE_FORMATS(MG_ENUM_MEMBER) } mg_state_format;
enum { MG_STATE_BLOCK = 128 };

MG_INLINE bool mg_is_scaled(mg_state_format format) { return format == MG_STATE_FP16 || format == MG_STATE_FP8; }
MG_INLINE int64_t mg_state_size(mg_state_format format) {
    return format == MG_STATE_FP32 ? 4 : format == MG_STATE_FP8 ? 1 : 2;
}

/* Unless the format is FP32, it has whole blocks. */
typedef struct {
    mg_state_format format;
    void *data;
    float *scales;     /* one for each block, if the format is scaled */
    bool is_divisor;   /* a value that is not zero is never rounded to zero */
    uint64_t rounding; /* the key of stochastic rounding, or 0 to round to nearest */
} mg_state_array;

/* Where a kernel's elements lie in the full parameter. The shard is [outer, width, inner], the full parameter
 * [outer, whole_width, inner], and the kernel's first element is the shard's number `first`. */
typedef struct {
    int64_t first, width, whole_width, inner;
    const int32_t *positions; /* [width], along the full parameter's axis; NULL if it is not split */
} mg_shard_coords;

MG_INLINE uint32_t mg_global_index(const mg_shard_coords *coords, int64_t i) {
    if (!coords->positions)
        return (uint32_t)(coords->first + i);
    const int64_t row = (coords->first + i) / coords->inner, outer = row / coords->width;
    const int64_t whole_row = outer * coords->whole_width + coords->positions[row - outer * coords->width];
    return (uint32_t)(coords->first + i + (whole_row - row) * coords->inner);
}

/* The same for elements [first, first + n). They are usually adjacent in the full parameter too. */
MG_INLINE void mg_global_indices(const mg_shard_coords *coords, int64_t first, int n, uint32_t *indices) {
    const uint32_t start = mg_global_index(coords, first);
    const bool adjacent = mg_global_index(coords, first + n - 1) - start == (uint32_t)n - 1;
    for (int i = 0; i < n; i++)
        indices[i] = adjacent ? start + (uint32_t)i : mg_global_index(coords, first + i);
}

MG_INLINE float mg_invert_power_of_two(float x) { return mg_bits_float(0x7f000000u - mg_float_bits(x)); }

/* The smallest power of two that brings a block's amax down to 2^15 in fp16, or to 2^8 in E4M3. The lower limit keeps
 * every value that the block can store a normal fp32 number. */
MG_INLINE float mg_state_scale(mg_state_format format, float amax) {
    const float above = mg_bits_float((mg_float_bits(amax) + 0x7fffffu) & 0x7f800000u);
    const float scale = above * (format == MG_STATE_FP8 ? 0x1p-8f : 0x1p-15f);
    return scale > 0x1p-100f ? scale : 0x1p-100f;
}

/* Rounds x to a value that BF16, FP16 or FP8 holds exactly. Stochastic rounding is unbiased, so a change of less than
 * half a step, such as a second moment's decay, still takes effect on average. */
MG_INLINE float mg_round_state(const mg_state_array *state, float x, uint32_t global_index) {
    const mg_state_format format = state->format;
    const float epsilon = format == MG_STATE_BF16 ? 0x1p-7f : format == MG_STATE_FP16 ? 0x1p-10f : 0x1p-3f;
    const float least = format == MG_STATE_BF16 ? 0x1p-126f : format == MG_STATE_FP16 ? 0x1p-24f : 0x1p-9f;
    const float relative = mg_bits_float(mg_float_bits(x) & 0x7f800000u) * epsilon;
    const float step = relative > least ? relative : least;
    const float steps = fabsf(x) * mg_invert_power_of_two(step), below = floorf(steps);
    const float draw = (float)(int32_t)(mg_hash32(state->rounding, global_index) >> 8) * 0x1p-24f;
    const float threshold = state->is_divisor & (below == 0) ? 0.f : state->rounding ? draw : 0.5f;
    return copysignf((below + (steps - below > threshold ? 1.f : 0.f)) * step, x);
}

/* The model weight is the master weight rounded to nearest, with ties away from zero. */
MG_INLINE uint16_t mg_weight_of_master(float master) { return (uint16_t)((mg_float_bits(master) + 0x8000u) >> 16); }
MG_INLINE uint16_t mg_remainder_of_master(float master) { return (uint16_t)mg_float_bits(master); }

/* A weight that a user has set to zero may still have a negative remainder, which must not wrap around to NaN. */
MG_INLINE float mg_join_master(uint16_t weight, uint16_t remainder) {
    const int32_t offset = (int16_t)remainder;
    return mg_bits_float(((uint32_t)weight << 16) + (uint32_t)(offset < 0 && !(weight & 0x7fff) ? 0 : offset));
}
