/* The router of a mixture of experts. A token has few logits, so these are scalar loops. */
#include <stdlib.h>

#include "cpu.h"

enum { TASK_TOKENS = 64 };

static float log_sum_exp(const float *z, int experts) {
    const float top = max_of(z, experts);
    float sum = 0;
    for (int e = 0; e < experts; e++)
        sum += expf(z[e] - top);
    return top + logf(sum);
}

/* Gives the experts outside the best groups a rank below any other. */
static void keep_best_groups(const mg_routing *r, float *ranks, int experts, float *group_ranks) {
    const int size = experts / r->groups;
    for (int group = 0; group < r->groups; group++)
        group_ranks[group] = mg_group_rank_sum(r, ranks + (int64_t)group * size, size);
    int64_t last_kept = INT64_MAX;
    for (int i = 0; i < r->group_topk; i++)
        last_kept = mg_best_below(group_ranks, 0, r->groups, 1, last_kept);
    for (int group = 0; group < r->groups; group++)
        if (mg_rank_key(group_ranks[group], group) < last_kept)
            for (int e = group * size; e < (group + 1) * size; e++)
                ranks[e] = -INFINITY;
}

static void route_forward_task(const void *context, int64_t task, float *ranks) {
    const mg_route_args *a = context;
    const mg_routing *r = &a->routing;
    for (int64_t t = task * TASK_TOKENS; t < mg_min((task + 1) * TASK_TOKENS, a->tokens); t++) {
        const float *z = a->logits + t * a->experts, lse = mg_is_pre_softmax(r) ? log_sum_exp(z, a->experts) : 0;
        int32_t *chosen = a->chosen + t * r->topk;
        float *weights = a->weights + t * r->topk, sum = 0;
        for (int e = 0; e < a->experts; e++)
            ranks[e] = mg_expert_rank(a, z, e, lse);
        if (r->groups > 1)
            keep_best_groups(r, ranks, a->experts, ranks + a->experts);
        int64_t key = INT64_MAX;
        for (int j = 0; j < r->topk; j++) {
            key = mg_best_below(ranks, 0, a->experts, 1, key);
            chosen[j] = mg_token_of(key);
            weights[j] = mg_score(r->score, z[chosen[j]], r->normalize ? z[chosen[0]] : lse);
            sum += weights[j];
        }
        for (int j = 0; j < r->topk; j++)
            weights[j] = r->scale * (r->normalize ? weights[j] / (sum + MG_SCORE_EPSILON) : weights[j]);
    }
}

static int descending(const void *a, const void *b) {
    const int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x < y) - (x > y);
}

static int apply_capacity(const mg_route_args *a) {
    const int64_t slots = a->tokens * a->routing.topk;
    int64_t *keys = core->workspace(core, (size_t)(slots + a->experts) * sizeof *keys);
    if (!keys)
        return -1;
    int64_t *taken = memset(keys + slots, 0, (size_t)a->experts * sizeof *keys);
    for (int64_t slot = 0; slot < slots; slot++)
        keys[slot] = mg_keep_key(a, slot);
    qsort(keys, (size_t)slots, sizeof *keys, descending);
    for (int64_t i = 0; i < slots; i++) {
        const int slot = mg_token_of(keys[i]);
        const bool kept = taken[a->chosen[slot]]++ < a->routing.capacity;
        a->ids[slot] = kept ? a->chosen[slot] : -1;
        a->weights[slot] = kept ? a->weights[slot] : 0;
    }
    return 0;
}

int cpu_route_forward(const mg_route_args *a) {
    if (parallel_for(mg_ceil_div(a->tokens, TASK_TOKENS), a->experts + a->routing.groups, route_forward_task, a) < 0)
        return -1;
    return a->routing.capacity ? apply_capacity(a) : 0;
}

static void route_backward_task(const void *context, int64_t task, float *scores) {
    const mg_route_args *a = context;
    const mg_routing *r = &a->routing;
    for (int64_t t = task * TASK_TOKENS; t < mg_min((task + 1) * TASK_TOKENS, a->tokens); t++) {
        const int32_t *chosen = a->chosen + t * r->topk;
        const float *z = a->logits + t * a->experts;
        const float shift = mg_is_pre_softmax(r) ? log_sum_exp(z, a->experts) : z[chosen[0]];
        float *dz = a->d_logits + t * a->experts, sum = MG_SCORE_EPSILON, dot = 0;
        for (int j = 0; j < r->topk; j++) {
            scores[j] = mg_score(r->score, z[chosen[j]], shift);
            sum += scores[j];
            dot += scores[j] * mg_weight_gradient(a, t * r->topk + j);
        }
        for (int e = 0; e < a->experts; e++)
            dz[e] = mg_is_pre_softmax(r) ? -dot * expf(z[e] - shift) : 0;
        for (int j = 0; j < r->topk; j++) {
            const float g = mg_weight_gradient(a, t * r->topk + j);
            const float slope = mg_score_slope(r->score, z[chosen[j]], scores[j]);
            dz[chosen[j]] += r->normalize ? slope / sum * (g - dot / sum) : slope * g;
        }
    }
}

int cpu_route_backward(const mg_route_args *a) {
    return parallel_for(mg_ceil_div(a->tokens, TASK_TOKENS), a->routing.topk, route_backward_task, a);
}

/* Fills a token's scores, and returns what they are divided by. */
static float all_scores(const mg_balance_args *a, const float *z, float lse, float *scores) {
    float sum = MG_SCORE_EPSILON;
    for (int e = 0; e < a->experts; e++) {
        scores[e] = mg_score(a->score, z[e], lse);
        sum += scores[e];
    }
    return sum;
}

/* A task takes one part of one sample. */
static int64_t parts_of_sample(const mg_balance_args *a) { return mg_ceil_div(a->columns, TASK_TOKENS); }
static int64_t part_begin(const mg_balance_args *a, int64_t task) {
    return mg_first_token(a, task / parts_of_sample(a)) + task % parts_of_sample(a) * TASK_TOKENS;
}
static int64_t part_end(const mg_balance_args *a, int64_t task) {
    return mg_min(part_begin(a, task) + TASK_TOKENS, mg_first_token(a, task / parts_of_sample(a) + 1));
}

/* Here `sums` and `counts` have a row for each task. */
static void balance_forward_task(const void *context, int64_t task, float *scores) {
    const mg_balance_args *a = context;
    float *sums = memset(a->sums + task * a->experts, 0, (size_t)a->experts * sizeof(float));
    float *counts = memset(a->counts + task * a->experts, 0, (size_t)a->experts * sizeof(float));
    for (int64_t t = part_begin(a, task), end = part_end(a, task); t < end; t++) {
        const float *z = a->logits + t * a->experts;
        a->lse[t] = log_sum_exp(z, a->experts);
        const float sum = all_scores(a, z, a->lse[t], scores);
        for (int e = 0; e < a->experts; e++)
            sums[e] += scores[e] / sum;
        int64_t key = INT64_MAX;
        for (int j = 0; j < a->topk; j++) {
            key = mg_best_below(z, 0, a->experts, 1, key);
            counts[mg_token_of(key)]++;
        }
    }
}

int cpu_balance_forward(const mg_balance_args *a) {
    const int64_t parts = parts_of_sample(a), tasks = a->samples * parts, experts = a->experts;
    mg_balance_args partial = *a;
    if (!(partial.sums = core->workspace(core, (size_t)(2 * tasks * experts) * sizeof(float))))
        return -1;
    partial.counts = partial.sums + tasks * experts;
    if (parallel_for(tasks, experts, balance_forward_task, &partial) < 0)
        return -1;
    memset(a->sums, 0, (size_t)(a->samples * experts) * sizeof(float));
    memset(a->counts, 0, (size_t)(a->samples * experts) * sizeof(float));
    for (int64_t sample = 0; sample < a->samples; sample++) {
        add_rows(a->sums + sample * experts, partial.sums + sample * parts * experts, parts, experts, experts);
        add_rows(a->counts + sample * experts, partial.counts + sample * parts * experts, parts, experts, experts);
    }
    return 0;
}

static void balance_backward_task(const void *context, int64_t task, float *scores) {
    const mg_balance_args *a = context;
    const float *g = a->d_sums ? a->d_sums + task / parts_of_sample(a) * a->experts : NULL;
    for (int64_t t = part_begin(a, task), end = part_end(a, task); t < end; t++) {
        const float *z = a->logits + t * a->experts, sum = all_scores(a, z, a->lse[t], scores);
        float *dz = a->d_logits + t * a->experts, dot = 0;
        for (int e = 0; g && e < a->experts; e++)
            dot += g[e] * scores[e];
        for (int e = 0; e < a->experts; e++)
            dz[e] = (g ? mg_score_slope(a->score, z[e], scores[e]) / sum * (g[e] - dot / sum) : 0) +
                    (a->d_lse ? a->d_lse[t] * expf(z[e] - a->lse[t]) : 0);
    }
}

int cpu_balance_backward(const mg_balance_args *a) {
    return parallel_for(a->samples * parts_of_sample(a), a->experts, balance_backward_task, a);
}

int cpu_expert_load(const mg_expert_load_args *a) {
    for (int64_t i = 0; i < a->n; i++)
        a->counts[mg_min((uint32_t)a->ids[i], a->experts)]++;
    return 0;
}

static void noise_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const mg_token_noise_args *a = context;
    const int64_t rows = rows_per_task(a->cols);
    for (int64_t row = task * rows; row < mg_min((task + 1) * rows, a->rows); row++) {
        const uint64_t key = mg_row_key(a->keys, row, 0);
        for (int64_t column = 0; column < a->cols; column++)
            a->out[row * a->cols + column] = mg_noise_at(a, key, column);
    }
}

int cpu_token_noise(const mg_token_noise_args *a) {
    return parallel_for(mg_ceil_div(a->rows, rows_per_task(a->cols)), 0, noise_task, a);
}
