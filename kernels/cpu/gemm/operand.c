/* Reading a GEMM's operands as words, and packing them in the order in which the microkernel reads them. */
#include "gemm.h"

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

words read_padded_lines(const operand *x, int64_t lines, int64_t depth, float *buffer) {
    const words from = read_lines(x, depth, buffer);
    if (x->lines == lines)
        return from;
    for (int64_t i = 0; from.data != buffer && i < x->lines; i++)
        memcpy(buffer + i * depth, from.data + i * from.line, (size_t)depth * sizeof(float));
    memset(buffer + x->lines * depth, 0, (size_t)((lines - x->lines) * depth) * sizeof(float));
    return (words){buffer, depth, 1};
}

/* An operand that is strided along k is packed this many words deep at a time. Reading several rows side by side keeps
 * more cache misses in flight, and each panel is written in longer runs: 20% faster than one row at a time on Zen 3. */
enum { ROWS = 8 };

/* Returns up to ROWS words of every line of such an operand, from word `first` on. */
static words read_across(const operand *x, int64_t first, float buffer[ROWS][MAX_PACKED]) {
    if (x->dtype == MG_F32)
        return (words){(const float *)x->data + first * x->stride, 1, x->stride};
    for (int64_t k = first; k < mg_min(first + ROWS, word_count(x)); k++) {
        const operand row = part_of(x, 0, x->lines, k, 1);
        float *to = buffer[k - first];
        if (k + ROWS < word_count(x)) { /* rows are too far apart for the hardware prefetcher */
            const operand ahead = part_of(x, 0, x->lines, k + ROWS, 1);
            prefetch(region_of(&ahead));
        }
        if (!x->paired) {
            to_fp32(x->dtype, row.data, x->lines, to);
            continue;
        }
        const uint16_t *low = row.data, *high = row.k == 2 ? low + x->stride : low;
        const uint32_t mask = row.k == 2 ? UINT32_MAX : UINT16_MAX;
#pragma omp simd
        for (int64_t i = 0; i < row.lines; i++)
            to[i] = from_bits(((uint32_t)high[i] << 16 | low[i]) & mask);
    }
    return (words){buffer[0], 1, MAX_PACKED};
}

/* Packs up to LANES lines, and meanwhile prefetches the `ahead` lines after them. */
static void transpose_into_panel(const operand *x, int64_t ahead, float *to) {
    float buffer[LANES * DEPTH];
    const int64_t depth = mg_round_up(word_count(x), LANES), size = mg_dtype_size(x->dtype), row = x->stride * size;
    const int64_t bytes_per_word = x->paired ? 4 : size;
    const char *next = (const char *)x->data + LANES * row;
    const words from = read_padded_lines(x, LANES, depth, buffer);
    for (int64_t k = 0; k < depth; k += LANES) {
        for (int64_t i = 0; k * bytes_per_word % 64 == 0 && i < ahead; i++)
            __builtin_prefetch(next + i * row + k * bytes_per_word);
        vec block[LANES];
        load_transposed(from.data + k, from.line, block);
        UNROLLED for (int i = 0; i < LANES; i++) store(to + (k + i) * PANEL, block[i]);
    }
}

MG_INLINE void copy_rows(words from, int64_t rows, int64_t lines, int64_t panel, float *to) {
    const word *column = from.data;
    for (; lines >= PANEL; lines -= PANEL, column += PANEL, to += panel)
        UNROLLED for (int64_t k = 0; k < rows; k++) UNROLLED for (int64_t j = 0; j < PANEL; j += LANES)
            store(to + k * PANEL + j, load(column + k * from.step + j));
    for (int64_t k = 0; lines && k < rows; k++) {
        store(to + k * PANEL + (lines - 1) / LANES * LANES, (vec){0});
        memcpy(to + k * PANEL, column + k * from.step, (size_t)lines * sizeof(float));
    }
}

static void copy_into_panels(const operand *x, int64_t panel, float *to) {
    float buffer[ROWS][MAX_PACKED];
    for (int64_t k = 0, depth = word_count(x); k < depth; k += ROWS) {
        const words from = read_across(x, k, buffer);
        if (k + ROWS <= depth)
            copy_rows(from, ROWS, x->lines, panel, to + k * PANEL);
        else
            copy_rows(from, depth - k, x->lines, panel, to + k * PANEL);
    }
}

void pack_spaced_panels(const operand *x, int64_t panel, float *to) {
    const int64_t depth = word_count(x), lines = x->along_k ? LANES : MAX_PACKED, step = x->along_k ? DEPTH : depth;
    for (int64_t i = 0; i < x->lines; i += lines) {
        for (int64_t first = 0; first < depth; first += step) {
            const operand part = part_of(x, i, lines, first, step);
            float *out = to + i / PANEL * panel + first * PANEL + i % PANEL;
            if (x->along_k)
                transpose_into_panel(&part, mg_min(LANES, x->lines - i - LANES), out);
            else
                copy_into_panels(&part, panel, out);
        }
    }
}

void pack_strips(const operand *x, float *to) {
    typedef float step __attribute__((vector_size(4 * STRIP_STEP), may_alias, aligned(2)));
    float buffer[ROWS][MAX_PACKED];
    for (int64_t first = 0, depth = word_count(x), lines = x->lines; first < depth; first += ROWS) {
        const words from = read_across(x, first, buffer);
        const int64_t rows = mg_min(ROWS, depth - first);
        float *out = to + first * STRIP_STEP;
        for (int64_t i = 0; i < lines; i += STRIP, out += STRIP_FLOATS) {
            const word *in = from.data + i;
            if (rows == ROWS && i + STRIP_STEP <= lines) {
                UNROLLED for (int64_t k = 0; k < ROWS; k++) * (step *)(out + k * STRIP_STEP) =
                    *(const step *)(in + k * from.step);
            } else if (i + STRIP <= lines) {
                for (int64_t k = 0; k < rows; k++)
                    memcpy(out + k * STRIP_STEP, in + k * from.step, STRIP * sizeof(float));
            } else {
                for (int64_t k = 0; k < rows; k++)
                    UNROLLED for (int64_t j = 0; j < STRIP; j++) out[k * STRIP_STEP + j] =
                        i + j < lines ? in[k * from.step + j] : 0;
            }
        }
    }
}
