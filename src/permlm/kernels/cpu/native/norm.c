// Layer normalisation of x + update, in one pass over memory.

#include "vectors.h"

typedef struct {
    const float *x, *update, *weight, *bias;  // contiguous
    float *out;
    long n_rows, width;
    double epsilon;
} Norm;

int norm_of_sum(const Norm *n, int n_threads) {
    long width = n->width;
#pragma omp parallel for num_threads(n_threads) if (n->n_rows * width > WORTH_THREADS)
    for (long i = 0; i < n->n_rows; i++) {
        const float *x = n->x + i * width, *update = n->update + i * width;
        float *restrict out = n->out + i * width, total = 0, squares = 0;
#pragma omp simd reduction(+ : total)
        for (long j = 0; j < width; j++) total += out[j] = x[j] + update[j];
        // The rounding error in the first mean is found as the mean of what is left.
        float rough_mean = total / width, rest = 0;
#pragma omp simd reduction(+ : rest, squares)
        for (long j = 0; j < width; j++) {
            rest += out[j] -= rough_mean;
            squares += out[j] * out[j];
        }
        float mean = rest / width, scale = 1 / sqrt(fmax(squares / width - mean * mean, 0) + n->epsilon);
        for (long j = 0; j < width; j++) out[j] = (out[j] - mean) * scale * n->weight[j] + n->bias[j];
    }
    return true;
}
