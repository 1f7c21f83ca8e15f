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

// Of one swizzled panel. With `heads`, it packs so many for each row: see with_heads_inside.
struct Box {
  int32_t rows;
  int32_t heads = 0;
};

// A tensor without elements is never
// read, but needs some real address: `spare`.
PlannedMap map_tensor(const Tensor& tensor, const Extents& extents, bool ragged, Box box,
                      void* spare);

}  // namespace oneflash::plan
