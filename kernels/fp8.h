/* FP8: the two formats, their scales, and the kernels that cast and multiply. A value x is stored as the byte
 * q = cast(x * s), with 1 / s beside it. Every backend uses the formulas below, so all give the same bytes and scales.
 *
 * An amax is the largest absolute value of a tensor as it is stored, or NaN if the tensor has one. A kernel with an
 * `amax` argument does *amax = max(*amax, the tensor's amax), unless that is NULL, so the caller zeroes it first. The
 * bits of amaxes order as int32 values do, with NaN last. */
#pragma once
#include <string.h>

#include "common.h"

/* ---- Formats ---- */

MG_INLINE uint32_t mg_float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

MG_INLINE float mg_bits_float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

MG_INLINE uint32_t mg_abs_bits(float x) { return mg_float_bits(x) & 0x7fffffff; }
MG_INLINE float mg_fp8_max(mg_dtype format) { return format == MG_E4M3 ? 448.f : 57344.f; }
MG_INLINE int mg_fp8_mantissa_bits(mg_dtype format) { return format == MG_E4M3 ? 3 : 2; }
MG_INLINE uint32_t mg_fp8_exponent_bias(mg_dtype format) { return format == MG_E4M3 ? 7 : 15; }

/* Rounds to nearest even. What is too large, infinity too, saturates at the format's maximum, and NaN becomes 0x7f.
 * This is PTX's cvt.rn.satfinite. */
MG_INLINE uint8_t mg_to_fp8(mg_dtype format, float x) {
    const int dropped = 23 - mg_fp8_mantissa_bits(format);
    const uint32_t rebias = (127 - mg_fp8_exponent_bias(format)) << 23, least_normal = rebias + (1u << 23);
    const uint32_t largest = mg_float_bits(mg_fp8_max(format)), absolute = mg_abs_bits(x);
    const uint32_t size = absolute < largest ? absolute : largest;
    /* The last place of `rounder` is the least subnormal, so adding it does the rounding. */
    const uint32_t rounder = least_normal + ((uint32_t)dropped << 23);
    const uint32_t subnormal = mg_float_bits(mg_bits_float(size) + mg_bits_float(rounder)) - rounder;
    const uint32_t normal = (size - rebias + (1u << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
    const uint32_t byte = (mg_float_bits(x) >> 24 & 0x80) | (size < least_normal ? subnormal : normal);
    return (uint8_t)(absolute > 0x7f800000 ? 0x7f : byte);
}

MG_INLINE float mg_from_fp8(mg_dtype format, uint8_t byte) {
    const uint32_t rebias = (127 - mg_fp8_exponent_bias(format)) << 23, least_normal = rebias + (1u << 23);
    const uint32_t code = byte & 0x7fu, normal = (code << (23 - mg_fp8_mantissa_bits(format))) + rebias;
    const uint32_t subnormal = mg_float_bits(mg_bits_float(normal + (1u << 23)) - mg_bits_float(least_normal));
    const uint32_t finite = normal < least_normal ? subnormal : normal;
    const uint32_t inf_or_nan = code == 0x7c ? 0x7f800000 : 0x7fc00000;
    return mg_bits_float((uint32_t)(byte & 0x80) << 24 |
                         (code < (format == MG_E4M3 ? 0x7fu : 0x7cu) ? finite : inf_or_nan));
}

/* ---- Scales ---- */

MG_INLINE bool mg_is_usable_amax(float amax) { return amax > 0 && amax < INFINITY; }

/* The s that takes `amax` to `fp8_max`, or fp32's maximum if that is less. It is 1 if amax is 0 or not finite. */
MG_INLINE float mg_fp8_scale(float fp8_max, float amax) {
    return mg_is_usable_amax(amax) ? fminf(fp8_max / amax, 0x1.fffffep127f) : 1.f;
}

/* mg_fp8_scale, rounded down to a power of two. Both maxima are 1.75 times a power of two, so it needs no division. */
MG_INLINE float mg_fp8_block_scale(mg_dtype format, float amax) {
    const uint32_t needed = (mg_float_bits(amax) + 0x1fffff) >> 23;
    const uint32_t exponent = 127 + (mg_float_bits(mg_fp8_max(format)) >> 23) - needed;
    return mg_is_usable_amax(amax) ? mg_bits_float((exponent < 254 ? exponent : 254) << 23) : 1.f;
}

/* The values that share a scale: a whole matrix, 128 adjacent values of a row, or a tile of 128 by 128. */
typedef enum { MG_PER_TENSOR, MG_BLOCKS_1D, MG_BLOCKS_2D } mg_fp8_scaling;
enum { MG_FP8_BLOCK = 128, MG_FP8_ALIGNMENT = 16 };

/* cuBLASLt needs widths in multiples of 16, so casts pad a token axis with zeros. */
MG_INLINE int64_t mg_fp8_padded(int64_t size) { return mg_round_up(size, MG_FP8_ALIGNMENT); }

/* The rows that an FP8 matrix has in memory. With block scales, cuBLASLt needs those padded too. */
MG_INLINE int64_t mg_fp8_stored_rows(mg_fp8_scaling scaling, int64_t rows) {
    return scaling == MG_PER_TENSOR ? rows : mg_fp8_padded(rows);
}

/* The index of the 1 / s of element (row, col) of a matrix [rows, cols], in cuBLASLt's layouts. */
MG_INLINE int64_t mg_fp8_scale_index(mg_fp8_scaling scaling, int64_t rows, int64_t cols, int64_t row, int64_t col) {
    if (scaling == MG_BLOCKS_2D)
        return row / MG_FP8_BLOCK * mg_round_up(mg_ceil_div(cols, MG_FP8_BLOCK), 4) + col / MG_FP8_BLOCK;
    return scaling == MG_BLOCKS_1D ? col / MG_FP8_BLOCK * mg_fp8_padded(rows) + row : 0;
}

MG_INLINE int64_t mg_fp8_scale_count(mg_fp8_scaling scaling, int64_t rows, int64_t cols) {
    if (scaling == MG_BLOCKS_2D)
        return mg_fp8_scale_index(scaling, rows, cols, mg_round_up(rows, MG_FP8_BLOCK), 0);
    return scaling == MG_BLOCKS_1D ? mg_ceil_div(cols, MG_FP8_BLOCK) * mg_fp8_padded(rows) : 1;
}

/* ---- Casts ---- */

/* The amax of n floats, for a tensor whose producer has no `amax` argument. */
typedef struct {
    mg_dtype dtype;
    int64_t n;
    const void *x;
    float *amax;
} mg_fp8_amax_args;

MG_COST mg_fp8_amax_cost(const mg_fp8_amax_args *a) { return mg_memory_bound("FP8 amax", 1, a->dtype, a->n, 1); }

/* Casts x [rows, cols] in one pass to either or both of
 *   q           [mg_fp8_stored_rows(scaling, rows), cols], for GEMMs that sum over x's columns
 *   transposed  [cols, mg_fp8_padded(rows)], for GEMMs that sum over x's rows. Its 1-D blocks run along its own rows
 * The padding is zeros. Each gets mg_fp8_scale_count values of 1 / s for its own shape, unless that pointer is NULL.
 * cols is a multiple of 16 and the arrays are 16-byte aligned, except that a per-tensor cast to q alone takes any. */
typedef struct {
    mg_dtype dtype, format;
    mg_fp8_scaling scaling;
    int64_t rows, cols;
    const void *x;
    void *q, *transposed;
    float *scale_inv, *transposed_scale_inv;
    /* MG_PER_TENSOR has `scale`, which is s (delayed scaling), or `scale_from_amax` (current scaling), and may record
     * x's `amax`. Blocks take their scales from their own values. But for a matrix that ranks share, MG_BLOCKS_2D may
     * have an amax for each tile, laid out as q's scales: it records them in `amax`, for which it needs no other
     * output, or takes them from `scale_from_amax`. */
    const float *scale, *scale_from_amax;
    float *amax;
    const int32_t *row_index; /* optional, with `transposed`: row i is x's row row_index[i], or zeros if that is -1 */
} mg_fp8_cast_args;

MG_INLINE int mg_fp8_outputs(const mg_fp8_cast_args *a) { return !!a->q + !!a->transposed; }

MG_INLINE float mg_fp8_tensor_scale(const mg_fp8_cast_args *a) {
    return a->scale ? *a->scale : mg_fp8_scale(mg_fp8_max(a->format), *a->scale_from_amax);
}

MG_COST mg_fp8_cast_cost(const mg_fp8_cast_args *a) {
    mg_kernel_cost cost = mg_memory_bound("FP8 cast", mg_fp8_outputs(a), a->format, a->rows, a->cols);
    cost.bytes += mg_bytes_of(a->dtype, a->rows * a->cols);
    return cost;
}

/* Transposes the bytes of q [rows, cols], as after an all-gather in FP8. Shapes and padding are as for a cast. */
typedef struct {
    int64_t rows, cols;
    const void *q;
    void *transposed;
} mg_fp8_transpose_args;

MG_COST mg_fp8_transpose_cost(const mg_fp8_transpose_args *a) {
    return mg_memory_bound("FP8 transpose", 2, MG_E4M3, a->rows, a->cols);
}

/* An output of a cast. */
typedef struct {
    mg_dtype format;
    mg_fp8_scaling scaling;
    const void *data;
    const float *scale_inv;
} mg_fp8_matrix;

/* x [rows, cols] = q / s. With block scales, cols is a multiple of 16. */
typedef struct {
    mg_fp8_matrix q;
    int64_t rows, cols;
    mg_dtype dtype;
    void *x;
} mg_fp8_dequantize_args;

MG_COST mg_fp8_dequantize_cost(const mg_fp8_dequantize_args *a) {
    mg_kernel_cost cost = mg_memory_bound("FP8 dequantize", 1, a->dtype, a->rows, a->cols);
    cost.bytes += mg_bytes_of(a->q.format, a->rows * a->cols);
    return cost;
}

/* ---- GEMM ---- */

/* c[m, n] = alpha * a[m, k] b[n, k]^T + bias + (accumulate ? c : 0), with a and b scaled back. All are contiguous,
 * and 16-byte aligned, the scales too. n and k are multiples of 16, and m is any size. At most one operand is E5M2.
 * Both are scaled per tensor, or a in 1-D blocks and b in either kind. c is bf16 or fp32. A bf16 bias [n] comes only
 * with a bf16 c. */
typedef struct {
    mg_fp8_matrix a, b;
    int64_t m, n, k;
    mg_dtype out_dtype;
    void *c;
    const void *bias;
    float alpha;
    bool accumulate;
    bool fast_accumulation; /* lets tensor cores sum in less than fp32: for the forward GEMM with per-tensor scales */
    const void *addend;     /* GPU fusion, instead of `accumulate`: c += beta * addend, which has c's layout */
    float beta;
} mg_fp8_gemm_args;

MG_COST mg_fp8_gemm_cost(const mg_fp8_gemm_args *a) {
    const double bytes = mg_bytes_of(a->a.format, (a->m + a->n) * a->k) +
                         (1 + (a->accumulate || a->addend)) * mg_bytes_of(a->out_dtype, a->m * a->n);
    const mg_kernel_cost cost = {"FP8 GEMM", 2 * (double)(a->m * a->n) * (double)a->k, bytes, {a->m, a->n, a->k}};
    return cost;
}
