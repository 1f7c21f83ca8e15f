// Steps through the blocks of columns that a tile of rows sees: last first, without those that the
// call's mask hides wholly, and where rows are keys, for every query head of the group.
//
// Heads change fastest, so that tiles which start together keep reading the same blocks, however
// long they are. Under a sliding window they start at different blocks, and taking one head at a
// time keeps their overlap in L2.
#pragma once

#include "core/schedule.h"
#include "core/visibility.h"
#include "kernels/spec.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::attention {

// A chunk's division would slow every tile of the kernels that take none.
template <KernelSpec kSpec>
OF_DEVICE Band band_of(const Problem& problem, const Sequence& sequence) {
  Window window = problem.window;
  if (!kSpec.has(Feature::kChunk)) window.chunk = 0;
  return {window, sequence.queries.length, sequence.keys.length};
}

template <KernelSpec kSpec>
struct Walk {
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  // With indices, columns are positions in a list, or heads, and masks act on single scores.
  static constexpr bool kIndexed = kSpec.has(Feature::kIndices);
  static constexpr bool kSkipsTiles = kSpec.has(Feature::kBlockMask) && !kIndexed;
  static constexpr bool kSkipsQuarters = kSkipsTiles && kSpec.rows <= 64 && kSpec.columns <= 64;
  static_assert(!kSkipsTiles || (kMaskTile % kSpec.rows == 0 && kMaskTile % kSpec.columns == 0));

  Range blocks;
  int32_t block;
  int32_t head;  // the query head
  int32_t first_head;
  int32_t mask_state;
  int32_t unseen_end = INT32_MAX;  // of the entries of a listed mask that may still come
  int32_t state_ahead = 0;         // of the lane's step among the 32 last read from a table
  int32_t steps_passed = 32;       // of those

  // Stands before the first block.
  OF_DEVICE static Walk over(const Problem& problem, const WorkItem& item, Range seen) {
    const Range blocks = blocks_touching(seen, kSpec.columns);
    const int32_t first_head = item.head * heads(problem);
    return {blocks, blocks.end, first_head + heads(problem) - 1, first_head, TileMask::kVisible};
  }

  // Returns false after the last block, which is the end of the walk. The whole warp takes part.
  OF_DEVICE bool advance(const Problem& problem, const WorkItem& item) {
    if constexpr (kSkipsTiles) {
      if (problem.tile_mask.is_listed()) return advance_to_listed(problem, item);
      if (problem.tile_mask.tiles.present()) return advance_to_shown(problem, item);
    }
    if (kByKeys && goes_by_heads(problem)) {
      if (block == blocks.end) head = first_head;
      if (--block >= blocks.begin) return true;
      block = blocks.end - 1;
      return !blocks.empty() && ++head != first_head + heads(problem);
    }
    const bool wraps = !kByKeys || head + 1 == first_head + heads(problem);
    head = wraps ? first_head : head + 1;
    block -= wraps ? 1 : 0;
    return block >= blocks.begin;
  }

  // Whether fewer than two steps can follow this one.
  OF_DEVICE bool nears_end(const Problem& problem) const {
    const int32_t heads_left = kByKeys ? first_head + heads(problem) - 1 - head : 0;
    const int32_t blocks_left = block - blocks.begin;
    if (kByKeys && goes_by_heads(problem)) return heads_left == 0 && blocks_left < 2;
    return blocks_left < 2 && blocks_left * heads(problem) + heads_left < 2;
  }

 private:
  // Each lane looks at one of the next 32 steps.
  OF_DEVICE bool advance_to_shown(const Problem& problem, const WorkItem& item) {
    if (!kSkipsQuarters) steps_passed = 32;  // larger blocks can afford to read, and save registers
    for (;;) {
      if (steps_passed == 32) {
        if (block < blocks.begin) return false;
        state_ahead = moved(problem, 1 + tile::lane()).state_in_table(problem, item);
        steps_passed = 0;
      }
      const uint32_t shown = ptx::ballot(state_ahead != TileMask::kHidden) >> steps_passed;
      const int32_t steps = shown != 0 ? ptx::lowest_set_bit(shown) + 1 : 32 - steps_passed;
      *this = moved(problem, steps);
      steps_passed += steps;
      mask_state = ptx::shuffle(state_ahead, steps_passed - 1);
      if (shown != 0) return true;
    }
  }

  OF_DEVICE Walk moved(const Problem& problem, int32_t steps) const {
    Walk later = *this;
    steps += kByKeys ? head - first_head : 0;
    later.block -= steps / heads(problem);
    if (kByKeys) later.head = first_head + steps % heads(problem);
    return later;
  }

  OF_DEVICE int32_t state_in_table(const Problem& problem, const WorkItem& item) const {
    if (block < blocks.begin) return TileMask::kHidden;
    const int32_t row_tile = item.row / kMaskTile;
    const int32_t column_tile = block * kSpec.columns / kMaskTile;
    const int32_t state = oneflash::state_in_table(problem.tile_mask, item.batch, head,
                                                   kByKeys ? column_tile : row_tile,
                                                   kByKeys ? row_tile : column_tile);
    return state_of_block(problem.tile_mask, state, item.row, block);
  }

  // Each lane looks at one of the next 32 entries. Heads have lists of their own, so they take
  // turns.
  OF_DEVICE bool advance_to_listed(const Problem& problem, const WorkItem& item) {
    constexpr int32_t kBlocksInTile = kMaskTile / kSpec.columns;
    const TileMask& mask = problem.tile_mask;
    if (kByKeys && block == blocks.end) head = first_head;
    for (;;) {
      const Range list = listed_entries(mask, kByKeys, item.batch, head, item.row / kMaskTile);
      unseen_end = min_of(unseen_end, list.end);
      const int32_t index = unseen_end - 1 - tile::lane();
      const TileMask::Entry entry = index >= list.begin ? mask.entries[index] : TileMask::Entry{-1};
      const int32_t first = clamp_to(entry.tile, -1, kMaxSequence / kMaskTile) * kBlocksInTile;
      const int32_t own_block = min_of(first + kBlocksInTile, block) - 1;
      const uint32_t reached = ptx::ballot(first < block);
      const int lane = reached != 0 ? ptx::lowest_set_bit(reached) : 32;
      unseen_end -= lane;
      if (reached == 0) continue;
      block = ptx::shuffle(own_block, lane);
      if (block >= blocks.begin) {
        mask_state = state_of_block(mask, checked_state(mask, ptx::shuffle(entry.state, lane)),
                                    item.row, block);
        if (mask_state != TileMask::kHidden) return true;
      } else {
        if (!kByKeys || blocks.empty() || ++head == first_head + heads(problem)) return false;
        block = blocks.end;
        unseen_end = INT32_MAX;
      }
    }
  }

  // From that of its tile.
  OF_DEVICE static int32_t state_of_block(const TileMask& mask, int32_t state, int32_t row,
                                          int32_t block) {
    if (!kSkipsQuarters || mask.quarters == nullptr || state < TileMask::kFirstPartial) {
      return state;
    }
    const int32_t row_half = row / 64 % 2;
    const int32_t column_half = block * kSpec.columns / 64 % 2;
    const int32_t quarter = kByKeys ? 2 * column_half + row_half : 2 * row_half + column_half;
    const int32_t own = mask.quarters[state - TileMask::kFirstPartial] >> 2 * quarter & 3;
    return own < TileMask::kFirstPartial ? own : state;
  }

  OF_DEVICE static bool goes_by_heads(const Problem& problem) {
    if (kSkipsTiles && problem.tile_mask.tiles.present()) return problem.tile_mask.is_listed();
    return problem.window.left < problem.keys.longest;
  }
  OF_DEVICE static int32_t heads(const Problem& problem) {
    return kByKeys && !kIndexed ? problem.group : 1;
  }
};

}  // namespace oneflash::attention
