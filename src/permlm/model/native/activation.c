// The activations of `activation.py`.

#include "vectors.h"

enum { RELU, GELU, GELU_TANH };

typedef struct {
    const float *x;  // contiguous
    float *out;
    long out_stride, n_rows, width, kind;
} Activation;

// Each is x F(x) for a symmetric distribution F, which is max(x, 0) − |x| F(−|x|). This gives F(−a).
INLINE Floats tail(int kind, Floats a) {
    if (kind == GELU_TANH) {
        Floats odds = exponential(a * (a * a * 0.044715f + 1) * (float)(-2 * M_2_SQRTPI * M_SQRT1_2));
        return odds / (1 + odds);
    }
    // erfc(a / √2) / 2, to within 1e-7: Abramowitz and Stegun, formula 7.1.26.
    Floats t = 1 / (a * (float)(0.3275911 * M_SQRT1_2) + 1);
    Floats series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    return series * t * 0.5f * exponential(a * a * -0.5f);
}

INLINE Floats activated(int kind, Floats x) {
    Floats positive = zero_where(x < 0, x);
    return kind == RELU ? positive : positive - magnitude(x) * tail(kind, magnitude(x));
}

INLINE void activate_row(int kind, const float *x, float *out, long width) {
    long whole = width / 8 * 8;
#pragma GCC unroll 4
    for (long j = 0; j < whole; j += 8) *(Floats *)(out + j) = activated(kind, load(x + j));
    if (whole == width) return;
    Floats rest = {0};
    memcpy(&rest, x + whole, (width - whole) * sizeof(float));
    rest = activated(kind, rest);
    memcpy(out + whole, &rest, (width - whole) * sizeof(float));
}

int activate(const Activation *a, int n_threads) {
#pragma omp parallel for num_threads(n_threads) if (a->n_rows * a->width > WORTH_THREADS)
    for (long i = 0; i < a->n_rows; i++) {
        const float *x = a->x + i * a->width;
        float *out = a->out + i * a->out_stride;
        if (a->kind == RELU) activate_row(RELU, x, out, a->width);
        else if (a->kind == GELU) activate_row(GELU, x, out, a->width);
        else activate_row(GELU_TANH, x, out, a->width);
    }
    return true;
}
