// Vectors of WIDTH numbers, 8 or 16, with GCC's operators: +, *, < and the rest act on each lane.

#pragma once

#if !defined(__linux__) || !defined(__x86_64__) || defined(__clang__)
#error "These kernels share PyTorch's threads through GCC's OpenMP library, on x86-64 Linux. permlm runs without them."
#endif

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define AHEAD 2048           // bytes, by which weights are fetched before they are needed
#define WORTH_THREADS 16384  // numbers, for work that touches each once

#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))  // GCC would reorder sums of whole numbers, and run out of registers

typedef float Floats __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef int Ints __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * WIDTH), aligned(4)));

// All that depends on the instruction set. `add_products` adds to each sum four products of bytes: those of `whole`
// have no sign, and those of `small` run from -63 to 63. `add_pair_products` adds two products of bfloat16, and may run
// only where the processor has that instruction. `put_rounded` stores the nearest whole numbers as bytes, and gives them.
// `lanes_above` gives a bit for each lane.
#if WIDTH == 16
#define LANE_NUMBERS (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
INLINE Floats gather(const float *from, Ints index) { return _mm512_i32gather_ps((__m512i)index, from, 4); }
INLINE Floats larger(Floats x, Floats y) { return _mm512_max_ps(x, y); }
INLINE uint64_t lanes_above(Floats x, float limit) { return _mm512_cmp_ps_mask(x, _mm512_set1_ps(limit), _CMP_GT_OQ); }
INLINE Floats put_rounded(Floats x, int8_t *to) {
    __m512i whole = _mm512_cvtps_epi32(x);
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(whole));
    return _mm512_cvtepi32_ps(whole);
}
INLINE Floats add_pair_products(Floats sums, Bits x, Bits y) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(y));
    return sums;
}
INLINE Ints add_products(Ints sums, Ints whole, Ints small) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)whole, (__m512i)small);
}
#else
#define LANE_NUMBERS (Ints){0, 1, 2, 3, 4, 5, 6, 7}
INLINE Floats gather(const float *from, Ints index) { return _mm256_i32gather_ps(from, (__m256i)index, 4); }
INLINE Floats larger(Floats x, Floats y) { return _mm256_max_ps(x, y); }
INLINE uint64_t lanes_above(Floats x, float limit) { return _mm256_movemask_ps((__m256)(x > limit)); }
INLINE Floats put_rounded(Floats x, int8_t *to) {
    __m256i whole = _mm256_cvtps_epi32(x);
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
    return _mm256_cvtepi32_ps(whole);
}
INLINE Floats add_pair_products(Floats sums, Bits x, Bits y) { __builtin_unreachable(); }
INLINE Ints add_products(Ints sums, Ints whole, Ints small) {
    return sums + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)whole, (__m256i)small), _mm256_set1_epi16(1));
}
#endif

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long parts(long whole, long part) { return (whole + part - 1) / part; }

INLINE Floats load(const float *from) { return *(const Floats *)from; }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
INLINE Floats zero_where(Ints condition, Floats x) { return (Floats)(~condition & (Ints)x); }
INLINE Ints either(Ints condition, Ints yes, Ints no) { return (condition & yes) | (~condition & no); }
INLINE Floats all_equal(float x) { return x - (Floats){0}; }

// Lane i of the result is lane i ^ step of x.
INLINE Floats exchanged(Floats x, int step) { return __builtin_shuffle(x, LANE_NUMBERS ^ step); }
#define EACH_EXCHANGE _Pragma("GCC unroll 4") for (int step = WIDTH / 2; step; step /= 2)

INLINE float sum_of(Floats x) {
    EACH_EXCHANGE x += exchanged(x, step);
    return x[0];
}

INLINE float largest_of(Floats x) {
    EACH_EXCHANGE x = larger(x, exchanged(x, step));
    return x[0];
}

// eˣ for x ≤ 0, as 2ⁿ eʳ with |r| ≤ ln 2 / 2 and Taylor's series for eʳ. What is too small to count beside 1
// becomes 0, because subnormal numbers are slow. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    const float whole = 0x1.8p23f + 127;  // adding it rounds to an integer, and leaves n + 127 in the lowest bits
    const float ln2_high = 0.693359375f, ln2_low = M_LN2 - 0.693359375;  // n × ln2_high is exact
    Floats shifted = x * (float)M_LOG2E + whole, n = shifted - whole, r = x - n * ln2_high - n * ln2_low;
    Floats series = (((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 1.f / 2) * r + 1) * r + 1;
    return zero_where(x < -60, series * (Floats)((Bits)shifted << 23));
}
