/* Rows of any dtype to fp32 and back. Rounding is to nearest, ties to even. */
#include "cpu.h"
#include "kernels/scalar.h"

MG_INLINE float from_half(uint16_t half) {
    const uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13, sign = (uint32_t)(half & 0x8000) << 16;
    /* A subnormal is the difference of two normal numbers, which keeps the arithmetic off its slow path. */
    const uint32_t subnormal = to_bits(from_bits(magnitude + (113u << 23)) - 0x1p-14f);
    const uint32_t rebiased = magnitude + (magnitude >= 31u << 23 ? 224u << 23 : 112u << 23);
    return from_bits(sign | (magnitude < 1u << 23 ? subnormal : rebiased));
}

MG_INLINE uint16_t to_half(float x) {
    const uint32_t magnitude = to_bits(x) & 0x7fffffff, sign = to_bits(x) >> 16 & 0x8000;
    const uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f); /* the sum does the rounding */
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t inf_or_nan = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (uint16_t)(sign | (magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : inf_or_nan));
}

MG_INLINE uint16_t to_bfloat16(float x) {
    const uint32_t bits = to_bits(x);
    return (uint16_t)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#define EACH(...)                                                    \
    _Pragma("omp simd") for (int64_t i = 0; i < n; i++) __VA_ARGS__; \
    break

const float *to_fp32(mg_dtype dtype, const void *from, int64_t n, float *buffer) {
    switch (dtype) {
    case MG_F32:
        return from;
    case MG_BF16:
        EACH(buffer[i] = from_bits((uint32_t)((const uint16_t *)from)[i] << 16));
    case MG_F16:
        EACH(buffer[i] = from_half(((const uint16_t *)from)[i]));
    case MG_I64:
        EACH(buffer[i] = (float)((const int64_t *)from)[i]);
    case MG_I32:
        EACH(buffer[i] = (float)((const int32_t *)from)[i]);
    case MG_BOOL:
        EACH(buffer[i] = ((const uint8_t *)from)[i] != 0);
    case MG_E4M3:
    case MG_E5M2:
        EACH(buffer[i] = ((const uint8_t *)from)[i]);
    }
    return buffer;
}

void from_fp32(mg_dtype dtype, void *to, const float *from, int64_t n) {
    switch (dtype) {
    case MG_F32:
        if (to != from)
            memcpy(to, from, (size_t)n * sizeof(float));
        break;
    case MG_BF16:
        EACH(((uint16_t *)to)[i] = to_bfloat16(from[i]));
    case MG_F16:
        EACH(((uint16_t *)to)[i] = to_half(from[i]));
    case MG_I64:
        EACH(((int64_t *)to)[i] = mg_to_integer(from[i]));
    case MG_I32:
        EACH(((int32_t *)to)[i] = (int32_t)mg_to_integer(from[i]));
    case MG_BOOL:
        EACH(((uint8_t *)to)[i] = from[i] != 0);
    case MG_E4M3:
    case MG_E5M2:
        EACH(((uint8_t *)to)[i] = (uint8_t)mg_to_integer(from[i]));
    }
}

void load_tile(mg_dtype dtype, float *to, const void *from, int64_t stride, int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; row++, to += cols)
        from_fp32(MG_F32, to, to_fp32(dtype, at(dtype, from, row * stride), cols, to), cols);
}

/* The rows are too far apart for the hardware prefetcher. */
void store_tile(mg_dtype dtype, void *to, int64_t stride, const float *from, int64_t rows, int64_t cols) {
    enum { AHEAD = 8 };
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t byte = 0; row + AHEAD < rows && byte < cols * mg_dtype_size(dtype); byte += 64)
            __builtin_prefetch((char *)at(dtype, to, (row + AHEAD) * stride) + byte, 1);
        if (dtype != MG_F32) {
            from_fp32(dtype, at(dtype, to, row * stride), from + row * cols, cols);
            continue;
        }
#pragma omp simd
        for (int64_t i = 0; i < cols; i++) /* short rows, for which this is faster than memcpy */
            ((float *)to)[row * stride + i] = from[row * cols + i];
    }
}
