/* RoPE (rotary position embedding), in place. */
#include "cpu.h"

static int64_t tokens_per_task(const mg_rotary_args *a) {
    return rows_per_task((int64_t)a->groups * a->heads * 2 * a->pairs);
}

/* Pair i is x[i * step] and x[i * step + gap]. */
MG_INLINE void rotate_pairs(float *x, int64_t step, int64_t gap, const float *table, int64_t pairs, float sign) {
#pragma omp simd
    for (int64_t i = 0; i < pairs; i++) {
        const float first = x[i * step], second = x[i * step + gap], cosine = table[i], sine = sign * table[pairs + i];
        x[i * step] = first * cosine - second * sine;
        x[i * step + gap] = second * cosine + first * sine;
    }
}

static void rotary_task(const void *context, int64_t task, float *buffer) {
    const mg_rotary_args *a = context;
    const int64_t tokens = tokens_per_task(a), pairs = a->pairs;
    const float sign = a->inverse ? -1.f : 1.f;
    for (int64_t t = task * tokens; t < mg_min((task + 1) * tokens, a->tokens); t++) {
        const float *table = a->table + 2 * pairs * a->positions[t];
        for (int head = 0; head < a->groups * a->heads; head++) {
            void *stored =
                at(a->dtype, a->x.data,
                   t * a->x.token + head / a->heads * a->x.group + head % a->heads * a->x.head + a->first_channel);
            float *x = (float *)to_fp32(a->dtype, stored, 2 * pairs, buffer);
            if (a->interleaved)
                rotate_pairs(x, 2, 1, table, pairs, sign);
            else
                rotate_pairs(x, 1, pairs, table, pairs, sign);
            from_fp32(a->dtype, stored, x, 2 * pairs);
        }
    }
}

int cpu_rotary(const mg_rotary_args *a) {
    return parallel_for(mg_ceil_div(a->tokens, tokens_per_task(a)), 2 * (int64_t)a->pairs, rotary_task, a);
}
