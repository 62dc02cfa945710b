// Precompiled for the kernels that need nothing of ATen. With Inductor's own header, the compiler
// would spend most of each build on templates that they never use.
#ifndef NZPASS_PLAIN
#define NZPASS_PLAIN

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <tuple>
#include <vector>

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#endif

namespace at {
struct BFloat16;
}

#endif
