// A linear layer's operands, and the last step of its product: the bias, the activation and the gate.

#pragma once

#include "activation.h"
#include "panel.h"

enum { FLOAT32, BFLOAT16, INT8 };

typedef struct {
    const void *data;   // [n_out][depth], or as in halves.c or quantised.c. NULL where a layer has no such matrix
    const float *bias;  // may be NULL
    long n_out, depth, format;
} Weights;

typedef struct {
    const float *x;
    float *out;
    long x_stride, out_stride, n_rows, activation;
    long gates;  // whether the result multiplies what `out` holds
} Dense;

// A tile of a rounded product is two vectors wide: one panel with AVX2, and two with AVX-512. So a rounded matrix has an
// even number of panels.
#define ROUNDED_ROWS (WIDTH == 8 ? 4 : 8)
#define TILE_PANELS (2 / PARTS)
#define EACH_SIDE for (int side = 0; side < 2; side++)
#define EACH_PANEL for (int panel = 0; panel < TILE_PANELS; panel++)
#define AT_SIDE(tile, row) tile[side / PARTS][row].part[side % PARTS]
typedef Line Tile[TILE_PANELS][ROUNDED_ROWS];

// A tile has rows of x down its lines and outputs along its lanes; if `swapped`, the other way round.
INLINE void finish(const Dense *d, const Weights *w, Line *tile, bool swapped, long row, long n_rows, long column,
                   long n_columns) {
    Line bias = {0};
    if (w->bias) memcpy(&bias, w->bias + column, n_columns * sizeof(float));
    for (long i = 0; i < (swapped ? n_columns : n_rows); i++) {
        EACH_PART {
            Floats sums = swapped ? tile[i].part[part] + bias.lane[i] : tile[i].part[part] + bias.part[part];
            tile[i].part[part] = activated(d->activation, sums);
        }
    }
    for (long i = 0; i < n_rows; i++) {
        float *restrict out = d->out + (row + i) * d->out_stride + column;
        if (d->gates)
#pragma omp simd
            for (long j = 0; j < n_columns; j++) out[j] *= swapped ? tile[j].lane[i] : tile[i].lane[j];
        else
#pragma omp simd
            for (long j = 0; j < n_columns; j++) out[j] = swapped ? tile[j].lane[i] : tile[i].lane[j];
    }
}

// The constant makes vector code of the usual case.
INLINE void finish_rows(const Dense *d, const Weights *w, Line *tile, long row, long n_rows, long column) {
    if (column + LANES <= w->n_out) finish(d, w, tile, false, row, n_rows, column, LANES);
    else finish(d, w, tile, false, row, n_rows, column, w->n_out - column);
}
