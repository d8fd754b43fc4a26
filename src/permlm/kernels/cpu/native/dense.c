// out = activation(x Wᵀ + bias).
//
// One of the two is packed into panels, a strip at a time, and the other is read where it lies. With many rows of x the
// strips come from W. With few the two are swapped: x is the one strip, and W is read once, straight from memory.
// With very few most lanes would be empty, so those get plain dot products.

#include "dense.h"

#define FEW_ROWS 128
#define VERY_FEW_ROWS 4
#define STRIP 32          // rows of W, whose panels stay in a core's own cache
#define BLOCK (3 << 20)   // the most numbers that one strip multiplies, so that they stay cached for the next strip
#define TASKS_A_THREAD 8  // so that a slow core can do fewer

INLINE Matrix weight_rows(const Weights *w, long first) { return (Matrix){(const float *)w->data + first * w->depth, w->depth, 1}; }

INLINE float weighted_sum(const float *x, const float *weights, long depth) {
    Floats sums[4] = {0};
    long k = 0;
    for (; k + 4 * WIDTH <= depth; k += 4 * WIDTH) {
        for (long byte = 0; byte < sizeof sums; byte += 64) __builtin_prefetch((const char *)(weights + k) + AHEAD + byte, 0, 2);
        for (int i = 0; i < 4; i++) sums[i] += load(x + k + i * WIDTH) * load(weights + k + i * WIDTH);
    }
    float sum = sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; k < depth; k++) sum += x[k] * weights[k];
    return sum;
}

static void dot_products(const Dense *d, const Weights *w, int n_threads) {
#pragma omp parallel for num_threads(n_threads) if (w->n_out * w->depth > WORTH_THREADS)
    for (long first = 0; first < w->n_out; first += LANES) {
        Line tile[VERY_FEW_ROWS] = {0};
        for (long j = first; j < min(first + LANES, w->n_out); j++)
            for (long i = 0; i < d->n_rows; i++)
                tile[i].lane[j - first] = weighted_sum(d->x + i * d->x_stride, weight_rows(w, j).data, w->depth);
        finish_rows(d, w, tile, 0, d->n_rows, first);
    }
}

// Rows `top` to `bottom` of the matrix that is read in place, times rows `first` to `last` of the packed one.
static void multiply_block(const Dense *d, const Weights *w, bool swapped, long top, long bottom, const Line *strip,
                           long first, long last) {
    Line tile[TILE_ROWS];
    for (long i = top; i < bottom; i += TILE_ROWS) {
        long height = min(TILE_ROWS, bottom - i);
        Matrix read = swapped ? weight_rows(w, i) : (Matrix){d->x + i * d->x_stride, d->x_stride, 1};
        for (long j = first; j < last; j += LANES) {
            const Line *panel = strip + (j - first) / LANES * w->depth;
            multiply((Matrix){read.data, read.stride, 1}, height, panel, w->depth, tile, FETCH_AHEAD);
            if (swapped) finish(d, w, tile, true, j, min(LANES, last - j), i, height);
            else finish_rows(d, w, tile, i, height, j);
        }
    }
}

// False if there was no memory for the strips.
int dense(const Dense *d, const Weights *w, int n_threads) {
    if (!d->n_rows) return true;
    if (w->format != FLOAT32) return dense_rounded(d, w, n_threads);
    if (d->n_rows <= VERY_FEW_ROWS) {
        dot_products(d, w, n_threads);
        return true;
    }
    bool swapped = d->n_rows <= FEW_ROWS;
    long n_packed = swapped ? d->n_rows : w->n_out, n_read = swapped ? w->n_out : d->n_rows, depth = w->depth;
    long width = swapped ? n_packed : STRIP, lines = parts(width, LANES) * depth;
    long n_blocks = parts(TASKS_A_THREAD * n_threads, parts(n_packed, width));
    if (!swapped) n_blocks = min(n_blocks, n_read / FEW_ROWS);  // each block packs the strips anew
    n_blocks = max(n_blocks, parts(n_read * depth, BLOCK));
    long height = parts(n_read, n_blocks * TILE_ROWS) * TILE_ROWS;
    Line *memory = aligned_alloc(sizeof(Line), n_threads * lines * sizeof(Line));
    if (!memory) return false;

#pragma omp parallel num_threads(n_threads)
    {
        Line *strip = memory + omp_get_thread_num() * lines;
        long in_strip = -1;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long top = 0; top < n_read; top += height) {
            for (long first = 0; first < n_packed; first += width) {
                long last = min(first + width, n_packed);
                for (long j = first; j < last && in_strip != first; j += LANES) {
                    Matrix x = {d->x + j * d->x_stride, d->x_stride, 1};
                    Matrix rows = swapped ? x : weight_rows(w, j);
                    pack(rows, last - j, depth, strip + (j - first) / LANES * depth);
                }
                in_strip = first;
                multiply_block(d, w, swapped, top, min(top + height, n_read), strip, first, last);
            }
        }
    }
    free(memory);
    return true;
}
