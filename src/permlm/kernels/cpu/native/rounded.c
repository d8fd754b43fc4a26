// The linear layer with rounded operands. The weights come as panels, and the inputs are rounded here, a row at a time.

#include "halves.c"
#include "quantised.c"

#define TASK_BYTES (192 << 10)  // of rounded inputs, which stay in a core's own cache
#define TASK_PANELS 4

INLINE long row_bytes(const Weights *w) {
    return w->format == INT8 ? integer_row_bytes(w->depth) : half_row_bytes(w->depth);
}

INLINE void multiply_rounded(int n_rows, const Weights *w, const void *x, long panel, Tile out, bool from_memory) {
    long n_pairs = parts(w->depth, 2);
    const Line *pairs = (const Line *)w->data + panel * n_pairs;
    if (w->format == INT8) multiply_integers(n_rows, w, x, panel, out, from_memory);
    else if (takes_pairs()) multiply_halves(n_rows, x, pairs, n_pairs, out, from_memory, true);
    else multiply_halves(n_rows, x, pairs, n_pairs, out, from_memory, false);
}

static void multiply_panels(const Dense *d, const Weights *w, const char *x, long top, long bottom, long first) {
    Tile tile;
    for (long i = top, height; i < bottom; i += height) {
        const char *rows = x + i * row_bytes(w);
        height = bottom - i >= ROUNDED_ROWS ? ROUNDED_ROWS : bottom - i >= 4 ? 4 : min(bottom - i, 2);
        for (long row = i; row < i + height; row++)
            EACH_PANEL __builtin_prefetch(d->out + row * d->out_stride + (first + panel) * LANES, 1);
        if (height == 1) multiply_rounded(1, w, rows, first, tile, true);
        else if (height == 2) multiply_rounded(2, w, rows, first, tile, true);
        else if (height < ROUNDED_ROWS) multiply_rounded(4, w, rows, first, tile, true);
        else if (i == top) multiply_rounded(ROUNDED_ROWS, w, rows, first, tile, true);
        else multiply_rounded(ROUNDED_ROWS, w, rows, first, tile, false);
        EACH_PANEL if ((first + panel) * LANES < w->n_out) finish_rows(d, w, tile[panel], i, height, (first + panel) * LANES);
    }
}

// False if there was no memory for the rounded inputs.
static int dense_rounded(const Dense *d, const Weights *w, int n_threads) {
    long n_panels = parts(w->n_out, LANES), n_rows = d->n_rows, size = row_bytes(w);
    long height = parts(TASK_BYTES, size * ROUNDED_ROWS) * ROUNDED_ROWS;
    char *x = malloc(n_rows * size);
    if (!x) return false;
#pragma omp parallel for num_threads(n_threads) if (n_rows * w->depth > WORTH_THREADS)
    for (long i = 0; i < n_rows; i++)
        (w->format == INT8 ? round_to_integers : round_to_halves)(d->x + i * d->x_stride, w->depth, x + i * size);

    if (n_rows < ROUNDED_ROWS) {  // reading the weights is all the work, and goes fastest in long runs
#pragma omp parallel for num_threads(n_threads) if (w->n_out * w->depth > WORTH_THREADS)
        for (long panel = 0; panel < n_panels; panel += TILE_PANELS) multiply_panels(d, w, x, 0, n_rows, panel);
    } else {
#pragma omp parallel for collapse(2) schedule(dynamic, TASK_PANELS) num_threads(n_threads)
        for (long top = 0; top < n_rows; top += height)
            for (long panel = 0; panel < n_panels; panel += TILE_PANELS)
                multiply_panels(d, w, x, top, min(top + height, n_rows), panel);
    }
    free(x);
    return true;
}
