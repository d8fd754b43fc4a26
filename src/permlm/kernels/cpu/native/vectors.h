// Vectors of eight numbers, with GCC's operators: +, *, < and the rest act on each lane.

#pragma once

#if !defined(__linux__) || !defined(__x86_64__) || defined(__clang__)
#error "These kernels share PyTorch's threads through GCC's OpenMP library, on x86-64 Linux. permlm runs without them."
#endif

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define WORTH_THREADS 16384  // numbers, for work that touches each once

typedef float Floats __attribute__((vector_size(32), aligned(4)));
typedef int Ints __attribute__((vector_size(32), aligned(4)));

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long parts(long whole, long part) { return (whole + part - 1) / part; }

INLINE Floats load(const float *from) { return *(const Floats *)from; }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
INLINE Floats gather(const float *from, Ints index) { return _mm256_i32gather_ps(from, (__m256i)index, 4); }
INLINE float sum_of(Floats x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }
INLINE Floats zero_where(Ints condition, Floats x) { return (Floats)(~condition & (Ints)x); }

// eˣ for x ≤ 0, as 2ⁿ eʳ with |r| ≤ ln 2 / 2 and Taylor's series for eʳ. What is too small to count beside 1
// becomes 0, because subnormal numbers are slow. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    const float whole = 0x1.8p23f + 127;  // adding it rounds to an integer, and leaves n + 127 in the lowest bits
    const float ln2_high = 0.693359375f, ln2_low = M_LN2 - 0.693359375;  // n × ln2_high is exact
    Floats shifted = x * (float)M_LOG2E + whole, n = shifted - whole, r = x - n * ln2_high - n * ln2_low;
    Floats series = (((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 1.f / 2) * r + 1) * r + 1;
    return zero_where(x < -60, series * (Floats)_mm256_slli_epi32((__m256i)shifted, 23));
}
