/* The sum of squares for the gradient norm, the optimizer step, and the formats of its state. */
#include "cpu.h"

enum { CHUNK = 512 }; /* this many squares are summed in fp32: few enough to be accurate even without SIMD lanes */

typedef struct {
    const mg_sum_squares_args *args;
    float *partial;
} squares_job;

static void squares_task(const void *context, int64_t task, float *workspace) {
    const squares_job *job = context;
    const mg_sum_squares_args *a = job->args;
    const int64_t n = mg_min(TASK_ELEMENTS, a->n - task * TASK_ELEMENTS);
    const float *x = to_fp32(a->dtype, at(a->dtype, a->x, task * TASK_ELEMENTS), n, workspace);
    double sum = 0;
    for (int64_t first = 0; first < n; first += CHUNK) {
        const int64_t end = mg_min(first + CHUNK, n);
        float chunk_sum = 0;
#pragma omp simd reduction(+ : chunk_sum)
        for (int64_t i = first; i < end; i++)
            chunk_sum += x[i] * x[i];
        sum += chunk_sum;
    }
    job->partial[task] = (float)sum;
}

int cpu_sum_squares(const mg_sum_squares_args *a) {
    const int64_t tasks = mg_ceil_div(a->n, TASK_ELEMENTS);
    const squares_job job = {a, core->workspace(core, (size_t)tasks * sizeof(float))};
    if (!job.partial || parallel_for(tasks, a->dtype == MG_F32 ? 0 : TASK_ELEMENTS, squares_task, &job) < 0)
        return -1;
    double sum = *a->total;
    for (int64_t task = 0; task < tasks; task++)
        sum += job.partial[task];
    *a->total = (float)sum;
    return 0;
}

#define EACH(n, ...) _Pragma("omp simd") for (int64_t i = 0; i < (n); i++) __VA_ARGS__

/* Elements [first, first + n) of a state in fp32: the state itself if it is fp32, else `buffer`. */
static float *load_state(mg_state_array state, const void *model_weights, int64_t first, int64_t n, float *buffer) {
    void *data = (char *)state.data + first * mg_state_size(state.format);
    if (state.format == MG_STATE_FP32)
        return data;
    if (state.format == MG_STATE_REMAINDER) {
        const uint16_t *weights = at(MG_BF16, model_weights, first);
        EACH(n, buffer[i] = mg_join_master(weights[i], ((const uint16_t *)data)[i]));
    } else if (state.format == MG_STATE_FP8) {
        EACH(n, buffer[i] = mg_from_fp8(MG_E4M3, ((const uint8_t *)data)[i]));
    } else {
        to_fp32(state.format == MG_STATE_BF16 ? MG_BF16 : MG_F16, data, n, buffer);
    }
    for (int64_t block = 0; mg_is_scaled(state.format) && block < n; block += MG_STATE_BLOCK) {
        const float scale = state.scales[(first + block) / MG_STATE_BLOCK];
        EACH(MG_STATE_BLOCK, buffer[block + i] *= scale);
    }
    return buffer;
}

/* Stores one block in BF16, FP16 or FP8, and leaves `values` as they would be loaded. */
static void store_block(mg_state_array state, const mg_shard_coords *coords, int64_t first, float *values) {
    float scale = 1, rounded[MG_STATE_BLOCK];
    if (mg_is_scaled(state.format)) {
        EACH(MG_STATE_BLOCK, rounded[i] = fabsf(values[i]));
        state.scales[first / MG_STATE_BLOCK] = scale = mg_state_scale(state.format, max_of(rounded, MG_STATE_BLOCK));
    }
    uint32_t indices[MG_STATE_BLOCK];
    mg_global_indices(coords, first, MG_STATE_BLOCK, indices);
    const float inverse = mg_invert_power_of_two(scale);
    EACH(MG_STATE_BLOCK, rounded[i] = mg_round_state(&state, values[i] * inverse, indices[i]));
    EACH(MG_STATE_BLOCK, values[i] = rounded[i] * scale);
    void *data = (char *)state.data + first * mg_state_size(state.format);
    if (state.format == MG_STATE_FP8) {
        EACH(MG_STATE_BLOCK, ((uint8_t *)data)[i] = mg_to_fp8(MG_E4M3, rounded[i]));
    } else {
        from_fp32(state.format == MG_STATE_BF16 ? MG_BF16 : MG_F16, data, rounded, MG_STATE_BLOCK);
    }
}

/* The reverse of load_state. An fp32 state was changed in place. */
static void store_state(mg_state_array state, const mg_shard_coords *coords, void *model_weights, int64_t first,
                        int64_t n, float *values) {
    if (state.format == MG_STATE_REMAINDER) {
        uint16_t *weights = at(MG_BF16, model_weights, first), *remainders = at(MG_BF16, state.data, first);
        EACH(n, weights[i] = mg_weight_of_master(values[i]));
        EACH(n, remainders[i] = mg_remainder_of_master(values[i]));
    } else if (state.format != MG_STATE_FP32) {
        for (int64_t block = 0; block < n; block += MG_STATE_BLOCK)
            store_block(state, coords, first + block, values + block);
    }
}

/* Runs a rule that has moments, on elements [first, first + n). */
static void update_with_moments(const mg_optimizer_args *args, int64_t first, int64_t n, const float *grad,
                                float *master, float *workspace) {
    const mg_optimizer_args a = *args; /* a copy, which no store below can change */
    const float scale = *a.grad_scale;
    float *exp_avg = load_state(a.moments[0], NULL, first, n, workspace);
    if (a.rule == MG_ADAMW) {
        float *exp_avg_sq = load_state(a.moments[1], NULL, first, n, at(MG_F32, workspace, TASK_ELEMENTS));
        EACH(n, master[i] = mg_adamw(&a, master[i], grad[i] * scale, exp_avg + i, exp_avg_sq + i));
        store_state(a.moments[1], &args->coords, NULL, first, n, exp_avg_sq);
    } else if (a.rule == MG_SGD) {
        EACH(n, master[i] = mg_sgd(&a, master[i], grad[i] * scale, exp_avg + i));
    } else if (a.rule == MG_LION) {
        EACH(n, master[i] = mg_lion(&a, master[i], grad[i] * scale, exp_avg + i));
    } else {
        EACH(n, master[i] = mg_muon_momentum(&a, grad[i] * scale, exp_avg + i));
    }
    store_state(a.moments[0], &args->coords, NULL, first, n, exp_avg);
}

static void update_task(const void *context, int64_t task, float *workspace) {
    const mg_optimizer_args a = *(const mg_optimizer_args *)context;
    const int64_t first = task * TASK_ELEMENTS, n = mg_min(TASK_ELEMENTS, a.n - first);
    const float *grad = to_fp32(a.grad_dtype, at(a.grad_dtype, a.grad, first), n, workspace);
    float *master = load_state(a.master, a.model_weights, first, n, at(MG_F32, workspace, TASK_ELEMENTS));
    if (a.rule == MG_APPLY_UPDATE) {
        EACH(n, master[i] = mg_apply_update(&a, master[i], grad[i]));
    } else {
        update_with_moments(&a, first, n, grad, master, at(MG_F32, workspace, 2L * TASK_ELEMENTS));
    }
    store_state(a.master, &a.coords, a.model_weights, first, n, master);
    if (a.model_weights && a.master.format != MG_STATE_REMAINDER)
        from_fp32(a.model_dtype, at(a.model_dtype, a.model_weights, first), master, n);
}

int cpu_optimizer_step(const mg_optimizer_args *a) {
    if (!isfinite(*a->grad_scale))
        return 0;
    return parallel_for(mg_ceil_div(a->n, TASK_ELEMENTS), mg_is_all_fp32(a) ? 0 : 4L * TASK_ELEMENTS, update_task, a);
}

static void convert_task(const void *context, int64_t task, float *workspace) {
    const mg_convert_state_args *a = context;
    const int64_t first = task * TASK_ELEMENTS, n = mg_min(TASK_ELEMENTS, a->n - first);
    if (a->stores) {
        memcpy(workspace, a->values + first, (size_t)n * sizeof(float));
        store_state(a->state, &(mg_shard_coords){0}, a->model_weights, first, n, workspace);
    } else {
        load_state(a->state, a->model_weights, first, n, a->values + first);
    }
}

int cpu_convert_state(const mg_convert_state_args *a) {
    return parallel_for(mg_ceil_div(a->n, TASK_ELEMENTS), TASK_ELEMENTS, convert_task, a);
}
