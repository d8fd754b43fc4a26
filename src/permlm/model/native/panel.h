// The matrix product behind the linear layer and attention.
//
// A panel is 16 rows of a matrix, transposed: line k holds entry k of each. One number from the other matrix times one
// line then advances 16 sums at once.

#pragma once

#include "vectors.h"

#define LANES 16
#define TILE_ROWS 6  // their sums take 12 of the 16 vector registers, and the operands 3
#define RUN 384      // terms that are summed by themselves, as the rounding error grows with the length of a sum
#define EACH_HALF for (int half = 0; half < 2; half++)

typedef union {
    Floats half[2];
    float lane[LANES];
} Line;

INLINE void transpose_8x4(const float *from, long from_stride, float *to, long to_stride) {
    __m256 rows[4];
    for (int i = 0; i < 4; i++) {
        __m256 upper = _mm256_castps128_ps256(_mm_loadu_ps(from + i * from_stride));
        rows[i] = _mm256_insertf128_ps(upper, _mm_loadu_ps(from + (i + 4) * from_stride), 1);
    }
    __m256 low01 = _mm256_unpacklo_ps(rows[0], rows[1]), high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    __m256 low23 = _mm256_unpacklo_ps(rows[2], rows[3]), high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(to, _mm256_shuffle_ps(low01, low23, 0x44));
    _mm256_storeu_ps(to + to_stride, _mm256_shuffle_ps(low01, low23, 0xee));
    _mm256_storeu_ps(to + 2 * to_stride, _mm256_shuffle_ps(high01, high23, 0x44));
    _mm256_storeu_ps(to + 3 * to_stride, _mm256_shuffle_ps(high01, high23, 0xee));
}

// to[j][i] = from[i][j]
static void transpose(const float *from, long from_stride, long n_rows, long n_columns, float *to, long to_stride) {
    long whole_rows = n_rows / 8 * 8, whole_columns = n_columns / 4 * 4;
    for (long i = 0; i < whole_rows; i += 8)
        for (long j = 0; j < whole_columns; j += 4)
            transpose_8x4(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
    for (long i = 0; i < n_rows; i++)
        for (long j = i < whole_rows ? whole_columns : 0; j < n_columns; j++)
            to[j * to_stride + i] = from[i * from_stride + j];
}

// Up to 16 rows as a panel. The lanes that are left over hold zeros.
INLINE void pack(const float *rows, long stride, long n_rows, long depth, Line *panel) {
    if (n_rows < LANES) memset(panel, 0, depth * sizeof(Line));
    transpose(rows, stride, min(n_rows, LANES), depth, (float *)panel, LANES);
}

// Entry [i][k] of a matrix lies at data[i * stride + k * step].
typedef struct {
    const float *data;
    long stride, step;
} Matrix;

// `n_rows` is a constant at each call, so that the sums stay in registers.
INLINE void multiply_tile(int n_rows, Matrix left, const Line *panel, long depth, Line *out, bool fetch_ahead) {
    for (long start = 0; start == 0 || start < depth; start += RUN) {
        Floats sums[TILE_ROWS][2] = {0};
#pragma GCC unroll 2
        for (long k = start, stop = min(start + RUN, depth); k < stop; k++) {
            if (fetch_ahead) __builtin_prefetch(left.data + n_rows * (left.stride + k), 0, 2);
            for (int i = 0; i < n_rows; i++)
                EACH_HALF sums[i][half] += left.data[i * left.stride + k * left.step] * panel[k].half[half];
        }
        for (int i = 0; i < n_rows; i++)
            EACH_HALF out[i].half[half] = start ? out[i].half[half] + sums[i][half] : sums[i][half];
    }
}

// out[i] = Σ_k left[i][k] panel[k]. `fetch_ahead` is for rows that lie end to end and are not cached yet.
INLINE void multiply(Matrix left, long n_rows, const Line *panel, long depth, Line *out, bool fetch_ahead) {
    for (; n_rows >= TILE_ROWS; n_rows -= TILE_ROWS, left.data += TILE_ROWS * left.stride, out += TILE_ROWS)
        multiply_tile(TILE_ROWS, left, panel, depth, out, fetch_ahead);
    for (; n_rows >= 4; n_rows -= 4, left.data += 4 * left.stride, out += 4)
        multiply_tile(4, left, panel, depth, out, false);
    for (; n_rows > 0; n_rows--, left.data += left.stride, out++) multiply_tile(1, left, panel, depth, out, false);
}
