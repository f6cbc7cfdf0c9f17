/* Reading a GEMM's operands as words, and packing them in the order in which the microkernel reads them. */
#include "gemm.h"

operand part_of(const operand *x, int64_t line, int64_t lines, int64_t first, int64_t depth) {
    const int64_t per_word = x->paired ? 2 : 1, k = first * per_word;
    operand part = *x;
    const int64_t offset = x->along_k ? line * x->stride + k : k * x->stride + line;
    part.data = (const char *)x->data + offset * mg_dtype_size(x->dtype);
    part.lines = mg_min(lines, x->lines - line);
    part.k = mg_min(depth * per_word, x->k - k);
    return part;
}

words read_lines(const operand *x, int64_t depth, float *buffer) {
    if (x->paired ? x->k == 2 * depth && x->stride % 2 == 0 : x->k == depth && x->dtype == MG_F32)
        return (words){x->data, x->paired ? x->stride / 2 : x->stride, 1};
    const size_t filled = (size_t)x->k * (x->paired ? 2 : 4);
    for (int64_t i = 0; i < x->lines; i++) {
        const void *from = at(x->dtype, x->data, i * x->stride);
        float *to = buffer + i * depth;
        if (x->paired || x->dtype == MG_F32)
            memcpy(to, from, filled);
        else
            to_fp32(x->dtype, from, x->k, to);
        memset((char *)to + filled, 0, (size_t)depth * sizeof(float) - filled);
    }
    return (words){buffer, depth, 1};
}

/* Returns word k of every line of an operand that is strided along k. Its rows are too far apart for the hardware
 * prefetcher. */
MG_INLINE const word *read_across(const operand *x, int64_t k, float *buffer) {
    enum { AHEAD = 8 };
    const int64_t first = x->paired ? 2 * k : k, bytes = x->lines * mg_dtype_size(x->dtype);
    for (int64_t row = first + AHEAD; row <= first + AHEAD + x->paired && row < x->k; row++)
        for (int64_t byte = 0; byte < bytes; byte += 64)
            __builtin_prefetch((char *)at(x->dtype, x->data, row * x->stride) + byte);
    if (!x->paired)
        return x->dtype == MG_F32 ? (const float *)x->data + k * x->stride
                                  : to_fp32(x->dtype, at(x->dtype, x->data, k * x->stride), x->lines, buffer);
    const bool is_full_pair = first + 1 < x->k;
    const uint16_t *low = at(x->dtype, x->data, first * x->stride), *high = is_full_pair ? low + x->stride : low;
    const uint32_t mask = is_full_pair ? UINT32_MAX : UINT16_MAX;
#pragma omp simd
    for (int64_t i = 0; i < x->lines; i++)
        buffer[i] = from_bits(((uint32_t)high[i] << 16 | low[i]) & mask);
    return buffer;
}

static void transpose_into_panel(const operand *x, float *to) {
    float buffer[LANES * DEPTH];
    const int64_t depth = mg_round_up(word_count(x), LANES);
    const words from = read_lines(x, depth, buffer);
    for (int64_t k = 0; k < depth; k += LANES) {
        vec block[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) block[i] =
            i < x->lines ? load(from.data + i * from.line + k) : (vec){0};
        transpose(block);
        UNROLLED for (int i = 0; i < LANES; i++) store(to + (k + i) * PANEL, block[i]);
    }
}

static void copy_into_panels(const operand *x, float *to) {
    float buffer[MAX_PACKED];
    const size_t lines = (size_t)x->lines, panel = (size_t)panel_floats(word_count(x));
    for (int64_t k = 0; k < word_count(x); k++, to += PANEL) {
        const word *row = read_across(x, k, buffer);
        for (size_t i = 0; i < lines; i += LANES) {
            float *out = to + i / PANEL * panel + i % PANEL;
            store(out, i + LANES <= lines ? load(row + i) : (vec){0});
            if (i + LANES > lines)
                memcpy(out, row + i, (lines - i) * sizeof(float));
        }
    }
}

void pack_panels(const operand *x, float *to) {
    const int64_t depth = word_count(x), lines = x->along_k ? LANES : MAX_PACKED, step = x->along_k ? DEPTH : depth;
    for (int64_t i = 0; i < x->lines; i += lines) {
        for (int64_t first = 0; first < depth; first += step) {
            const operand part = part_of(x, i, lines, first, step);
            float *out = to + i / PANEL * panel_floats(depth) + first * PANEL + i % PANEL;
            (x->along_k ? transpose_into_panel : copy_into_panels)(&part, out);
        }
    }
}

void pack_strips(const operand *x, float *to) {
    float buffer[MAX_PACKED];
    for (int64_t k = 0; k < word_count(x); k++) {
        const word *row = read_across(x, k, buffer);
        float *out = to + k * STRIP_STEP;
        int64_t i = 0;
        for (; i + STRIP_STEP <= x->lines; i += STRIP, out += STRIP_FLOATS)
            memcpy(out, row + i, STRIP_STEP * sizeof(float));
        for (int64_t j = 0; i + j < x->lines; j++)
            out[j / STRIP * STRIP_FLOATS + j % STRIP] = row[i + j];
    }
}
