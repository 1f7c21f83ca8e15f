// Describes tensors to Hopper's copy engine; see core/tensor_map.h.
#pragma once

#include "core/tensor_map.h"
#include "plan/shared_steps.h"

namespace oneflash::plan {

// Whether a ragged map can address an aligned tensor: its batch stride must be whole rows.
bool allows_ragged_map(const Tensor& tensor, const RowLayout& layout);

struct PlannedMap {
  TensorMap map;  // it holds a TensorMapRequest
  MapAddressing addressing;
};

// A map whose boxes are `box_rows` rows of one swizzled panel. A tensor without elements is never
// read, but needs some real address: `spare`.
PlannedMap map_tensor(const Tensor& tensor, const Extents& extents, bool ragged, int box_rows,
                      void* spare);

}  // namespace oneflash::plan
