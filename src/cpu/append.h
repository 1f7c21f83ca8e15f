// Writing new keys and values into a cache, and rotary position embedding.
#pragma once

#include "cpu/kernels.h"

namespace oneflash::cpu {

void append_to_cache(const Problem& problem, const Kernels& kernels, int32_t most_threads);

void rotate(const Append& append, const Kernels& kernels, int64_t position, float* features);

}  // namespace oneflash::cpu
