/* The tiled GEMM: divides the result into tiles, and the tiles' work among the threads.
 *
 * Cores differ in speed, by design or because they are shared. So a tile's work is claimed unit by unit (see band.h),
 * and a thread that finds no tile left helps with the one that is furthest behind. */
#include <sched.h>
#include <stdatomic.h>

#include "amx.h"
#include "band.h"

enum { MAX_BANDS = 44, MAX_ROWS = MAX_BANDS * BAND, MIN_ROWS = 2 * BAND, WIDE_COLS = 4 * MAX_COLS };
enum { MIN_TILE_WORK = 1 << 20 };
enum { MANY_TILES = 32 }; /* with this many a thread, whole tiles balance the load well enough */

/* What the threads that work on a tile share. */
typedef struct {
    _Alignas(64) _Atomic int64_t claimed; /* units */
    float *accumulator;                   /* the owner's */
    _Atomic int32_t sweeps[MAX_BANDS];    /* that each band has finished */
} progress;

typedef struct {
    const mg_gemm_args *args;
    operand left, right;
    int64_t rows, cols, down, across; /* a tile's size, and how many tiles there are each way */
    int64_t tiles, passes;
    progress *progress; /* of each tile, if there are helpers */
} tiling;

/* Tall tiles amortize the packing of b. If a has too few rows for that and is packed too, as in the weight gradient of
 * a layer with few outputs, wide tiles amortize its packing: 3% on Zen 3. Each thread should get a tile. */
static void choose_tiles(tiling *t, int64_t threads) {
    const mg_gemm_args *a = t->args;
    const bool is_wide = a->trans_a && a->m <= (int64_t)WIDE_BANDS * BAND && a->out_dtype == MG_F32 && !a->bias;
    int64_t down = mg_ceil_div(a->m, MAX_ROWS), across = mg_ceil_div(a->n, is_wide ? WIDE_COLS : MAX_COLS);
    while (a->batch * down * across < threads && a->m / down * (a->n / across) * a->k >= 2 * (int64_t)MIN_TILE_WORK) {
        if (mg_ceil_div(a->n, across) > MAX_COLS)
            across++;
        else if (a->m / (down + 1) >= MIN_ROWS)
            down++;
        else if (a->n / across >= 2 * (int64_t)PANEL)
            across *= 2;
        else
            break;
    }
    t->rows = mg_round_up(mg_ceil_div(a->m, down), BAND);
    t->cols = mg_round_up(mg_ceil_div(a->n, across), PANEL);
    t->down = mg_ceil_div(a->m, t->rows);
    t->across = mg_ceil_div(a->n, t->cols);
    t->tiles = a->batch * t->down * t->across;
}

static tiling tiling_of(const mg_gemm_args *a, bf16_instructions bf16, int64_t threads) {
    const bool paired = a->dtype == MG_BF16 && bf16 != NO_BF16;
    tiling t = {a,
                {a->dtype, paired, !a->trans_a, a->a, a->lda, a->m, a->k},
                {a->dtype, paired, a->trans_b, a->b, a->ldb, a->n, a->k}};
    choose_tiles(&t, threads);
    t.passes = mg_ceil_div(word_count(&t.left), DEPTH);
    return t;
}

/* A thread's workspace holds the panels of b, the packed bands of a, and the accumulator. */
static int64_t panels_floats(int64_t cols) { return packed_floats(mg_min(cols, MAX_COLS), DEPTH); }
static int64_t packing_floats(int64_t cols) {
    return panels_floats(cols) + (int64_t)(cols > MAX_COLS ? WIDE_BANDS : 1) * BAND_FLOATS;
}
static int64_t accumulator_floats(const tiling *t) {
    return t->args->out_dtype == MG_F32 ? 0 : (t->passes > 1 ? t->rows : STRIP) * t->cols;
}

static int64_t first_col(const tiling *all, int64_t number) { return number % all->across * all->cols; }

static tile tile_at(const tiling *all, int64_t number) {
    const mg_gemm_args *a = all->args;
    const int64_t batch = number / (all->down * all->across), row = number / all->across % all->down * all->rows,
                  col = first_col(all, number);
    tile t = {a, part_of(&all->left, row, all->rows, 0, a->k), part_of(&all->right, col, all->cols, 0, a->k),
              at(a->out_dtype, a->c, batch * a->batch_c + row * a->ldc + col), .passes = all->passes};
    t.left.data = at(a->dtype, t.left.data, batch * a->batch_a);
    t.right.data = at(a->dtype, t.right.data, batch * a->batch_b);
    t.bands = mg_ceil_div(t.left.lines, BAND);
    t.sweeps_per_pass = mg_ceil_div(t.right.lines, MAX_COLS);
    return t;
}

/* Runs units of a tile until all are claimed. Each waits for its band's last sweep, which keeps the sums in order. */
static void work_on(const tiling *all, int64_t number, progress *shared, bool is_owner, float *workspace) {
    const mg_gemm_args *a = all->args;
    tile t = tile_at(all, number);
    t.panels = workspace;
    t.strips = workspace + panels_floats(all->cols);
    t.accumulator = accumulator_floats(all) ? workspace + packing_floats(all->cols) : NULL;
    if (is_owner)
        shared->accumulator = t.accumulator;
    else if (t.passes > 1)
        t.accumulator = shared->accumulator;
    float bias[MAX_COLS];
    t.bias = a->bias ? to_fp32(a->dtype, at(a->dtype, a->bias, first_col(all, number)), t.right.lines, bias) : NULL;
    for (int64_t unit; (unit = atomic_fetch_add(&shared->claimed, 1)) < unit_count(&t);) {
        _Atomic int32_t *finished = &shared->sweeps[unit % t.bands];
        const int32_t sweep = (int32_t)(unit / t.bands);
        begin_sweep(&t, unit);
        while (atomic_load(finished) < sweep)
            sched_yield();
        run_unit(&t, unit);
        atomic_store_explicit(finished, sweep + 1, memory_order_release);
    }
}

/* Helpers' tasks come after the tiles' own. So every tile has its owner by now, and no owner starts another tile,
 * which would reuse its accumulator, while a helper works in it. */
static void help(const tiling *all, float *workspace) {
    for (;;) {
        int64_t chosen = -1, most = 0;
        for (int64_t number = 0; number < all->tiles; number++) {
            const tile t = tile_at(all, number);
            const int64_t left = unit_count(&t) - atomic_load(&all->progress[number].claimed);
            if (t.bands > 1 && left > most)
                chosen = number, most = left;
        }
        if (chosen < 0)
            return;
        if (atomic_load(&all->progress[chosen].claimed))
            work_on(all, chosen, all->progress + chosen, false, workspace);
        else
            sched_yield(); /* until the owner has shared its accumulator */
    }
}

static void tile_task(const void *context, int64_t task, float *workspace) {
    const tiling *all = context;
    if (task < all->tiles)
        work_on(all, task, all->progress ? all->progress + task : &(progress){0}, true, workspace);
    else
        help(all, workspace);
}

/* In the other builds this is a constant, which removes the calls. */
#define USES_AMX(a, bf16) (LANES == 16 && (a)->dtype == MG_BF16 && (bf16) == BF16_AMX)

int cpu_gemm(const mg_gemm_args *a) {
    const int64_t threads = thread_count();
    tiling t = tiling_of(a, chosen_bf16, threads);
    if (mg_is_skinny_gemm(a))
        return skinny_gemm(a, &t.left, &t.right);
    if (USES_AMX(a, chosen_bf16))
        return amx_gemm(a, &t.left, &t.right);
    const bool needs_help = t.tiles > 1 && t.rows > BAND && t.tiles < MANY_TILES * threads;
    const int64_t helpers = needs_help ? threads - 1 : 0;
    if (helpers) {
        const size_t bytes = (size_t)t.tiles * sizeof(progress);
        if (!(t.progress = core->workspace(core, bytes)))
            return -1;
        memset(t.progress, 0, bytes);
    }
    return parallel_for(t.tiles + helpers, packing_floats(t.cols) + accumulator_floats(&t), tile_task, &t);
}

int64_t thread_gemm_floats(mg_dtype out_dtype) {
    const int64_t floats =
        out_dtype == MG_F32 ? packing_floats(WIDE_COLS) : packing_floats(MAX_COLS) + (int64_t)MAX_ROWS * MAX_COLS;
    return LANES == 16 ? mg_max(floats, amx_workspace_floats(out_dtype)) : floats;
}

void thread_gemm_with(bf16_instructions bf16, const mg_gemm_args *a, float *workspace) {
    const tiling t = tiling_of(a, bf16, 1);
    if (USES_AMX(a, bf16)) {
        amx_thread_gemm(a, &t.left, &t.right, workspace);
        return;
    }
    for (int64_t task = 0; task < t.tiles; task++)
        tile_task(&t, task, workspace);
}
