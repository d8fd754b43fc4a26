// Tiles of the linear layer in bfloat16. Inputs and weights are both rounded to it, and the sums are float32.
//
// The matrix is [n_out / 16][depth / 2] lines, whose lanes hold two neighbouring weights of one output. One instruction
// multiplies such pairs where the processor has it. Elsewhere the weights are widened as they are read.

#include "dense.h"

INLINE bool takes_pairs(void) { return WIDTH == 16 && __builtin_cpu_supports("avx512bf16"); }

INLINE long half_row_bytes(long depth) { return parts(depth, 2) * (takes_pairs() ? 4 : 8); }

// The nearest bfloat16, in the upper 16 bits. Ties go to the even one.
INLINE uint32_t nearest_half(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

static void round_to_halves(const float *restrict x, long depth, void *restrict row) {
    memset((char *)row + half_row_bytes(depth) - 4, 0, 4);  // an odd row ends in 0
    if (takes_pairs())
        for (long k = 0; k < depth; k++) ((uint16_t *)row)[k] = nearest_half(x[k]) >> 16;
    else
        for (long k = 0; k < depth; k++) ((uint32_t *)row)[k] = nearest_half(x[k]);
}

// All but the operands are constants at each call, so that the sums stay in registers.
INLINE void multiply_halves(int n_rows, const void *x, const Line *w, long n_pairs, Tile out, bool from_memory,
                            bool in_pairs) {
    Floats sums[ROUNDED_ROWS][2] = {0};
    for (long k = 0; k < n_pairs; k++) {
        Bits weights[2];
        EACH_SIDE weights[side] = (Bits)w[side / PARTS * n_pairs + k].part[side % PARTS];
        EACH_PANEL if (from_memory) __builtin_prefetch((const char *)(w + panel * n_pairs + k) + AHEAD, 0, 2);
        for (int i = 0; i < n_rows && in_pairs; i++) {
            Bits inputs = ((const uint32_t *)x)[i * n_pairs + k] + (Bits){0};
            EACH_SIDE sums[i][side] = add_pair_products(sums[i][side], weights[side], inputs);
        }
        for (int odd = 0; odd < 2 && !in_pairs; odd++) {
            for (int i = 0; i < n_rows; i++) {
                float input = ((const float *)x)[2 * (i * n_pairs + k) + odd];
                EACH_SIDE sums[i][side] += input * (Floats)(odd ? weights[side] & 0xffff0000 : weights[side] << 16);
            }
        }
    }
    for (int i = 0; i < n_rows; i++) EACH_SIDE AT_SIDE(out, i) = sums[i][side];
}
