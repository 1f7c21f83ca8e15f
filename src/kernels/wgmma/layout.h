// What the host and Hopper's kernels for wide heads agree on.
//
// A row of 512 results is too much for one warpgroup's registers. So two share a tile of 64 rows,
// and each sums one half of the columns. Q and K may have a tail of 64 more columns: operand kTail.
//
// Halves of a block of keys or values pass through four slots, each filled by a producer warp of
// its own. Where V is the first columns of K, those are two stages. Otherwise K has two slots and V
// two.
#pragma once

#include "kernels/blockwise/layout.h"
#include "kernels/tile/pipeline.h"

namespace oneflash::wgmma {

inline constexpr int kHalfColumns = 256;
inline constexpr int kMainColumns = 2 * kHalfColumns;
inline constexpr int kTailColumns = 64;
inline constexpr int kSlots = 4;

template <KernelSpec kSpec>
struct WideLayout : blockwise::Shape<kSpec> {
  using S = blockwise::Shape<kSpec>;
  static_assert(kSpec.rows == 64 && kSpec.warps == 12 && kSpec.value_dim == kMainColumns);
  static constexpr bool kHasTail = kSpec.head_dim > kMainColumns;
  using RowsHalf = typename S::template Tile<kSpec.rows, kHalfColumns>;
  using RowsTail = typename S::template Tile<kSpec.rows, kTailColumns>;
  using ColumnsHalf = typename S::template Tile<kSpec.columns, kHalfColumns>;
  using ColumnsTail = typename S::template Tile<kSpec.columns, kTailColumns>;

  // Barrier           arrives                                  waits
  // slots.full        the slot's producer                      consumers
  // slots.empty       each warp of the slot's last reader      its producer
  struct Shared {
    RowsHalf rows[S::kForward ? 2 : 4];  // Q, then dO
    RowsTail rows_tail;
    ColumnsHalf columns[kSlots];
    ColumnsTail tails[2];  // each travels with a second half of K
    // What one warpgroup hands to the other: 64 bytes from each thread.
    RowsTail handed[S::kForward ? 1 : 2];
    float factors[S::kForward ? 128 : 1][2];
    bool needs_mask[kSlots];  // in the forward, of the keys in each slot
    tile::PipelineBarriers<kSlots> slots;
    blockwise::TaskSlot task;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

}  // namespace oneflash::wgmma
