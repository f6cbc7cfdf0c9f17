/* The optimizers' formulas for one weight, shared by every back end. `grad` is already scaled and clipped. */
#pragma once
#include "kernels.h"

MG_INLINE float mg_adamw(const mg_update_args *a, float weight, float grad, float *moment, float *second_moment) {
    *moment = a->beta1 * *moment + a->one_minus_beta1 * grad;
    *second_moment = a->beta2 * *second_moment + a->one_minus_beta2 * grad * grad;
    const float direction = *moment * a->correction1 / (sqrtf(*second_moment * a->correction2) + a->eps);
    return weight - a->lr * (direction + a->weight_decay * weight);
}

MG_INLINE float mg_sgd(const mg_update_args *a, float weight, float grad, float *moment) {
    *moment = a->beta1 * *moment + (grad + a->weight_decay * weight);
    return weight - a->lr * *moment;
}
