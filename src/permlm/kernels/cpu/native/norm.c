// Layer and RMS normalisation, fused with the sum before it.

#include "vectors.h"

typedef struct {
    const float *weight, *bias;  // with no weight it does nothing; bias may be NULL
    long width, centres;
    double epsilon;
} Norm;

// `out` may be x.
static void normalise(const Norm *n, const float *x, float *out) {
    long width = n->width;
    if (!n->weight) {
        memmove(out, x, width * sizeof(float));
        return;
    }
    float total = 0, rest = 0, squares = 0;
#pragma omp simd reduction(+ : total)
    for (long j = 0; j < (n->centres ? width : 0); j++) total += x[j];
    // The rounding error in the first mean is found as the mean of what is left.
    float rough_mean = total / width;
#pragma omp simd reduction(+ : rest, squares)
    for (long j = 0; j < width; j++) {
        rest += out[j] = x[j] - rough_mean;
        squares += out[j] * out[j];
    }
    float mean = n->centres ? rest / width : 0, variance = squares / width - mean * mean;
    float scale = 1 / sqrt((variance < 0 ? 0 : variance) + n->epsilon);
    if (n->bias)
        for (long j = 0; j < width; j++) out[j] = (out[j] - mean) * scale * n->weight[j] + n->bias[j];
    else
        for (long j = 0; j < width; j++) out[j] = (out[j] - mean) * scale * n->weight[j];
}

INLINE void add(const float *x, const float *update, float *out, long width) {
#pragma omp simd
    for (long j = 0; j < width; j++) out[j] = x[j] + update[j];
}

typedef struct {
    const float *x, *update;  // contiguous
    float *out;
    long n_rows;
} Sum;

int norm_of_sum(const Sum *s, const Norm *n, int n_threads) {
#pragma omp parallel for num_threads(n_threads) if (s->n_rows * n->width > WORTH_THREADS)
    for (long at = 0; at < s->n_rows * n->width; at += n->width) {
        add(s->x + at, s->update + at, s->out + at, n->width);
        normalise(n, s->out + at, s->out + at);
    }
    return true;
}
