// All the kernels, as one unit that is compiled once for each width of vectors.

// clang-format off
#include "attention.c"
#include "attention_backward.c"
#include "rounded.c"
#include "dense.c"
#include "norm.c"
#include "layer.c"

#include <cpuid.h>

int has_bf16(void) { return __builtin_cpu_supports("avx512bf16") != 0; }

int has_matrix_unit(void) {  // Intel's AMX, for bfloat16
    static int found = -1;     // asked once, because a virtual machine is slow to answer
    unsigned a, b, c, d;
    if (found < 0) found = __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 22 & 1;
    return found;
}
