// Tiles of the linear layer in whole numbers. The weights are rounded as in `kernels/quantisation.py`.
//
// Each block of 64 inputs of each row has its own scale. One scale for a whole tensor would let a later token change how
// an earlier one is rounded, which leaks targets and ties a result to its batch.
//
// Pretrained models have a few huge inputs, which would leave no levels for the rest of their block. As in LLM.int8()
// (Dettmers et al. 2022), those outliers are multiplied in float32. Here they are found in each token separately.

#include "dense.h"

#define DEPTH_BLOCK 64
#define OUTLIER_RATIO 16  // an outlier is this many times the mean size of its row's inputs
#define INPUT_LEVELS 63   // AVX2 adds two products in 16 bits, which two full bytes would overflow
#define WEIGHT_ZERO 128   // is added to each weight, because one of the two bytes has no sign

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
} InputBlock;

// A rounded row is its blocks, and then a list of these that ends with a value of 0.
typedef struct {
    int column;
    float value;
} Outlier;

INLINE long integer_row_bytes(long depth) {
    return parts(depth, DEPTH_BLOCK) * sizeof(InputBlock) + (depth / OUTLIER_RATIO + 2) * sizeof(Outlier);
}

INLINE Floats usual(const float *x, float limit) { return zero_where(magnitude(load(x)) > limit, load(x)); }

// Leaves the largest usual size in `scale`, and lists the others from `next` on. Gives the list's new end.
INLINE Outlier *find_peak(const float *restrict x, long column, float limit, InputBlock *restrict block, Outlier *next) {
    Floats largest = all_equal(1e-30f);
    uint64_t outliers = 0;
    for (int k = 0; k < DEPTH_BLOCK; k += WIDTH) {
        largest = larger(largest, magnitude(usual(x + k, limit)));
        outliers |= lanes_above(magnitude(load(x + k)), limit) << k;
    }
    block->scale = largest_of(largest);
    for (; outliers; outliers &= outliers - 1) *next++ = (Outlier){column + __builtin_ctzll(outliers), x[__builtin_ctzll(outliers)]};
    return next;
}

INLINE void round_block(const float *restrict x, float limit, InputBlock *restrict block) {
    Floats totals = {0};
    float factor = INPUT_LEVELS / block->scale;
    for (int k = 0; k < DEPTH_BLOCK; k += WIDTH) totals += put_rounded(usual(x + k, limit) * factor, block->values + k);
    block->start = -WEIGHT_ZERO * sum_of(totals);
    block->scale = block->scale / INPUT_LEVELS + limit * 0;  // which keeps NaN
}

static void round_to_integers(const float *x, long depth, void *row) {
    InputBlock *blocks = row;
    Outlier *next = (Outlier *)(blocks + parts(depth, DEPTH_BLOCK));
    Floats totals[4] = {0};
    long whole = depth / DEPTH_BLOCK * DEPTH_BLOCK;
    float rest[DEPTH_BLOCK] = {0};
    memcpy(rest, x + whole, (depth - whole) * sizeof(float));
    for (long k = 0; k < depth; k += 4 * WIDTH)
        for (int i = 0; i < 4; i++) totals[i] += magnitude(load((k < whole ? x + k : rest + k - whole) + i * WIDTH));
    // The floor keeps a mean that underflows from making every input an outlier, for which the list has no room.
    float limit = sum_of((totals[0] + totals[1]) + (totals[2] + totals[3])) / depth * OUTLIER_RATIO + 1e-30f;
    // In two loops, the blocks' chains of steps overlap.
    for (long k = 0; k < depth; k += DEPTH_BLOCK) next = find_peak(k < whole ? x + k : rest, k, limit, blocks + k / DEPTH_BLOCK, next);
    for (long k = 0; k < depth; k += DEPTH_BLOCK) round_block(k < whole ? x + k : rest, limit, blocks + k / DEPTH_BLOCK);
    next->value = 0;
}

INLINE void add_outliers(const WeightBlock *panels, long n_blocks, const Outlier *outlier, Tile out, int row) {
    for (; outlier->value; outlier++) {
        unsigned column = outlier->column;
        EACH_SIDE {
            const WeightBlock *block = panels + side / PARTS * n_blocks + column / DEPTH_BLOCK;
            Ints levels = (block->quads[column % DEPTH_BLOCK / 4][side % PARTS] >> (int)(column % 4 * 8) & 255) - WEIGHT_ZERO;
            AT_SIDE(out, row) += __builtin_convertvector(levels, Floats) * (block->scales.part[side % PARTS] * outlier->value);
        }
    }
}

#define ROW(i) ((const InputBlock *)(x + (i) * row_bytes))

// `n_rows` is a constant at each call, so that the sums stay in registers.
INLINE void multiply_integers(int n_rows, const Weights *w, const char *x, long first, Tile out, bool from_memory) {
    long n_blocks = parts(w->depth, DEPTH_BLOCK), row_bytes = integer_row_bytes(w->depth);
    const WeightBlock *panels = (const WeightBlock *)w->data + first * n_blocks;
    for (int i = 0; i < n_rows; i++) EACH_SIDE AT_SIDE(out, i) = (Floats){0};
    for (long block = 0; block < n_blocks; block++) {
        const WeightBlock *weights = panels + block;
        Ints sums[ROUNDED_ROWS][2];
        for (int i = 0; i < n_rows; i++) EACH_SIDE sums[i][side] = ROW(i)[block].start + (Ints){0};
#pragma GCC unroll 2
        for (int quad = 0; quad < DEPTH_BLOCK / 4; quad++) {
            EACH_PANEL if (from_memory) __builtin_prefetch((const char *)weights[panel * n_blocks].quads[quad] + AHEAD, 0, 2);
            for (int i = 0; i < n_rows; i++) {
                Ints inputs = ROW(i)[block].quads[quad] + (Ints){0};
                EACH_SIDE {
                    sums[i][side] = add_products(sums[i][side], weights[side / PARTS * n_blocks].quads[quad][side % PARTS], inputs);
                    KEEP_IN_REGISTER(sums[i][side]);
                }
            }
        }
        for (int i = 0; i < n_rows; i++) {
            EACH_SIDE {
                Floats scales = weights[side / PARTS * n_blocks].scales.part[side % PARTS] * ROW(i)[block].scale;
                AT_SIDE(out, i) += __builtin_convertvector(sums[i][side], Floats) * scales;
            }
        }
    }
    for (int i = 0; i < n_rows; i++) add_outliers(panels, n_blocks, (const Outlier *)(ROW(i) + n_blocks), out, i);
}
