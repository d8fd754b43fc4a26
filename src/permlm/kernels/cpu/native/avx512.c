#define WIDTH 16
#include "kernels.h"
