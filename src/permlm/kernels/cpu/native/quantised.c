// Tiles of the linear layer in whole numbers, as `kernels/quantisation.py` defines it.
//
// Each block of 64 inputs of each row has its own scale, so no token's result depends on another token.

#include "dense.h"

#define DEPTH_BLOCK 64
#define OUTLIER_RATIO 64
#define WEIGHT_ZERO 64  // is added to each weight, because one of the two bytes has no sign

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
    int start;  // the first value of each sum, which cancels the added WEIGHT_ZERO
    float scale;
    // A row has fewer outliers than blocks, so block n also holds its n-th one. An outlier of 0 ends that list.
    int column;
    float outlier;
} InputBlock;

INLINE Floats usual(const float *x, float limit) { return zero_where(magnitude(load(x)) > limit, load(x)); }

// Leaves the largest size in `scale`.
INLINE void find_peak(const float *restrict x, float limit, InputBlock *restrict block) {
    Floats largest = all_equal(1e-30f);
    for (int k = 0; k < DEPTH_BLOCK; k += WIDTH) largest = larger(largest, magnitude(usual(x + k, limit)));
    block->scale = largest_of(largest);
    block->outlier = 0;
}

INLINE void round_block(const float *restrict x, float limit, InputBlock *restrict block) {
    Floats totals = {0};
    float factor = 127 / block->scale;
    for (int k = 0; k < DEPTH_BLOCK; k += WIDTH) totals += put_rounded(usual(x + k, limit) * factor, block->values + k);
    block->start = -WEIGHT_ZERO * sum_of(totals);
    block->scale = block->scale / 127 + limit * 0;  // which keeps NaN
}

static void round_to_integers(const float *x, long depth, void *row) {
    InputBlock *blocks = row;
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
    // In two loops, the blocks' chains of steps overlap.
    for (long k = 0; k < depth; k += DEPTH_BLOCK) find_peak(k < whole ? x + k : rest, limit, blocks + k / DEPTH_BLOCK);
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
INLINE void multiply_integers(int n_rows, const Weights *w, const InputBlock *x, long first, Tile out, bool from_memory) {
    long n_blocks = parts(w->depth, DEPTH_BLOCK);
    for (int i = 0; i < n_rows; i++) EACH_SIDE AT_SIDE(out, i) = (Floats){0};
    for (long block = 0; block < n_blocks; block++) {
        const WeightBlock *weights = (const WeightBlock *)w->data + first * n_blocks + block;
        Ints sums[ROUNDED_ROWS][2];
        for (int i = 0; i < n_rows; i++) EACH_SIDE sums[i][side] = x[i * n_blocks + block].start + (Ints){0};
#pragma GCC unroll 2
        for (int quad = 0; quad < DEPTH_BLOCK / 4; quad++) {
            EACH_PANEL if (from_memory) __builtin_prefetch((const char *)weights[panel * n_blocks].quads[quad] + AHEAD, 0, 2);
            for (int i = 0; i < n_rows; i++) {
                Ints inputs = x[i * n_blocks + block].quads[quad] + (Ints){0};
                EACH_SIDE {
                    sums[i][side] = add_products(sums[i][side], weights[side / PARTS * n_blocks].quads[quad][side % PARTS], inputs);
                    KEEP_IN_REGISTER(sums[i][side]);
                }
            }
        }
        for (int i = 0; i < n_rows; i++) {
            EACH_SIDE {
                Floats scales = weights[side / PARTS * n_blocks].scales.part[side % PARTS] * x[i * n_blocks + block].scale;
                AT_SIDE(out, i) += __builtin_convertvector(sums[i][side], Floats) * scales;
            }
        }
    }
    for (int i = 0; i < n_rows; i++) EACH_PANEL add_outliers(w, x + i * n_blocks, n_blocks, first + panel, out[panel] + i);
}
