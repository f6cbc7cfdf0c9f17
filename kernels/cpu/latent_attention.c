/* Multi-latent attention: joining and splitting its keys, and the GEMM with a weight for each head. */
#include "cpu.h"

static int64_t tokens_per_task(const mg_latent_keys_args *a) {
    return rows_per_task((int64_t)a->heads * (a->nope_size + a->rope_size));
}

static void join_task(const void *context, int64_t task, float *workspace) {
    const mg_latent_keys_args *a = context;
    const int64_t tokens = tokens_per_task(a), size = mg_dtype_size(a->dtype);
    (void)workspace;
    for (int64_t row = task * tokens * a->heads; row < mg_min((task + 1) * tokens, a->tokens) * a->heads; row++) {
        char *key = at(a->dtype, a->k, row * (a->nope_size + a->rope_size));
        memcpy(key, at(a->dtype, a->kv, row * (a->nope_size + a->v_size)), (size_t)(a->nope_size * size));
        memcpy(key + a->nope_size * size, at(a->dtype, a->shared, row / a->heads * a->rope_size),
               (size_t)(a->rope_size * size));
    }
}

int cpu_join_keys(const mg_latent_keys_args *a) {
    return parallel_for(mg_ceil_div(a->tokens, tokens_per_task(a)), 0, join_task, a);
}

static void split_task(const void *context, int64_t task, float *sums) {
    const mg_latent_keys_args *a = context;
    const int64_t tokens = tokens_per_task(a), size = mg_dtype_size(a->dtype);
    for (int64_t t = task * tokens; t < mg_min((task + 1) * tokens, a->tokens); t++) {
        memset(sums, 0, (size_t)a->rope_size * sizeof(float));
        for (int64_t row = t * a->heads; row < (t + 1) * a->heads; row++) {
            const char *key = at(a->dtype, a->k, row * (a->nope_size + a->rope_size));
            memcpy(at(a->dtype, a->kv, row * (a->nope_size + a->v_size)), key, (size_t)(a->nope_size * size));
            const float *shared = to_fp32(a->dtype, key + a->nope_size * size, a->rope_size, sums + a->rope_size);
            add_rows(sums, shared, 1, 0, a->rope_size);
        }
        store_tile(a->dtype, at(a->dtype, a->shared, t * a->rope_size), 0, sums, 1, a->rope_size);
    }
}

int cpu_split_keys(const mg_latent_keys_args *a) {
    return parallel_for(mg_ceil_div(a->tokens, tokens_per_task(a)), 2 * (int64_t)a->rope_size, split_task, a);
}

/* A task reads one head's weight once, for up to this many tokens. */
enum { TOKENS = MG_SKINNY_GEMM_ROWS };

static float dot(const float *x, const float *y, int64_t n) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < n; i++)
        sum += x[i] * y[i];
    return sum;
}

static void add_scaled(float *y, float factor, const float *x, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        y[i] += factor * x[i];
}

static void head_gemm_task(const void *context, int64_t task, float *x) {
    const mg_head_gemm_args *a = context;
    const int64_t head = task % a->heads, first = task / a->heads * TOKENS, count = mg_min(TOKENS, a->tokens - first);
    const int64_t in = a->transposed ? a->cols : a->rows, out = a->transposed ? a->rows : a->cols;
    float *y = x + TOKENS * in, *buffer = y + TOKENS * out;
    load_tile(a->dtype, x, at(a->dtype, a->x.data, first * a->x.token + head * a->x.head), a->x.token, count, in);
    memset(y, 0, (size_t)(count * out) * sizeof(float));
    for (int64_t row = 0; row < a->rows; row++) {
        const void *stored = at(a->dtype, a->weight, head * a->weight_head + row * a->cols);
        const float *w = to_fp32(a->dtype, stored, a->cols, buffer);
        for (int64_t t = 0; t < count; t++)
            if (a->transposed)
                y[t * out + row] = dot(x + t * in, w, in);
            else
                add_scaled(y + t * out, x[t * in + row], w, out);
    }
    store_tile(a->dtype, at(a->dtype, a->y.data, first * a->y.token + head * a->y.head), a->y.token, y, count, out);
}

int cpu_head_gemm(const mg_head_gemm_args *a) {
    return parallel_for(mg_ceil_div(a->tokens, TOKENS) * a->heads, TOKENS * ((int64_t)a->rows + a->cols) + a->cols,
                        head_gemm_task, a);
}
