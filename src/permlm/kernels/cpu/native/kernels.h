// All the kernels, as one unit that is compiled once for each width of vectors.

// clang-format off
#include "attention.c"
#include "attention_backward.c"
#include "quantised.c"
#include "dense.c"
#include "norm.c"
#include "layer.c"

int has_bf16(void) { return __builtin_cpu_supports("avx512bf16") != 0; }
