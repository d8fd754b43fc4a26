// The activations of `layers.py`.

#pragma once

#include "vectors.h"

enum { NONE, RELU, GELU, GELU_TANH, SILU };

// Each is x F(x) for a symmetric distribution F, which is max(x, 0) − |x| F(−|x|). This gives F(−a).
INLINE Floats tail(int kind, Floats a) {
    if (kind != GELU) {
        Floats odds = exponential(kind == SILU ? -a : a * (a * a * 0.044715f + 1) * (float)(-2 * M_2_SQRTPI * M_SQRT1_2));
        return odds / (1 + odds);
    }
    // erfc(a / √2) / 2, to within 1e-7: Abramowitz and Stegun, formula 7.1.26.
    Floats t = 1 / (a * (float)(0.3275911 * M_SQRT1_2) + 1);
    Floats series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    return series * t * 0.5f * exponential(a * a * -0.5f);
}

INLINE Floats activated(int kind, Floats x) {
    if (kind == NONE) return x;
    Floats positive = zero_where(x < 0, x);
    return kind == RELU ? positive : positive - magnitude(x) * tail(kind, magnitude(x));
}
