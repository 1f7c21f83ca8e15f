// A matrix in shared memory as TMA writes it and wgmma reads it: panels 128 bytes wide, one after
// another, with the 16-byte pieces of each row permuted so that columns spread over the banks.
// A last panel that the matrix does not fill is padded.
#pragma once

#include "core/portable.h"

namespace oneflash::tile {

inline constexpr int kPanelWidth = 128;  // bytes

template <int kRowCount, int kRowBytes>
struct alignas(1024) SwizzledTile {
  static_assert(kRowCount % 8 == 0 && kRowBytes % 32 == 0);
  static constexpr int kRows = kRowCount;
  static constexpr int kPanels = ceil_div(kRowBytes, kPanelWidth);
  static constexpr int kPanelBytes = kRows * kPanelWidth;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static constexpr int kRowSteps = kRowBytes / 32;  // tensor-core steps along a row

  unsigned char bytes[kBytes];

  OF_PORTABLE static constexpr uint32_t offset(int row, int byte) {
    return byte / kPanelWidth * kPanelBytes + row * kPanelWidth +
           (byte % kPanelWidth ^ row % 8 * 16);
  }

  // The wgmma descriptors of the tile at `address`, for step `step` of a product that sums...

  // ...along the rows, 32 bytes a step: Q and K in Q K^T.
  OF_PORTABLE static constexpr uint64_t along_rows(uint32_t address, int step) {
    return descriptor(address, step / 4 * kPanelBytes + step % 4 * 32, 16);
  }

  // ...down the columns, 16 rows a step: V in P V. The operand needs its transpose flag.
  OF_PORTABLE static constexpr uint64_t down_columns(uint32_t address, int step) {
    return descriptor(address, step * 16 * kPanelWidth, kPanelBytes);
  }

 private:
  OF_PORTABLE static constexpr uint64_t descriptor(uint32_t address, uint32_t start,
                                                   uint32_t leading_bytes) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRowStride = uint64_t{8 * kPanelWidth / 16} << 32;
    return kSwizzle128 | kEightRowStride |
           (address / 16 + (start / 16 + (leading_bytes / 16 << 16)));
  }
};

}  // namespace oneflash::tile
