/* The scan's forward pass, in which a task runs through one sequence for several heads; and its decode step. */
#include "chunk.h"

enum { MAX_TASK_HEADS = 8 };

typedef struct {
    const mg_scan_args *args;
    int task_heads;
} forward_job;

static float *cached_state(const mg_scan_args *a, mg_sequence s, int head) {
    return a->states + ((int64_t)s.slot * a->heads + head) * state_floats(a);
}

/* A NULL R counts as zero. */
static void write_output(const chunk *c, int head, const float *R) {
    const int64_t P = c->P;
    const float skip = c->args->skip[head], *X = c->X;
    float *Y = c->Y;
    if (R)
        serial_gemm(false, true, c->rows, P, c->N, 1, c->C, c->N, R, c->N, 0, Y, P);
    else
        memset(Y, 0, (size_t)(c->rows * P) * sizeof(float));
    for (int64_t i = 0; i < c->rows; i++) {
        const float e = c->e[i];
#pragma omp simd
        for (int64_t p = i * P; p < (i + 1) * P; p++)
            Y[p] = e * Y[p] + skip * X[p];
    }
    compute_l_and_m(c);
    multiply_by_triangle(c, Y, false, c->M, c->U, P, 1);
    store_tile(c->args->dtype, y_at(c->args, c->first, head), mg_scan_inner(c->args), Y, c->rows, P);
}

static void forward_task(const void *context, int64_t task, float *workspace) {
    const forward_job *job = context;
    const mg_scan_args *a = job->args;
    const mg_sequence s = a->sequences.list[task * job->task_heads / a->heads];
    const int first_head = (int)(task * job->task_heads % a->heads);
    chunk c = init_chunk(a, workspace);
    float *states = a->states ? cached_state(a, s, first_head) : c.states;
    for (int64_t number = 0; number < chunks_in(s); number++) {
        const bool is_zero = !number && !a->states;
        move_to_chunk(&c, s, number);
        load_group(&c, first_head);
        for (int h = 0; h < job->task_heads; h++) {
            float *R = states + h * state_floats(a);
            load_head(&c, first_head + h);
            write_output(&c, first_head + h, is_zero ? NULL : R);
            if (number + 1 < chunks_in(s) || a->states)
                advance_state(&c, R, is_zero);
        }
    }
}

/* Nothing is summed over heads, so the heads in a task do not affect the result. They are chosen so that the longest
 * task has at most half of a thread's work. */
int cpu_scan_forward(const mg_scan_args *a) {
    const int64_t heads_per_thread = a->tokens * a->heads / ((int64_t)a->sequences.longest * thread_count());
    const forward_job job = {a, heads_per_task(a, mg_min(MAX_TASK_HEADS, heads_per_thread / 2))};
    return parallel_for((int64_t)a->sequences.count * a->heads / job.task_heads,
                        tile_floats(a) + job.task_heads * state_floats(a), forward_task, &job);
}

static void step_task(const void *context, int64_t task, float *workspace) {
    const mg_scan_args *a = context;
    const mg_sequence s = a->sequences.list[task / a->heads];
    const int head = (int)(task % a->heads);
    const int64_t P = a->head_size, N = a->state_size;
    const float *B = to_fp32(a->dtype, xbc_at(a, s.first, mg_scan_column(a, head, 0)), N, workspace);
    const float *C = to_fp32(a->dtype, xbc_at(a, s.first, mg_scan_column(a, head, 1)), N, workspace + N);
    const float *x = to_fp32(a->dtype, xbc_at(a, s.first, head * P), P, workspace + 2 * N);
    const float dt = dt_at(a, s.first, head).value, decay = expf(-dt * expf(a->a_log[head]));
    float *y = workspace + 2 * N + P, *S = cached_state(a, s, head);
    for (int64_t p = 0; p < P; p++, S += N) {
        const float u = dt * x[p];
#pragma omp simd
        for (int64_t n = 0; n < N; n++)
            S[n] = decay * S[n] + u * B[n];
        y[p] = dot(S, C, N) + a->skip[head] * x[p];
    }
    from_fp32(a->dtype, y_at(a, s.first, head), y, P);
}

int cpu_scan_step(const mg_scan_args *a) {
    return parallel_for((int64_t)a->sequences.count * a->heads, 2 * ((int64_t)a->head_size + a->state_size), step_task,
                        a);
}
