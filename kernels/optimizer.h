/* The optimizers' kernels and their formulas. In all of them n is a multiple of 8, and arrays are 16-byte aligned. */
#pragma once
#include "optimizer_state.h"

/* *total += the sum of the squares of x, which is fp32 or bf16. */
typedef struct {
    mg_dtype dtype;
    const void *x;
    int64_t n;
    float *total;
} mg_sum_squares_args;

MG_COST mg_sum_squares_cost(const mg_sum_squares_args *a) {
    const mg_kernel_cost cost = {"gradient norm", 0, mg_bytes_of(a->dtype, a->n), {a->n}};
    return cost;
}

/* Muon takes two calls, with the Newton-Schulz iteration between them. MG_MUON updates the momentum and writes the
 * iteration's input to `master`, which it does not read. MG_APPLY_UPDATE gets the iteration's result as `grad`. */
#define MG_UPDATE_RULES(X) X(MG_ADAMW) X(MG_SGD) X(MG_LION) X(MG_MUON) X(MG_APPLY_UPDATE)
typedef enum { MG_UPDATE_RULES(MG_ENUM_MEMBER) } mg_update_rule;
MG_INLINE int mg_moment_count(mg_update_rule rule) { return rule == MG_ADAMW ? 2 : rule != MG_APPLY_UPDATE; }

/* One update of n weights, from gradients times *grad_scale. Does nothing if that factor is not finite. */
typedef struct {
    mg_update_rule rule;
    int64_t n;
    mg_dtype grad_dtype, model_dtype;
    const void *grad;
    const float *grad_scale;
    mg_state_array master, moments[2];
    void *model_weights; /* the 16-bit copy of the master weights, or NULL */
    float lr, weight_decay, eps;
    float beta1, beta2, one_minus_beta1, one_minus_beta2; /* beta1 is the momentum of SGD and Muon */
    float bias_correction1, bias_correction2;             /* 1 / (1 - beta^step) */
    bool nesterov;                                        /* Muon's */
    mg_shard_coords coords;                               /* for stochastic rounding */
} mg_optimizer_args;

MG_INLINE bool mg_is_all_fp32(const mg_optimizer_args *a) {
    return a->grad_dtype == MG_F32 && a->master.format == MG_STATE_FP32 && a->moments[0].format == MG_STATE_FP32 &&
           a->moments[1].format == MG_STATE_FP32;
}

MG_COST mg_optimizer_step_cost(const mg_optimizer_args *a) {
    int64_t bytes = mg_dtype_size(a->grad_dtype) + (a->model_weights ? mg_dtype_size(a->model_dtype) : 0) +
                    (a->rule == MG_MUON ? 1 : 2) * mg_state_size(a->master.format) +
                    (a->master.format == MG_STATE_REMAINDER ? 2 : 0);
    for (int i = 0; i < mg_moment_count(a->rule); i++)
        bytes += 2 * mg_state_size(a->moments[i].format);
    const mg_kernel_cost cost = {"optimizer step", 0, (double)(bytes * a->n), {a->n}};
    return cost;
}

/* Converts n values of a state that is not FP32 to fp32, or with `stores` back, rounding to nearest. */
typedef struct {
    int64_t n;
    bool stores;
    float *values;
    mg_state_array state;
    void *model_weights; /* for MG_STATE_REMAINDER, which reads or writes them too */
} mg_convert_state_args;

MG_COST mg_convert_state_cost(const mg_convert_state_args *a) {
    const mg_kernel_cost cost = {"optimizer state", 0, (double)((4 + mg_state_size(a->state.format)) * a->n), {a->n}};
    return cost;
}

/* ---- The formulas for one weight. `grad` is already scaled and clipped. ---- */

MG_INLINE float mg_adamw(const mg_optimizer_args *a, float weight, float grad, float *exp_avg, float *exp_avg_sq) {
    *exp_avg = a->beta1 * *exp_avg + a->one_minus_beta1 * grad;
    *exp_avg_sq = a->beta2 * *exp_avg_sq + a->one_minus_beta2 * grad * grad;
    const float direction = *exp_avg * a->bias_correction1 / (sqrtf(*exp_avg_sq * a->bias_correction2) + a->eps);
    return weight - a->lr * (direction + a->weight_decay * weight);
}

MG_INLINE float mg_sgd(const mg_optimizer_args *a, float weight, float grad, float *exp_avg) {
    *exp_avg = a->beta1 * *exp_avg + (grad + a->weight_decay * weight);
    return weight - a->lr * *exp_avg;
}

MG_INLINE float mg_apply_update(const mg_optimizer_args *a, float weight, float update) {
    return weight - a->lr * (update + a->weight_decay * weight);
}

MG_INLINE float mg_lion(const mg_optimizer_args *a, float weight, float grad, float *exp_avg) {
    const float mixed = a->beta1 * *exp_avg + a->one_minus_beta1 * grad;
    *exp_avg = a->beta2 * *exp_avg + a->one_minus_beta2 * grad;
    return mg_apply_update(a, weight, (float)((mixed > 0) - (mixed < 0)));
}

MG_INLINE float mg_muon_momentum(const mg_optimizer_args *a, float grad, float *exp_avg) {
    *exp_avg = a->beta1 * *exp_avg + a->one_minus_beta1 * grad;
    return a->nesterov ? a->beta1 * *exp_avg + a->one_minus_beta1 * grad : *exp_avg;
}
