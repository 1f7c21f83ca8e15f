#include "cuda/tensor_maps.h"

#include "kernels/tile/swizzle.h"

namespace oneflash::cuda {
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

MappedTensor map_tensor(const Tensor& tensor, const Extents& extents, bool ragged, int box_rows,
                        void* spare) {
  const bool empty = extents.vectors() == 0;
  const auto element_bytes = static_cast<uint64_t>(bytes_of(tensor.dtype));
  const auto bytes = [&](int64_t stride) { return empty ? 0 : stride * element_bytes; };
  const auto extent = [](int32_t value) { return static_cast<uint64_t>(value); };

  MappedTensor mapped{};
  mapped.ragged = ragged || empty;
  uint64_t sizes[5] = {extent(extents.columns), extent(extents.rows), extent(extents.heads),
                       extent(extents.entries), 1};
  uint64_t strides[4] = {bytes(tensor.row_stride), bytes(tensor.head_stride),
                         bytes(tensor.batch_stride), 0};
  if (mapped.ragged) {
    mapped.entry_rows = empty ? 0 : static_cast<int32_t>(entry_rows(tensor));
    sizes[1] = kRaggedRows;
    sizes[3] = sizes[4] = uint64_t{1} << 31;
    strides[0] = strides[2] = bytes(ragged_row_stride(tensor));
    strides[3] = kWrapBytes - strides[0];
  }
  const uint32_t box[5] = {static_cast<uint32_t>(tile::kPanelWidth / element_bytes),
                           static_cast<uint32_t>(box_rows), 1, 1, 1};
  const uint32_t steps[5] = {1, 1, 1, 1, 1};
  check(driver().cuTensorMapEncodeTiled(&mapped.map, element_bytes == 1 ? kMapUint8 : kMapUint16, 5,
                                        empty ? spare : tensor.data, sizes, strides, box, steps,
                                        kMapNoInterleave, kMapSwizzle128, kMapPromote128,
                                        kMapFillZeros),
        "describing a tensor to the copy engine");
  return mapped;
}

}  // namespace oneflash::cuda
