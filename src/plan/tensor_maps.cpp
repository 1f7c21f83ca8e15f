#include "plan/tensor_maps.h"

#include <cstring>
#include <utility>

#include "kernels/tile/swizzle.h"

namespace oneflash::plan {
namespace {

// Where each entry has one row, the entries themselves serve as rows.
int64_t ragged_row_stride(const Tensor& tensor) {
  return tensor.row_stride != 0 ? tensor.row_stride : tensor.batch_stride;
}

int64_t entry_rows(const Tensor& tensor) {
  return tensor.batch_stride == 0 ? 0 : tensor.batch_stride / ragged_row_stride(tensor);
}

}  // namespace

bool allows_ragged_map(const Tensor& tensor, const RowLayout& layout) {
  const int64_t stride = ragged_row_stride(tensor);
  if (tensor.row_stride == 0 && layout.rows > 1) return stride == 0;
  return stride * bytes_of(tensor.dtype) < kWrapBytes &&
         entry_rows(tensor) * stride == tensor.batch_stride &&
         entry_rows(tensor) * (layout.entries - 1) + layout.rows <= INT32_MAX;
}

PlannedMap map_tensor(const Tensor& tensor, const Extents& extents, bool ragged, Box box,
                      void* spare) {
  const bool empty = extents.vectors() == 0;
  const auto element_bytes = static_cast<uint64_t>(bytes_of(tensor.dtype));
  const auto bytes = [&](int64_t stride) { return empty ? 0 : stride * element_bytes; };
  const auto extent = [](int32_t value) { return static_cast<uint64_t>(value); };

  PlannedMap mapped{};
  mapped.addressing.ragged = ragged || empty;
  TensorMapRequest request{
      empty ? spare : tensor.data,
      {extent(extents.columns), extent(extents.rows), extent(extents.heads),
       extent(extents.entries), 1},
      {bytes(tensor.row_stride), bytes(tensor.head_stride), bytes(tensor.batch_stride), 0},
      {static_cast<uint32_t>(tile::kPanelWidth / element_bytes), static_cast<uint32_t>(box.rows), 1,
       1, 1},
      static_cast<uint32_t>(element_bytes)};
  if (mapped.addressing.ragged) {
    mapped.addressing.entry_rows = empty ? 0 : static_cast<int32_t>(entry_rows(tensor));
    request.extents[1] = kRaggedRows;
    request.extents[3] = request.extents[4] = uint64_t{1} << 31;
    request.stride_bytes[0] = request.stride_bytes[2] = bytes(ragged_row_stride(tensor));
    request.stride_bytes[3] = kWrapBytes - request.stride_bytes[0];
  }
  if (box.heads != 0) {
    request.box[2] = box.heads;
    std::swap(request.box[1], request.box[2]);
    std::swap(request.extents[1], request.extents[2]);
    std::swap(request.stride_bytes[0], request.stride_bytes[1]);
  }
  std::memcpy(&mapped.map, &request, sizeof request);
  return mapped;
}

}  // namespace oneflash::plan
