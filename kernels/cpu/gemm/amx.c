/* The bf16 GEMM on Intel's AMX, whose registers hold blocks of 16 x 16 words.
 *
 * A task is a tile of the result. For each pass over k it packs the tile's columns of b, which stay in the L2 cache.
 * Then it packs 32 rows of a at a time, and multiplies them by 32 columns at a time, with the sums in four registers.
 * Packed blocks are contiguous, zero-padded, and in the order in which they are loaded. */
#include "amx.h"

#if LANES == 16
enum { BLOCK = LANES * LANES, ROW_BYTES = LANES * sizeof(float), SIDE = 2 * LANES, PASS = AMX_PACKED_A / SIDE };
enum { MAX_ROWS = AMX_SUMS / (AMX_PACKED_B / PASS), MIN_SIDE = 4 * SIDE };

typedef struct {
    const mg_gemm_args *args;
    operand left, right;
    int64_t rows, cols, down, across; /* a tile's size, and how many tiles there are each way */
} tiling;

/* ---- Packing ---- */

/* Copies a block as it lies in memory: a row for each line if x is contiguous along k, and else for each word. */
MG_INLINE void read_block(const operand *x, float *to) {
    const uint16_t *from = x->data;
    if (x->lines == LANES && x->k == SIDE) {
        for (int64_t i = 0; x->along_k && i < LANES; i++)
            store(to + i * LANES, load(from + i * x->stride));
        for (int64_t k = 0; !x->along_k && k < LANES; k++)
            store(to + k * LANES, interleave_halves(from + 2 * k * x->stride, from + (2 * k + 1) * x->stride));
        return;
    }
    uint16_t halves[2 * BLOCK] = {0};
    for (int64_t i = 0; x->along_k && i < x->lines; i++)
        memcpy(halves + i * SIDE, from + i * x->stride, (size_t)x->k * sizeof *from);
    for (int64_t k = 0; !x->along_k && k < x->k; k++)
        for (int64_t i = 0; i < x->lines; i++)
            halves[k / 2 * SIDE + 2 * i + k % 2] = from[k * x->stride + i];
    memcpy(to, halves, sizeof halves);
}

/* Packs x as [lines / SIDE][words / LANES][2] blocks. A row of a block is a line of a, or a word of b's lines. */
static void pack_blocks(const operand *x, bool is_left, float *to) {
    const int64_t halves = 2 * mg_ceil_div(x->lines, SIDE), steps = mg_ceil_div(word_count(x), LANES);
    for (int64_t outer = 0; outer < (x->along_k ? halves : steps); outer++) {
        for (int64_t inner = 0; inner < (x->along_k ? steps : halves); inner++) {
            const int64_t half = x->along_k ? outer : inner, step = x->along_k ? inner : outer;
            const operand part = part_of(x, mg_min(half * LANES, x->lines), LANES, step * LANES, LANES);
            float *block = to + ((half / 2 * steps + step) * 2 + half % 2) * BLOCK;
            read_block(&part, block);
            if (x->along_k == is_left)
                continue;
            vec rows[LANES];
            load_transposed(block, LANES, rows);
            UNROLLED for (int64_t i = 0; i < LANES; i++) store(block + i * LANES, rows[i]);
        }
    }
}

/* ---- The microkernel ---- */

/* Prefetches a region a few cache lines at a time, so that the arithmetic hides the latency. */
typedef struct {
    region left;
    int64_t byte, lines_per_step;
} prefetcher;

static prefetcher prefetcher_of(region x, int64_t steps) {
    return (prefetcher){x, 0, mg_ceil_div(x.rows * mg_ceil_div(x.bytes, 64), steps)};
}

MG_INLINE void prefetch_step(prefetcher *p) {
    for (int64_t i = 0; i < p->lines_per_step && p->left.rows > 0; i++) {
        __builtin_prefetch(p->left.data + p->byte, 0, 2);
        if ((p->byte += 64) >= p->left.bytes)
            p->byte = 0, p->left.data += p->left.stride, p->left.rows--;
    }
}

MG_INLINE void multiply_blocks(const float *a, const float *b, int64_t steps, prefetcher ahead[2], float *sums) {
    TILEZERO(0);
    TILEZERO(1);
    TILEZERO(2);
    TILEZERO(3);
    for (; steps; steps--, a += 2 * (int64_t)BLOCK, b += 2 * (int64_t)BLOCK) {
        TILELOADD(4, a, ROW_BYTES);
        TILELOADDT1(6, b, ROW_BYTES);
        TDPBF16PS(0, 4, 6);
        TILELOADDT1(7, b + BLOCK, ROW_BYTES);
        TDPBF16PS(1, 4, 7);
        TILELOADD(5, a + BLOCK, ROW_BYTES);
        TDPBF16PS(2, 5, 6);
        TDPBF16PS(3, 5, 7);
        prefetch_step(ahead);
        prefetch_step(ahead + 1);
    }
    TILESTORED(0, sums, 2 * ROW_BYTES);
    TILESTORED(1, sums + LANES, 2 * ROW_BYTES);
    TILESTORED(2, sums + 2 * (int64_t)BLOCK, 2 * ROW_BYTES);
    TILESTORED(3, sums + 2 * (int64_t)BLOCK + LANES, 2 * ROW_BYTES);
}

/* Rows of the result, or of its fp32 sums between two passes. */
typedef struct {
    mg_dtype dtype;
    void *data; /* may be NULL */
    int64_t stride;
} matrix;

MG_INLINE matrix corner(matrix x, int64_t row, int64_t col) {
    return (matrix){x.dtype, at(x.dtype, x.data, row * x.stride + col), x.stride};
}

/* to = alpha * sums + bias + addend, over [rows, cols] of the sums' [SIDE, SIDE]. */
MG_INLINE void store_sums(float *sums, float alpha, const float *bias, matrix addend, matrix to, int64_t rows,
                          int64_t cols) {
    for (int64_t i = 0; i < rows; i++, sums += SIDE) {
        vec x[2];
        EACH_VECTOR(2) x[i] = alpha * load(sums + (int64_t)i * LANES) + load(bias + (int64_t)i * LANES);
        if (addend.data && addend.dtype == MG_BF16 && cols == SIDE) { /* most of the work of LoRA's thin GEMMs */
            const uint16_t *old = corner(addend, i, 0).data;
            EACH_VECTOR(2) x[i] += load_bf16(old + (int64_t)i * LANES);
        } else if (addend.data) {
            float buffer[SIDE] = {0};
            const float *old = corner(addend, i, 0).data;
            if (addend.dtype != MG_F32 || cols < SIDE)
                load_tile(addend.dtype, buffer, old, 0, 1, cols), old = buffer;
            EACH_VECTOR(2) x[i] += load(old + (int64_t)i * LANES);
        }
        void *row = corner(to, i, 0).data;
        float *out = cols == SIDE ? row : sums;
        if (to.dtype == MG_F32)
            store(out, x[0]), store(out + LANES, x[1]);
        else
            store(out, vcvtne2ps2bf16(x[0], x[1]));
        if (cols < SIDE)
            memcpy(row, out, (size_t)(cols * mg_dtype_size(to.dtype)));
    }
}

/* ---- Tiles ---- */

static void multiply_pass(const mg_gemm_args *a, const operand *left, const operand *right, const void *bias,
                          matrix addend, matrix to, float *workspace) {
    float *packed_b = workspace, *packed_a = workspace + AMX_PACKED_B;
    const int64_t steps = mg_ceil_div(word_count(left), LANES), strip_steps = steps * mg_ceil_div(right->lines, SIDE);
    pack_blocks(right, false, packed_b);
    for (int64_t row = 0; row < left->lines; row += SIDE) {
        const operand strip = part_of(left, row, SIDE, 0, PASS), next = part_of(left, row + strip.lines, SIDE, 0, PASS);
        const int64_t size = mg_dtype_size(to.dtype);
        const region next_result = {corner(to, row + strip.lines, 0).data, next.lines, right->lines * size,
                                    to.stride * size};
        prefetcher ahead[] = {prefetcher_of(region_of(&next), strip_steps), prefetcher_of(next_result, strip_steps)};
        pack_blocks(&strip, true, packed_a);
        for (int64_t col = 0; col < right->lines; col += SIDE) {
            _Alignas(64) float sums[SIDE * SIDE], own_bias[SIDE] = {0};
            const int64_t cols = mg_min(SIDE, right->lines - col);
            if (bias)
                to_fp32(MG_BF16, at(MG_BF16, bias, col), cols, own_bias);
            multiply_blocks(packed_a, packed_b + col * steps * LANES, steps, ahead, sums);
            store_sums(sums, a->alpha, own_bias, corner(addend, row, col), corner(to, row, col), strip.lines, cols);
        }
    }
}

/* Other libraries on this thread may use the registers too, so each task configures and releases them. */
static void tile_task(const void *context, int64_t task, float *workspace) {
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, .row_bytes = {[0 ... 7] = ROW_BYTES}, .rows = {[0 ... 7] = LANES}};
    const tiling *t = context;
    const mg_gemm_args *a = t->args;
    const int64_t batch = task / (t->down * t->across), row = task / t->across % t->down * t->rows,
                  col = task % t->across * t->cols, depth = word_count(&t->left);
    const matrix result = corner((matrix){a->out_dtype, at(a->out_dtype, a->c, batch * a->batch_c), a->ldc}, row, col);
    const matrix sums =
        a->out_dtype == MG_F32 ? result : (matrix){MG_F32, workspace + amx_workspace_floats(MG_F32), t->cols};
    LDTILECFG(&config);
    for (int64_t first = 0; first < depth; first += PASS) {
        operand left = part_of(&t->left, row, t->rows, first, PASS),
                right = part_of(&t->right, col, t->cols, first, PASS);
        left.data = at(MG_BF16, left.data, batch * a->batch_a);
        right.data = at(MG_BF16, right.data, batch * a->batch_b);
        const matrix addend = first ? sums : a->accumulate ? result : (matrix){0};
        multiply_pass(a, &left, &right, first ? NULL : at(MG_BF16, a->bias, col), addend,
                      first + PASS < depth ? sums : result, workspace);
    }
    TILERELEASE();
}

/* Large tiles amortize the packing. The threads get equal numbers of them, cut across their longer side. */
static tiling tiling_of(const mg_gemm_args *a, const operand *left, const operand *right, int64_t threads) {
    const int64_t depth = mg_round_up(mg_max(mg_min(word_count(left), PASS), 1), LANES);
    const bool has_sums = a->out_dtype != MG_F32 && word_count(left) > PASS;
    int64_t down = has_sums ? mg_ceil_div(a->m, MAX_ROWS) : 1;
    int64_t across = mg_ceil_div(a->n, AMX_PACKED_B / depth / SIDE * SIDE);
    for (int64_t tiles; (tiles = a->batch * down * across) < 8 * threads && tiles % threads;) {
        if (mg_max(a->m / down, a->n / across) < 2 * (int64_t)MIN_SIDE)
            break;
        ++*(a->m / down > a->n / across ? &down : &across);
    }
    const int64_t rows = mg_round_up(mg_ceil_div(a->m, down), SIDE),
                  cols = mg_round_up(mg_ceil_div(a->n, across), SIDE);
    return (tiling){a, *left, *right, rows, cols, mg_ceil_div(a->m, rows), mg_ceil_div(a->n, cols)};
}

int amx_gemm(const mg_gemm_args *a, const operand *left, const operand *right) {
    const tiling t = tiling_of(a, left, right, thread_count());
    const int64_t floats = amx_workspace_floats(word_count(left) > PASS ? a->out_dtype : MG_F32);
    return parallel_for(a->batch * t.down * t.across, floats, tile_task, &t);
}

void amx_thread_gemm(const mg_gemm_args *a, const operand *left, const operand *right, float *workspace) {
    const tiling t = tiling_of(a, left, right, 1);
    for (int64_t task = 0; task < a->batch * t.down * t.across; task++)
        tile_task(&t, task, workspace);
}
#endif
