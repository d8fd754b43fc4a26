// out = activation(x Wᵀ + bias).
//
// One of the two is packed into panels, a strip at a time, and the other is read where it lies. With many rows of x the
// strips come from W. With few the two are swapped: x is the one strip, and W is read once, straight from memory.
// With very few most lanes would be empty, so those get plain dot products.

#include "activation.h"
#include "panel.h"

#define FEW_ROWS 128
#define VERY_FEW_ROWS 4
#define STRIP 32          // rows of W, whose panels stay in a core's own cache
#define BLOCK (3 << 20)   // so many numbers pass by a strip at most, and stay in the shared cache for the next
#define TASKS_A_THREAD 8  // so that a slow core can do fewer

typedef struct {
    const float *x, *weight, *bias;  // bias may be NULL
    float *out;
    long x_stride, out_stride, n_rows, n_out, depth, activation;
} Dense;

INLINE float dot(const float *x, const float *weight, long depth) {
    Floats sums[4] = {0};
    long k = 0;
    for (; k + 32 <= depth; k += 32) {
        for (int line = 0; line < 2; line++) __builtin_prefetch(weight + depth + k + 16 * line, 0, 2);
        for (int part = 0; part < 4; part++) sums[part] += load(x + k + 8 * part) * load(weight + k + 8 * part);
    }
    float sum = sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; k < depth; k++) sum += x[k] * weight[k];
    return sum;
}

static void dot_products(const Dense *d, int n_threads) {
#pragma omp parallel for num_threads(n_threads) if (d->n_out * d->depth > WORTH_THREADS)
    for (long j = 0; j < d->n_out; j++) {
        Floats sums = {0};
        for (long i = 0; i < d->n_rows; i++)
            sums[i] = dot(d->x + i * d->x_stride, d->weight + j * d->depth, d->depth) + (d->bias ? d->bias[j] : 0);
        sums = activated(d->activation, sums);
        for (long i = 0; i < d->n_rows; i++) d->out[i * d->out_stride + j] = sums[i];
    }
}

// A tile has rows of x down its lines and outputs along its lanes; if `swapped`, the other way round.
INLINE void finish(const Dense *d, Line *tile, bool swapped, long row, long n_rows, long column, long n_columns) {
    Line bias = {0};
    if (d->bias) memcpy(&bias, d->bias + column, n_columns * sizeof(float));
    for (long i = 0; i < (swapped ? n_columns : n_rows); i++) {
        EACH_HALF {
            Floats sums = swapped ? tile[i].half[half] + bias.lane[i] : tile[i].half[half] + bias.half[half];
            tile[i].half[half] = activated(d->activation, sums);
        }
    }
    float *restrict out = d->out + row * d->out_stride + column;
    for (long i = 0; i < n_rows; i++)
#pragma omp simd
        for (long j = 0; j < n_columns; j++) out[i * d->out_stride + j] = swapped ? tile[j].lane[i] : tile[i].lane[j];
}

// Rows `top` to `bottom` of the matrix that is read in place, times rows `first` to `last` of the packed one.
static void multiply_block(const Dense *d, bool swapped, Matrix read, long top, long bottom, const Line *strip,
                           long first, long last) {
    Line tile[TILE_ROWS];
    for (long i = top; i < bottom; i += TILE_ROWS) {
        for (long j = first; j < last; j += LANES) {
            long height = min(TILE_ROWS, bottom - i), width = min(LANES, last - j);
            const Line *panel = strip + (j - first) / LANES * d->depth;
            multiply((Matrix){read.data + i * read.stride, read.stride, 1}, height, panel, d->depth, tile, FETCH_AHEAD);
            if (swapped) finish(d, tile, true, j, width, i, height);
            else if (width == LANES) finish(d, tile, false, i, height, j, LANES);  // the constant makes it vector code
            else finish(d, tile, false, i, height, j, width);
        }
    }
}

// False if there was no memory for the strips.
int dense(const Dense *d, int n_threads) {
    if (d->n_rows <= VERY_FEW_ROWS) {
        dot_products(d, n_threads);
        return true;
    }
    bool swapped = d->n_rows <= FEW_ROWS;
    Matrix x = {d->x, d->x_stride, 1}, weight = {d->weight, d->depth, 1};
    Matrix packed = swapped ? x : weight, read = swapped ? weight : x;
    long n_packed = swapped ? d->n_rows : d->n_out, n_read = swapped ? d->n_out : d->n_rows, depth = d->depth;
    long width = swapped ? n_packed : STRIP, strip_lines = parts(width, LANES) * depth;
    long n_blocks = parts(TASKS_A_THREAD * n_threads, parts(n_packed, width));
    if (!swapped) n_blocks = min(n_blocks, n_read / FEW_ROWS);  // each block packs the strips anew
    n_blocks = max(n_blocks, parts(n_read * depth, BLOCK));
    long height = parts(n_read, n_blocks * TILE_ROWS) * TILE_ROWS;
    Line *strips = aligned_alloc(sizeof(Line), n_threads * strip_lines * sizeof(Line));
    if (!strips) return false;

#pragma omp parallel num_threads(n_threads)
    {
        Line *strip = strips + omp_get_thread_num() * strip_lines;
        long in_strip = -1;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long top = 0; top < n_read; top += height) {
            for (long first = 0; first < n_packed; first += width) {
                long last = min(first + width, n_packed);
                for (long j = first; j < last && in_strip != first; j += LANES) {
                    Line *panel = strip + (j - first) / LANES * depth;
                    pack(rows_from(packed, j), last - j, depth, panel);
                }
                in_strip = first;
                multiply_block(d, swapped, read, top, min(top + height, n_read), strip, first, last);
            }
        }
    }
    free(strips);
    return true;
}
