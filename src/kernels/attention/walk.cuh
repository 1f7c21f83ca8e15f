// Steps through the blocks of columns that a tile of rows sees: last first, without those that the
// call's mask hides wholly, and where rows are keys, for each query head of the group.
#pragma once

#include "core/schedule.h"
#include "core/visibility.h"
#include "kernels/spec.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::attention {

template <KernelSpec kSpec>
struct Walk {
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static_assert(!kSpec.options || (kMaskTile % kSpec.rows == 0 && kMaskTile % kSpec.columns == 0));

  Range blocks;
  int32_t block;
  int32_t head;  // the query head
  int32_t last_head;
  int32_t mask_state;

  // Stands before the first block.
  OF_DEVICE static Walk over(const Problem& problem, const WorkItem& item, Range seen) {
    const Range blocks = blocks_touching(seen, kSpec.columns);
    const int32_t head = kByKeys ? item.head * problem.group : item.head;
    return {blocks, blocks.end, head, kByKeys ? head + problem.group - 1 : head,
            TileMask::kVisible};
  }

  // Returns false after the last block. The whole warp takes part.
  OF_DEVICE bool advance(const TileMask& mask, const WorkItem& item) {
    for (;;) {
      if (block <= blocks.begin) {
        if (!kByKeys || head == last_head || blocks.empty()) return false;
        ++head;
        block = blocks.end;
      }
      if (!kSpec.options || !mask.tiles.present()) {
        --block;
        return true;
      }
      const int32_t candidate = block - 1 - tile::lane();
      const int32_t row_tile = item.row / kMaskTile;
      const int32_t column_tile = candidate * kSpec.columns / kMaskTile;
      const int32_t state = candidate < blocks.begin ? TileMask::kHidden
                                                     : tile_state(mask, item.batch, head,
                                                                  kByKeys ? column_tile : row_tile,
                                                                  kByKeys ? row_tile : column_tile);
      const uint32_t shown = ptx::ballot(state != TileMask::kHidden);
      if (shown != 0) {
        block -= 1 + ptx::lowest_set_bit(shown);
        mask_state = ptx::shuffle(state, ptx::lowest_set_bit(shown));
        return true;
      }
      block -= 32;
    }
  }
};

}  // namespace oneflash::attention
