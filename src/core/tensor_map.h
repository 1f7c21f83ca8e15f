// How the host describes a tensor to Hopper's copy engine, and how a kernel addresses it.
//
// A load must give zeros past the end of a sequence, since what lies there may be NaN. For whole
// entries of a dense tensor, the map's own bounds do that. Otherwise the map is "ragged": it claims
// kRaggedRows rows, and a sequence is addressed as the last of them. The `outer` coordinate moves
// the address on to the sequence's true end, and `wrap` takes the claimed rows off again by
// overflowing the 64-bit address.
#pragma once

#include "core/portable.h"

namespace oneflash {

// The driver's opaque CUtensorMap.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// A box's coordinates, innermost first.
struct BoxOrigin {
  int32_t column;
  int32_t row;
  int32_t head;
  int32_t outer;
  int32_t wrap;

  // For a map whose boxes pack several heads, and whose second and third axes are swapped for that.
  OF_PORTABLE constexpr BoxOrigin with_heads_inside() const {
    return {column, head, row, outer, wrap};
  }
};

inline constexpr int32_t kRaggedRows = 1 << 30;
// kRaggedRows times this many bytes is a multiple of 2^64.
inline constexpr int64_t kWrapBytes = int64_t{1} << 34;

// How a kernel addresses a map. It is kept apart from that, whose alignment would pad it.
struct MapAddressing {
  int32_t entry_rows;  // ragged only: the batch stride, in rows
  bool ragged;

  // Row 0 and column 0 of the `length` rows from `start` of a batch entry.
  OF_PORTABLE constexpr BoxOrigin origin(int32_t entry, int32_t start, int32_t length,
                                         int32_t head) const {
    if (!ragged) return {0, 0, head, entry, 0};
    return {0, kRaggedRows - length, head, entry * entry_rows + start + length, kRaggedRows};
  }
};

struct MappedTensor {
  const TensorMap& map;
  const MapAddressing& addressing;
};

}  // namespace oneflash
