// The linear layer in whole numbers, as `kernels/quantisation.py` defines it.
//
// Each block of 64 inputs of each row has its own scale, so no token's result depends on another token.

#include "dense.h"

#define DEPTH_BLOCK 64
#define OUTLIER_RATIO 64
#define WEIGHT_ZERO 64                       // is added to each weight, because one of the two bytes has no sign
#define INTEGER_ROWS (WIDTH == 8 ? 4 : 8)    // of a tile: eight vectors of sums
#define TASK_BYTES (96 << 10)                // of rounded inputs, which stay in a core's own cache
#define TASK_PANELS 8

// 16 outputs' weights for one block. The matrix is [n_out / 16][depth / 64] of these.
typedef struct {
    Ints quads[DEPTH_BLOCK / 4][PARTS];  // a lane holds four neighbouring weights of one output
    Line scales;
} WeightBlock;

typedef struct {
    union {
        int8_t values[DEPTH_BLOCK];
        int quads[DEPTH_BLOCK / 4];
    };
    int start;  // of a sum, which takes WEIGHT_ZERO out again
    float scale;
    // A row has fewer outliers than blocks, so block n also holds its n-th one. An outlier of 0 ends that list.
    int column;
    float outlier;
} InputBlock;

INLINE void round_block(const float *restrict x, float limit, InputBlock *restrict block) {
    float usual[DEPTH_BLOCK];
    Floats largest = {0};
    for (int k = 0; k < DEPTH_BLOCK; k += WIDTH) {
        *(Floats *)(usual + k) = zero_where(magnitude(load(x + k)) > limit, load(x + k));
        largest = larger(largest, magnitude(load(usual + k)));
    }
    float peak = fmaxf(largest_of(largest), 1e-30f), factor = 127 / peak;
    int total = 0;
#pragma omp simd reduction(+ : total)
    for (int k = 0; k < DEPTH_BLOCK; k++) total += block->values[k] = (int)__builtin_rintf(usual[k] * factor);
    block->start = -WEIGHT_ZERO * total;
    block->scale = peak / 127 + limit * 0;  // which keeps NaN
    block->outlier = 0;
}

static void round_row(const float *x, long depth, InputBlock *blocks) {
    Floats totals[4] = {0}, largest[4] = {0};
    long whole = depth / DEPTH_BLOCK * DEPTH_BLOCK, n_found = 0;
    float rest[DEPTH_BLOCK] = {0};
    memcpy(rest, x + whole, (depth - whole) * sizeof(float));
    for (long k = 0; k < depth; k += 4 * WIDTH) {
        for (int i = 0; i < 4; i++) {
            Floats sizes = magnitude(load((k < whole ? x + k : rest + k - whole) + i * WIDTH));
            totals[i] += sizes, largest[i] = larger(largest[i], sizes);
        }
    }
    float limit = sum_of((totals[0] + totals[1]) + (totals[2] + totals[3])) / depth * OUTLIER_RATIO;
    for (long k = 0; k < depth; k += DEPTH_BLOCK) round_block(k < whole ? x + k : rest, limit, blocks + k / DEPTH_BLOCK);
    if (!(largest_of(larger(larger(largest[0], largest[1]), larger(largest[2], largest[3]))) > limit)) return;
    for (long k = 0; k < depth && n_found < parts(depth, DEPTH_BLOCK); k++)
        if (fabsf(x[k]) > limit) blocks[n_found].column = k, blocks[n_found++].outlier = x[k];
}

INLINE void add_outliers(const Weights *w, const InputBlock *x, long n_blocks, long panel, Line *out) {
    long first = panel * LANES, n_lanes = min(LANES, w->n_out - first);
    for (long n = 0; n < n_blocks && x[n].outlier; n++) {
        const float *column = w->exact + first * w->depth + x[n].column;
        for (long lane = 0; lane < n_lanes; lane++) out->lane[lane] += x[n].outlier * column[lane * w->depth];
    }
}

// `n_rows` is a constant at each call, so that the sums stay in registers.
INLINE void multiply_integers(int n_rows, const InputBlock *x, const WeightBlock *w, long n_blocks, Line *restrict out,
                              bool from_memory) {
    memset(out, 0, n_rows * sizeof(Line));
    for (long block = 0; block < n_blocks; block++, w++, x++) {
        Ints sums[INTEGER_ROWS][PARTS];
        for (int i = 0; i < n_rows; i++) EACH_PART sums[i][part] = x[i * n_blocks].start + (Ints){0};
#pragma GCC unroll 2
        for (int quad = 0; quad < DEPTH_BLOCK / 4; quad++) {
            if (from_memory) __builtin_prefetch((const char *)w->quads[quad] + AHEAD, 0, 2);
            for (int i = 0; i < n_rows; i++) {
                Ints inputs = x[i * n_blocks].quads[quad] + (Ints){0};
                EACH_PART {
                    sums[i][part] = add_products(sums[i][part], w->quads[quad][part], inputs);
                    KEEP_IN_REGISTER(sums[i][part]);
                }
            }
        }
        for (int i = 0; i < n_rows; i++)
            EACH_PART out[i].part[part] +=
                __builtin_convertvector(sums[i][part], Floats) * (w->scales.part[part] * x[i * n_blocks].scale);
    }
}

static void multiply_panel(const Dense *d, const Weights *w, const InputBlock *x, long top, long bottom, long panel) {
    long n_blocks = parts(w->depth, DEPTH_BLOCK), height;
    const WeightBlock *blocks = (const WeightBlock *)w->data + panel * n_blocks;
    Line tile[INTEGER_ROWS];
    for (long i = top; i < bottom; i += height) {
        const InputBlock *rows = x + i * n_blocks;
        height = bottom - i >= INTEGER_ROWS ? INTEGER_ROWS : min(bottom - i, 2);
        if (height == 1) multiply_integers(1, rows, blocks, n_blocks, tile, true);
        else if (height == 2) multiply_integers(2, rows, blocks, n_blocks, tile, true);
        else if (i == top) multiply_integers(INTEGER_ROWS, rows, blocks, n_blocks, tile, true);
        else multiply_integers(INTEGER_ROWS, rows, blocks, n_blocks, tile, false);
        for (long row = 0; row < height; row++) add_outliers(w, rows + row * n_blocks, n_blocks, panel, tile + row);
        finish_rows(d, w, tile, i, height, panel * LANES);
    }
}

// False if there was no memory for the rounded inputs.
static int dense_quantised(const Dense *d, const Weights *w, int n_threads) {
    long n_blocks = parts(w->depth, DEPTH_BLOCK), n_panels = parts(w->n_out, LANES), n_rows = d->n_rows;
    long height = parts(TASK_BYTES, n_blocks * sizeof(InputBlock) * INTEGER_ROWS) * INTEGER_ROWS;
    InputBlock *x = malloc(n_rows * n_blocks * sizeof(InputBlock));
    if (!x) return false;
#pragma omp parallel for num_threads(n_threads) if (n_rows * w->depth > WORTH_THREADS)
    for (long i = 0; i < n_rows; i++) round_row(d->x + i * d->x_stride, w->depth, x + i * n_blocks);

    if (n_rows < INTEGER_ROWS) {  // reading the weights is all the work, and goes fastest in long runs
#pragma omp parallel for num_threads(n_threads) if (w->n_out * w->depth > WORTH_THREADS)
        for (long panel = 0; panel < n_panels; panel++) multiply_panel(d, w, x, 0, n_rows, panel);
    } else {
#pragma omp parallel for collapse(2) schedule(dynamic, TASK_PANELS) num_threads(n_threads)
        for (long top = 0; top < n_rows; top += height)
            for (long panel = 0; panel < n_panels; panel++) multiply_panel(d, w, x, top, min(top + height, n_rows), panel);
    }
    free(x);
    return true;
}
