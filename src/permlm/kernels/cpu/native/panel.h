// The matrix product behind the linear layer and attention.
//
// A panel is 16 rows of a matrix, transposed: line k holds entry k of each. One number from the other matrix times one
// line then advances 16 sums at once.

#pragma once

#include "vectors.h"

#define LANES 16
#define PARTS (LANES / WIDTH)           // vectors in a line
#define TILE_ROWS (WIDTH == 8 ? 6 : 8)  // with AVX2 their sums take 12 of the 16 vector registers, and the operands 3
#define RUN 768  // terms that are summed by themselves, as the rounding error grows with the length of a sum
#define EACH_PART for (int part = 0; part < PARTS; part++)

typedef union {
    Floats part[PARTS];
    float lane[LANES];
} Line;

INLINE float dot(const float *x, const float *y, long depth) {
    Floats sums[2] = {0};
    long k = 0;
    for (; k + 2 * WIDTH <= depth; k += 2 * WIDTH)
        for (int i = 0; i < 2; i++) sums[i] += load(x + k + i * WIDTH) * load(y + k + i * WIDTH);
    float sum = sum_of(sums[0] + sums[1]);
    for (; k < depth; k++) sum += x[k] * y[k];
    return sum;
}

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

// Entry [i][k] lies at data[i * stride + k * step].
typedef struct {
    const float *data;
    long stride, step;
} Matrix;

INLINE Matrix rows_from(Matrix m, long first) { return (Matrix){m.data + first * m.stride, m.stride, m.step}; }
INLINE Matrix turned(Matrix m) { return (Matrix){m.data, m.step, m.stride}; }

// Up to 16 rows as a panel; the lanes that are left over hold zeros. Here and in the copies, the step must be 1.
INLINE void pack(Matrix rows, long n_rows, long depth, Line *panel) {
    if (n_rows < LANES) memset(panel, 0, depth * sizeof(Line));
    transpose(rows.data, rows.stride, min(n_rows, LANES), depth, (float *)panel, LANES);
}

INLINE void unpack(const Line *panel, long depth, Matrix rows, long n_rows) {
    transpose((const float *)panel, LANES, depth, n_rows, (float *)rows.data, rows.stride);
}

// Rows that lie far apart compete for the same places in the cache, so what is read many times is first copied. A
// turned copy gives each of its rows an odd number of lines, for the same reason.
INLINE long copy_lines(long n_rows, long depth) { return depth * (parts(n_rows, LANES) | 1); }

INLINE Matrix copied(Matrix m, long n_rows, long depth, Line *room) {
    for (long i = 0; i < n_rows; i++) memcpy((float *)room + i * depth, m.data + i * m.stride, depth * sizeof(float));
    return (Matrix){(float *)room, depth, 1};
}

INLINE Matrix copied_turned(Matrix m, long n_rows, long depth, Line *room) {
    long stride = copy_lines(n_rows, 1) * LANES;
    transpose(m.data, m.stride, n_rows, depth, (float *)room, stride);
    return (Matrix){(float *)room, stride, 1};
}

enum {
    ADD = 1,         // to what `out` holds
    FETCH_AHEAD = 2  // for rows that lie end to end and are not cached yet
};

// `n_rows` is a constant at each call, so that the sums stay in registers.
INLINE void multiply_tile(int n_rows, Matrix left, const Line *panel, long depth, Line *out, int how) {
    for (long start = 0; start == 0 || start < depth; start += RUN) {
        Floats sums[TILE_ROWS][PARTS] = {0};
#pragma GCC unroll 2
        for (long k = start, stop = min(start + RUN, depth); k < stop; k++) {
            if (how & FETCH_AHEAD) __builtin_prefetch(left.data + n_rows * (left.stride + k), 0, 2);
            for (int i = 0; i < n_rows; i++)
                EACH_PART sums[i][part] += left.data[i * left.stride + k * left.step] * panel[k].part[part];
        }
        for (int i = 0; i < n_rows; i++)
            EACH_PART out[i].part[part] = start || how & ADD ? out[i].part[part] + sums[i][part] : sums[i][part];
    }
}

// out[i] = Σ_k left[i][k] panel[k]
INLINE void multiply(Matrix left, long n_rows, const Line *panel, long depth, Line *out, int how) {
    long i = 0;
    for (; i + TILE_ROWS <= n_rows; i += TILE_ROWS)
        multiply_tile(TILE_ROWS, rows_from(left, i), panel, depth, out + i, how);
    for (; i + 4 <= n_rows; i += 4) multiply_tile(4, rows_from(left, i), panel, depth, out + i, how);
    for (; i < n_rows; i++) multiply_tile(1, rows_from(left, i), panel, depth, out + i, how);
}
