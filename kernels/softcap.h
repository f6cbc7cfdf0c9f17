/* Logit soft-capping, as in Gemma 2: cap * tanh(x / cap). It needs what activation.h needs. */
#pragma once
#include "activation.h"

/* Near 0, where the exponential's form would cancel, this is Taylor's series. It vectorizes, which tanhf does not. */
MG_FORMULA float mg_tanh(float x) {
    const float u = x * x, series = x + x * u * (-1 / 3.f + u * (2 / 15.f + u * (-17 / 315.f + u * (62 / 2835.f))));
    return u < 1 / 16.f ? series : 2 * mg_sigmoid(2 * x) - 1;
}

MG_FORMULA mg_activated mg_softcap(float x, float cap) {
    const float t = mg_tanh(x * mg_reciprocal(cap));
    const mg_activated y = {cap * t, 1 - t * t};
    return y;
}
