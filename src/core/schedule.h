// The order in which a GPU works through the tiles of a problem. A work item is one tile of rows of
// one head; rows are queries, or in the kernels that produce dk and dv, keys.
//
// Heads go in sections whose streamed operands fit L2 together. Within a section the tiles that
// see the most come first, so that the last items of a launch are short.
#pragma once

#include "core/sequence.h"

namespace oneflash {

// One tile of a packed batch, for all heads.
struct alignas(16) TileSlot {
  int32_t sequence;
  uint32_t first;    // the sequence's first slot
  int32_t rows;      // its length on the side that is tiled
  int32_t streamed;  // and on the other
};

struct Schedule {
  int32_t tile_rows;
  int32_t heads;
  int32_t sharing;       // how many adjacent heads stream the same operands
  int32_t section_rows;  // streamed rows that fit L2; 0 if tiles cost alike, so order is no help
  bool rows_are_keys;
  // Tiles of queries end on a multiple of this. If it is less than tile_rows, the tile that is not
  // full is the first, which under a causal mask is the cheapest; it then starts below row 0.
  int32_t row_step;
  uint32_t slots;  // tiles of all sequences; for a packed batch, an upper bound

  // Packed batches only. A kernel fills them in, longest sequence first.
  TileSlot* table;
  uint32_t* slots_in_use;

  // Persistent blocks claim their next item from here. Without it they stride.
  uint32_t* counter;

  OF_PORTABLE constexpr uint32_t most_items() const { return slots * heads; }
  OF_PORTABLE uint32_t items() const {
    return table != nullptr ? *slots_in_use * heads : most_items();
  }

  OF_PORTABLE constexpr uint32_t section_heads(uint32_t all_heads, int32_t streamed_rows) const {
    const uint32_t streams = static_cast<uint32_t>(section_rows) / max_of(streamed_rows, 1);
    return clamp_to<uint32_t>(streams, 1, all_heads / sharing) * sharing;
  }
};

// Leaves room above the last item for the claims that find no more work.
inline constexpr int64_t kMaxWorkItems = (int64_t{1} << 32) - (1 << 20);

struct WorkItem {
  int32_t batch;
  int32_t head;
  int32_t row;  // the tile's first
  Sequence sequence;

  OF_PORTABLE constexpr const SequenceSpan& rows(bool rows_are_keys) const {
    return rows_are_keys ? sequence.keys : sequence.queries;
  }
  // The rows of an invalid sequence are filled in by another kernel.
  OF_PORTABLE constexpr bool has_work(bool rows_are_keys) const {
    return sequence.valid() && max_of(row, 0) < rows(rows_are_keys).length;
  }
};

struct TilePlace {
  uint32_t head;
  uint32_t rank;  // 0 for the tile that should go first
};

// Deals out `heads` x `tiles` in sections. The short section goes first, so the last is full.
OF_PORTABLE constexpr TilePlace place_in_sections(uint32_t index, uint32_t heads, uint32_t tiles,
                                                  uint32_t section_heads) {
  uint32_t width = heads % section_heads;
  uint32_t first_head = 0;
  if (index >= width * tiles) {
    index -= width * tiles;
    const uint32_t section = index / (section_heads * tiles);
    index -= section * section_heads * tiles;
    first_head = width + section * section_heads;
    width = section_heads;
  }
  return {first_head + index % width, index / width};
}

// `index` is below schedule.items().
OF_PORTABLE WorkItem work_item(const Problem& problem, const Schedule& schedule, uint32_t index) {
  const bool by_keys = schedule.rows_are_keys;
  const bool packed = schedule.table != nullptr;
  WorkItem item{};
  uint32_t heads = schedule.heads;
  int32_t rows = by_keys ? problem.keys.longest : problem.queries.longest;
  int32_t streamed = by_keys ? problem.queries.longest : problem.keys.longest;
  if (packed) {
    const TileSlot slot = schedule.table[index / heads];
    index -= slot.first * heads;
    item.batch = slot.sequence;
    rows = slot.rows;
    streamed = slot.streamed;
  } else {
    heads *= problem.batch;
  }
  const auto tiles = ceil_div<uint32_t>(rows, schedule.tile_rows);
  const TilePlace place =
      place_in_sections(index, heads, tiles, schedule.section_heads(heads, streamed));
  // Under a causal mask the last queries and the first keys see the most.
  const auto passed = static_cast<int32_t>(place.rank) * schedule.tile_rows;
  item.row = by_keys ? passed : round_up(rows, schedule.row_step) - schedule.tile_rows - passed;
  item.head = static_cast<int32_t>(place.head % schedule.heads);
  item.batch += static_cast<int32_t>(place.head / schedule.heads);
  item.sequence = locate(problem, item.batch);
  return item;
}

}  // namespace oneflash
