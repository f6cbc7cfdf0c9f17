/* The optimizers' formulas for one weight, shared by every backend. `grad` is already scaled and clipped. */
#pragma once
#include "kernels.h"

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
