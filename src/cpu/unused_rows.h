// Gives the rows that belong to no sequence, or are not in use, their defined values.
#pragma once

#include "cpu/kernels.h"

namespace oneflash::cpu {

// Fills such rows of a tensor that has the given layout, if the tensor is present.
void fill_unused_rows(const Kernels& kernels, int32_t batch, const RowLayout& layout,
                      const Tensor& tensor, int32_t heads, int32_t columns, float value);

}  // namespace oneflash::cpu
