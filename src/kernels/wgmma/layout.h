// What the host and Hopper's kernels for wide heads agree on.
//
// A row of 512 results is too much for one warpgroup's registers. So two share a tile of 64 rows,
// and each sums one half of the columns. Q and K may have a tail of 64 more columns: operand kTail.
//
// A third warpgroup claims tiles and loads. Halves of a block of keys or values pass through four
// slots. Where V is the first columns of K, those are two stages. Otherwise K has two slots and V
// two. Where rows are keys, Q and dO take the places of K and V.
#pragma once

#include "kernels/blockwise/layout.h"
#include "kernels/tile/pipeline.h"

namespace oneflash::wgmma {

inline constexpr int kHalfColumns = 256;
inline constexpr int kMainColumns = 2 * kHalfColumns;
inline constexpr int kTailColumns = 64;
inline constexpr int kTaskSlots = 3;

struct alignas(16) ClaimedTask {
  blockwise::TaskSlot task;
  bool exists;
};

template <KernelSpec kSpec>
struct WideLayout : blockwise::Shape<kSpec> {
  using S = blockwise::Shape<kSpec>;
  static_assert(kSpec.rows == 64 && kSpec.warps == 12 && kSpec.value_dim == kMainColumns);
  static constexpr bool kHasTail = kSpec.head_dim > kMainColumns;
  // Q K^T starts with the half of K whose slot is the first to be full again. The tail travels with
  // it.
  static constexpr int kFirstHalf = S::kForward ? 0 : 1;
  static constexpr int kResidents = kSpec.dq || kSpec.dk ? 2 : 1;
  // dq and dk need K until a block ends, and again at once. Where there is room, its second half
  // has two slots.
  static constexpr bool kHasSpareSlot = kResidents == 2 && !kHasTail;
  static constexpr int kSlots = kHasSpareSlot ? 5 : 4;
  using RowsHalf = typename S::template Tile<kSpec.rows, kHalfColumns>;
  using RowsTail = typename S::template Tile<kSpec.rows, kTailColumns>;
  using ColumnsHalf = typename S::template Tile<kSpec.columns, kHalfColumns>;
  using ColumnsTail = typename S::template Tile<kSpec.columns, kTailColumns>;

  // What one warpgroup hands to the other: P in the forward, and otherwise float32 scores.
  using Handed = typename S::template Tile<kSpec.rows, kSpec.columns*(S::kForward ? 1 : 2)>;

  struct alignas(16) Stats {
    float lses[S::kByKeys ? kSpec.columns : 2];
    float deltas[S::kByKeys ? kSpec.columns : 2];
  };

  struct Tails {
    RowsTail rows_tail;
    ColumnsTail tails[2];
  };
  struct NoTails {};

  // Barrier           arrives                                  waits
  // tile.full         each producer warp                       consumers
  // tile.empty        each consumer warp                       producers
  // slots.full        the slot's producer warp                 consumers
  // slots.empty       each warp of the slot's last reader      its producer warp
  struct Shared : std::conditional_t<kHasTail, Tails, NoTails> {
    RowsHalf rows[2 * kResidents];  // Q, then dO
    ColumnsHalf columns[kSlots];
    Handed handed[S::kForward ? 1 : 2];
    float factors[S::kForward ? 128 : 1][2];
    Stats stats[kSlots];      // where columns are queries, with the halves that are summed
    bool needs_mask[kSlots];  // in the forward, of the keys in each slot
    tile::PipelineBarriers<1> tile;
    tile::PipelineBarriers<kSlots> slots;
    ClaimedTask tasks[kTaskSlots];
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

}  // namespace oneflash::wgmma
