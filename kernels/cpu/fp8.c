/* Amax, casts to FP8, transposes and dequantization. A task casts one tile of 128 by 128. */
#include "fp8.h"

enum { TILE = MG_FP8_BLOCK, TILE_ELEMENTS = TILE * TILE };

/* ---- Amax ---- */

static float amax_of(mg_dtype dtype, const void *x, int64_t n) {
    if (dtype == MG_F32) {
        int32_t top = 0;
        for (int64_t i = 0; i < n; i++) {
            const int32_t size = (int32_t)mg_abs_bits(((const float *)x)[i]);
            top = size > top ? size : top;
        }
        return from_bits((uint32_t)top);
    }
    int16_t top = 0;
    for (int64_t i = 0; i < n; i++) {
        const int16_t size = (int16_t)(((const uint16_t *)x)[i] & 0x7fff);
        top = (int16_t)(size > top ? size : top);
    }
    float value;
    return *to_fp32(dtype, &top, 1, &value);
}

MG_INLINE float larger_amax(float a, float b) {
    const int32_t first = (int32_t)mg_abs_bits(a), second = (int32_t)mg_abs_bits(b);
    return from_bits((uint32_t)(first > second ? first : second));
}

void record_amax(float *amax, mg_dtype dtype, const void *x, int64_t n) {
    if (!amax)
        return;
    float found = amax_of(dtype, x, n), before;
    __atomic_load(amax, &before, __ATOMIC_RELAXED);
    while (to_bits(before) < to_bits(found) &&
           !__atomic_compare_exchange(amax, &before, &found, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

static void amax_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const mg_fp8_amax_args *a = context;
    const int64_t first = task * TASK_ELEMENTS;
    record_amax(a->amax, a->dtype, at(a->dtype, a->x, first), mg_min(TASK_ELEMENTS, a->n - first));
}

int cpu_fp8_amax(const mg_fp8_amax_args *a) { return parallel_for(mg_ceil_div(a->n, TASK_ELEMENTS), 0, amax_task, a); }

/* ---- Rows ---- */

/* A loop for each format, since it vectorizes well only if the format is a compile-time constant. */
#define FOR_EACH_ELEMENT(format, ...)                                    \
    if ((format) == MG_E4M3) {                                           \
        const mg_dtype FORMAT = MG_E4M3;                                 \
        _Pragma("omp simd") for (int64_t i = 0; i < n; i++) __VA_ARGS__; \
    } else {                                                             \
        const mg_dtype FORMAT = MG_E5M2;                                 \
        _Pragma("omp simd") for (int64_t i = 0; i < n; i++) __VA_ARGS__; \
    }

static void encode_fp8(mg_dtype format, uint8_t *q, const float *x, float scale, int64_t n) {
    FOR_EACH_ELEMENT(format, q[i] = mg_to_fp8(FORMAT, x[i] * scale))
}

/* ---- Transposes ---- */

/* Swaps the off-diagonal quarters of each square of 4, then 2, then 1 bytes a side. */
static void transpose_8_by_8(uint8_t *to, int64_t to_stride, const uint8_t *from) {
    uint64_t rows[8];
    for (int64_t i = 0; i < 8; i++)
        memcpy(&rows[i], from + i * TILE, 8);
    static const uint64_t masks[] = {0x00ff00ff00ff00ff, 0x0000ffff0000ffff, 0x00000000ffffffff};
#pragma GCC unroll 3
    for (int round = 0; round < 3; round++) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            const int side = 1 << round;
            if (i & side)
                continue;
            const uint64_t changed = (rows[i] >> 8 * side ^ rows[i + side]) & masks[round];
            rows[i] ^= changed << 8 * side;
            rows[i + side] ^= changed;
        }
    }
    for (int64_t i = 0; i < 8; i++)
        memcpy(to + i * to_stride, &rows[i], 8);
}

/* A task's part of a matrix. `padded_rows` is a multiple of 16, as `cols` is. */
typedef struct {
    int64_t row, col, rows, cols, padded_rows;
} tile;

static int64_t tile_count(int64_t rows, int64_t cols) { return mg_ceil_div(rows, TILE) * mg_ceil_div(cols, TILE); }

static tile tile_of(int64_t rows, int64_t cols, int64_t task) {
    const int64_t across = mg_ceil_div(cols, TILE), row = task / across * TILE, col = task % across * TILE;
    const int64_t height = mg_min(TILE, rows - row);
    return (tile){row, col, height, mg_min(TILE, cols - col), mg_fp8_padded(height)};
}

/* Writes a tile's bytes, whose rows are TILE apart, into the transpose of a matrix of `rows`. */
static void store_transposed(uint8_t *transposed, int64_t rows, const tile *t, const uint8_t *bytes) {
    const int64_t stride = mg_fp8_padded(rows);
    for (int64_t col = 0; col < t->cols; col += 8)
        for (int64_t row = 0; row < t->padded_rows; row += 8)
            transpose_8_by_8(transposed + (t->col + col) * stride + t->row + row, stride, bytes + row * TILE + col);
}

static void transpose_task(const void *context, int64_t task, float *workspace) {
    const mg_fp8_transpose_args *a = context;
    const tile t = tile_of(a->rows, a->cols, task);
    uint8_t *bytes = memset(workspace, 0, TILE_ELEMENTS);
    for (int64_t row = 0; row < t.rows; row++)
        memcpy(bytes + row * TILE, at(MG_E4M3, a->q, (t.row + row) * a->cols + t.col), (size_t)t.cols);
    store_transposed(a->transposed, a->rows, &t, bytes);
}

int cpu_fp8_transpose(const mg_fp8_transpose_args *a) {
    return parallel_for(tile_count(a->rows, a->cols), TILE_ELEMENTS / 4, transpose_task, a);
}

/* ---- Casts. A tile's values x are [padded_rows, cols]. ---- */

static void store_scale(const mg_fp8_cast_args *a, bool transposed, int64_t row, int64_t col, float scale) {
    if (!transposed && a->scale_inv)
        a->scale_inv[mg_fp8_scale_index(a->scaling, a->rows, a->cols, row, col)] = 1 / scale;
    if (transposed && a->transposed_scale_inv)
        a->transposed_scale_inv[mg_fp8_scale_index(a->scaling, a->cols, a->rows, col, row)] = 1 / scale;
}

static void cast_with_one_scale(const mg_fp8_cast_args *a, const tile *t, const float *x, uint8_t *bytes) {
    float scale;
    if (a->scaling == MG_PER_TENSOR) {
        scale = mg_fp8_tensor_scale(a);
        record_amax(a->amax, MG_F32, x, t->rows * t->cols);
    } else {
        const int64_t index = mg_fp8_scale_index(a->scaling, a->rows, a->cols, t->row, t->col);
        const float amax = a->scale_from_amax ? a->scale_from_amax[index] : amax_of(MG_F32, x, t->rows * t->cols);
        record_amax(at(MG_F32, a->amax, index), MG_F32, x, t->rows * t->cols);
        scale = mg_fp8_block_scale(a->format, amax);
        store_scale(a, false, t->row, t->col, scale);
        store_scale(a, true, t->row, t->col, scale);
    }
    for (int64_t row = 0; row < t->padded_rows; row++)
        encode_fp8(a->format, bytes + row * TILE, x + row * t->cols, scale, t->cols);
    for (int64_t row = 0; a->q && row < mg_fp8_stored_rows(a->scaling, t->rows); row++)
        memcpy(at(a->format, a->q, (t->row + row) * a->cols + t->col), bytes + row * TILE, (size_t)t->cols);
}

static void cast_row_blocks(const mg_fp8_cast_args *a, const tile *t, const float *x) {
    for (int64_t row = t->row; row < t->row + t->padded_rows; row++, x += t->cols) {
        const float scale = mg_fp8_block_scale(a->format, amax_of(MG_F32, x, t->cols));
        store_scale(a, false, row, t->col, scale);
        encode_fp8(a->format, at(a->format, a->q, row * a->cols + t->col), x, scale, t->cols);
    }
}

static void cast_column_blocks(const mg_fp8_cast_args *a, const tile *t, const float *x, uint8_t *bytes) {
    const int64_t n = t->cols;
    float amax[TILE] = {0}, scales[TILE];
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t i = 0; i < n; i++)
            amax[i] = larger_amax(amax[i], x[row * n + i]);
    for (int64_t i = 0; i < n; i++)
        store_scale(a, true, t->row, t->col + i, scales[i] = mg_fp8_block_scale(a->format, amax[i]));
    for (int64_t row = 0; row < t->padded_rows; row++, x += n, bytes += TILE) {
        FOR_EACH_ELEMENT(a->format, bytes[i] = mg_to_fp8(FORMAT, x[i] * scales[i]))
    }
}

static void tile_task(const void *context, int64_t task, float *x) {
    const mg_fp8_cast_args *a = context;
    const tile t = tile_of(a->rows, a->cols, task);
    uint8_t *bytes = (uint8_t *)(x + TILE_ELEMENTS);
    for (int64_t i = 0; i < t.padded_rows; i++) {
        const int64_t row = i >= t.rows ? -1 : a->row_index ? a->row_index[t.row + i] : t.row + i;
        if (row < 0)
            memset(x + i * t.cols, 0, (size_t)t.cols * sizeof(float));
        else
            load_tile(a->dtype, x + i * t.cols, at(a->dtype, a->x, row * a->cols + t.col), 0, 1, t.cols);
    }
    if (a->scaling != MG_BLOCKS_1D)
        cast_with_one_scale(a, &t, x, bytes);
    if (a->scaling == MG_BLOCKS_1D && a->q)
        cast_row_blocks(a, &t, x);
    if (a->scaling == MG_BLOCKS_1D && a->transposed)
        cast_column_blocks(a, &t, x, bytes);
    if (a->transposed)
        store_transposed(a->transposed, a->rows, &t, bytes);
}

static void flat_task(const void *context, int64_t task, float *buffer) {
    const mg_fp8_cast_args *a = context;
    const int64_t first = task * TASK_ELEMENTS, n = mg_min(TASK_ELEMENTS, a->rows * a->cols - first);
    const void *x = at(a->dtype, a->x, first);
    record_amax(a->amax, a->dtype, x, n);
    encode_fp8(a->format, at(a->format, a->q, first), to_fp32(a->dtype, x, n, buffer), mg_fp8_tensor_scale(a), n);
}

/* A row of 2-D scales is padded to a multiple of 4. */
static void clear_scales(float *scale_inv, int64_t rows, int64_t cols) {
    if (scale_inv)
        memset(scale_inv, 0, (size_t)mg_fp8_scale_count(MG_BLOCKS_2D, rows, cols) * sizeof(float));
}

int cpu_fp8_cast(const mg_fp8_cast_args *a) {
    if (a->scaling == MG_PER_TENSOR) {
        store_scale(a, false, 0, 0, mg_fp8_tensor_scale(a));
        if (a->transposed)
            store_scale(a, true, 0, 0, mg_fp8_tensor_scale(a));
    } else if (a->scaling == MG_BLOCKS_2D) {
        clear_scales(a->scale_inv, a->rows, a->cols);
        clear_scales(a->transposed_scale_inv, a->cols, a->rows);
    }
    if (a->scaling == MG_PER_TENSOR && !a->transposed)
        return parallel_for(mg_ceil_div(a->rows * a->cols, TASK_ELEMENTS), TASK_ELEMENTS, flat_task, a);
    return parallel_for(tile_count(a->rows, a->cols), TILE_ELEMENTS + TILE_ELEMENTS / 4, tile_task, a);
}

/* ---- Dequantization ---- */

enum { CHUNK = 4096 };

static void dequantize_task(const void *context, int64_t task, float *buffer) {
    const mg_fp8_dequantize_args *a = context;
    const mg_fp8_matrix *q = &a->q;
    const int64_t end = mg_min((task + 1) * TASK_ELEMENTS, a->rows * a->cols);
    for (int64_t first = task * TASK_ELEMENTS, n; first < end; first += n) {
        const int64_t row = first / a->cols, col = first % a->cols;
        n = mg_min(end - first, q->scaling == MG_PER_TENSOR ? CHUNK : mg_min(TILE - col % TILE, a->cols - col));
        void *out = at(a->dtype, a->x, first);
        float *x = staging(a->dtype, out, buffer);
        const float scale_inv = q->scale_inv[mg_fp8_scale_index(q->scaling, a->rows, a->cols, row, col)];
        const uint8_t *bytes = at(q->format, q->data, first);
        FOR_EACH_ELEMENT(q->format, x[i] = mg_from_fp8(FORMAT, bytes[i]) * scale_inv)
        from_fp32(a->dtype, out, x, n);
    }
}

int cpu_fp8_dequantize(const mg_fp8_dequantize_args *a) {
    return parallel_for(mg_ceil_div(a->rows * a->cols, TASK_ELEMENTS), CHUNK, dequantize_task, a);
}
