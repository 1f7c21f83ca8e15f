// The order in which a GPU works through the tiles of a problem. A work item is one tile of rows of
// one head; rows are queries, or in the kernels that produce dk and dv, keys.
//
// Heads go in sections whose streamed operands fit L2 together. Within a section the tiles that
// see the most come first, so that the last items of a launch are short. A few neighbouring tiles
// of one head, a run, may go one after another: they then read the same blocks at about the same
// time.
//
// A forward may also pack several heads of a GQA group into a tile, and split a tile's keys among
// several items (split-KV), whose partial results another kernel combines.
#pragma once

#include "core/divisor.h"
#include "core/sequence.h"
#include "core/visibility.h"

namespace oneflash {

// Each 64 rows of a tile are `tokens` queries by `heads` heads of one group, heads innermost. Any
// rows left over are idle.
struct GqaPacking {
  static constexpr int32_t kUnitRows = 64;

  Divisor heads;
  int32_t tokens = kUnitRows;

  // From the tile's first. An idle row has the token of the one before it.
  struct Row {
    int32_t token;
    int32_t head;
    bool exists;
  };

  static constexpr GqaPacking of(int32_t heads) { return {Divisor(heads), kUnitRows / heads}; }

  OF_PORTABLE constexpr int32_t rows_in_use() const { return tokens * heads.value(); }
  // The tile's row that is number `n` of those in use.
  OF_PORTABLE constexpr int32_t row_in_use(int32_t n) const {
    int32_t first = 0;
    for (; n >= rows_in_use(); n -= rows_in_use()) first += kUnitRows;
    return first + n;
  }
  OF_PORTABLE constexpr Row row(int32_t unit, int32_t row) const {
    const int32_t token = heads.quotient(row);
    return {unit * tokens + min_of(token, tokens - 1), row - token * heads.value(), token < tokens};
  }
  OF_PORTABLE constexpr Row row(int32_t row) const {
    return this->row(row / kUnitRows, row % kUnitRows);
  }
};

// An item's part in its tile.
struct KeySplit {
  int32_t index = 0;
  int32_t count = 1;
  uint32_t first_partial = 0;  // the place in SplitKv::partials of split 0
  uint32_t stride = 0;         // and the way on to that of the next

  OF_PORTABLE constexpr bool is_partial() const { return count > 1; }
  OF_PORTABLE constexpr uint32_t partial() const { return first_partial + index * stride; }

  // Its share of the keys that the tile sees, in whole blocks. It may be empty.
  OF_PORTABLE constexpr Range share_of(Range seen, int32_t block_keys) const {
    if (!is_partial()) return seen;
    const Range blocks = blocks_touching(seen, block_keys);
    const auto bound = [&](uint32_t split) {
      const uint32_t passed = blocks.size() * split / static_cast<uint32_t>(count);
      return (blocks.begin + static_cast<int32_t>(passed)) * block_keys;
    };
    return {max_of(seen.begin, bound(index)), min_of(seen.end, bound(index + 1))};
  }
};

struct SplitKv {
  static constexpr int32_t kMostSplits = 128;
  static constexpr int32_t kTailFloats = 8;

  // Null if no tile is split. A partial result has, for each row of its tile, the unnormalised O
  // in the order of tile::store_row_unrounded, and then the running max and the softmax sum.
  float* partials = nullptr;
  uint32_t capacity = 0;  // of partial results

  // Where the host knows the lengths: each of the last `tiles` tiles is split `count` ways.
  uint32_t tiles = 0;
  int32_t count = 1;
  // Otherwise: a count, and then the first item of each split tile; see Schedule::times_listed.
  uint32_t* listed = nullptr;

  OF_PORTABLE static constexpr int32_t row_floats(int32_t columns) { return columns + kTailFloats; }
};

// One tile of a packed batch, or one split of it, for all heads.
struct alignas(16) TileSlot {
  int32_t index;   // the sequence's in the batch
  uint32_t first;  // its first slot
  uint32_t tiles;  // that it has
  int32_t splits;
  uint32_t first_partial;
  Sequence sequence;
};

struct Schedule {
  int32_t tile_rows;     // in tokens
  int32_t heads;         // a packed set of them counts as one
  int32_t sharing;       // how many adjacent heads stream the same operands
  int32_t section_rows;  // streamed rows that fit L2; 0 if tiles cost alike, so order is no help
  bool rows_are_keys;
  // Tiles of queries end on a multiple of this. If it is less than tile_rows, the tile that is not
  // full is the first, which under a causal mask is the cheapest; it then starts below row 0.
  int32_t row_step;
  uint32_t slots;  // tiles of all sequences; with a table, an upper bound that counts splits too

  // For packed batches, and for splits that the device decides. A kernel fills them in, longest
  // first.
  TileSlot* table;
  uint32_t* slots_in_use;

  // Persistent blocks claim their next item from here. Without it they stride.
  uint32_t* counter;

  GqaPacking packing;
  SplitKv split_kv;
  int32_t log2_run;

  OF_PORTABLE constexpr uint32_t most_items() const { return slots * heads; }
  OF_PORTABLE uint32_t items() const {
    return table != nullptr ? *slots_in_use * heads : most_items();
  }
  // These two are for a kernel that takes splits.
  OF_PORTABLE constexpr uint32_t most_split_items() const {
    return most_items() + split_kv.tiles * (split_kv.count - 1);
  }
  OF_PORTABLE uint32_t split_items() const {
    return table != nullptr ? *slots_in_use * heads : most_split_items();
  }

  // A split tile is listed once for each whole tile's worth of its partial results, so that the
  // combine's thread blocks get equal work. That is at most once for each split.
  OF_PORTABLE constexpr uint32_t times_listed(int32_t queries, int32_t splits) const {
    return ceil_div<uint32_t>(min_of(queries, tile_rows) * splits, tile_rows);
  }

  OF_PORTABLE constexpr uint32_t section_heads(uint32_t all_heads, int32_t streamed_rows) const {
    const uint32_t streams = static_cast<uint32_t>(section_rows) / max_of(streamed_rows, 1);
    return clamp_to<uint32_t>(streams, 1, all_heads / sharing) * sharing;
  }
  OF_PORTABLE constexpr bool is_one_section(uint32_t all_heads, int32_t streamed_rows) const {
    return int64_t{all_heads} * max_of(streamed_rows, 1) <= int64_t{section_rows} * sharing;
  }
};

// Leaves room above the last item for the claims that find no more work.
inline constexpr int64_t kMaxWorkItems = (int64_t{1} << 32) - (1 << 20);

struct WorkItem {
  int32_t batch;
  int32_t head;  // the tile's first
  int32_t row;   // likewise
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

// From a place in a section where heads change fastest, to the one where they change after each
// run.
OF_PORTABLE constexpr TilePlace in_runs(TilePlace place, uint32_t width, uint32_t tiles,
                                        int32_t log2_run) {
  const uint32_t last = (1U << log2_run) - 1;
  if ((place.rank | last) >= tiles) return place;
  const uint32_t passed = (place.rank & last) * width + place.head;
  return {passed >> log2_run, (place.rank & ~last) | (passed & last)};
}

// Deals out `heads` x `tiles` in sections. The short section goes first, so the last is full.
OF_PORTABLE constexpr TilePlace place_in_sections(uint32_t index, uint32_t heads, uint32_t tiles,
                                                  uint32_t section_heads, int32_t log2_run = 0) {
  uint32_t width = heads % section_heads;
  uint32_t first_head = 0;
  if (index >= width * tiles) {
    index -= width * tiles;
    const uint32_t section = index / (section_heads * tiles);
    index -= section * section_heads * tiles;
    first_head = width + section * section_heads;
    width = section_heads;
  }
  const TilePlace place = in_runs({index % width, index / width}, width, tiles, log2_run);
  return {first_head + place.head, place.rank};
}

// `index` is below schedule.items(). A kernel that packs and splits gives `split`, and counts up to
// split_items(). `kQuick` spends code on shortcuts for a table, where a multiprocessor would wait.
template <bool kQuick = false>
OF_PORTABLE WorkItem work_item(const Problem& problem, const Schedule& schedule, uint32_t index,
                               KeySplit* split = nullptr) {
  const bool by_keys = split == nullptr && schedule.rows_are_keys;
  const bool listed = schedule.table != nullptr;
  WorkItem item{};
  uint32_t heads = schedule.heads;
  int32_t rows = by_keys ? problem.keys.longest : problem.queries.longest;
  int32_t streamed = by_keys ? problem.queries.longest : problem.keys.longest;
  uint32_t tiles = 0;
  KeySplit part{0, schedule.split_kv.count};
  if (listed) {
    const TileSlot slot = schedule.table[index / heads];
    index -= slot.first * heads;
    item.batch = slot.index;
    item.sequence = slot.sequence;
    rows = by_keys ? slot.sequence.keys.length : slot.sequence.queries.length;
    streamed = by_keys ? slot.sequence.queries.length : slot.sequence.keys.length;
    tiles = slot.tiles;
    part = {0, slot.splits, slot.first_partial};
  } else {
    heads *= problem.batch;
    tiles = ceil_div<uint32_t>(rows, schedule.tile_rows);
  }
  if (split != nullptr) {
    // Split 0 of every tile, then split 1, and so on: items that run together read the same keys.
    part.stride = listed ? tiles * heads : schedule.split_kv.tiles;
    const uint32_t whole = tiles * heads - part.stride;
    if (part.is_partial() && index >= whole) {
      part.index = static_cast<int32_t>((index - whole) / part.stride);
      index -= part.index * part.stride;
      part.first_partial += index - whole;
      *split = part;
    }
  }
  const TilePlace place =
      kQuick && (tiles == 1 || schedule.is_one_section(heads, streamed))
          ? in_runs({index % heads, index / heads}, heads, tiles, schedule.log2_run)
          : place_in_sections(index, heads, tiles, schedule.section_heads(heads, streamed),
                              schedule.log2_run);
  // Under a causal mask the last queries and the first keys see the most.
  const auto passed = static_cast<int32_t>(place.rank) * schedule.tile_rows;
  item.row = by_keys ? passed : round_up(rows, schedule.row_step) - schedule.tile_rows - passed;
  item.head = static_cast<int32_t>(place.head);
  if (!kQuick || !listed) {
    item.head = static_cast<int32_t>(place.head % schedule.heads);
    item.batch += static_cast<int32_t>(place.head / schedule.heads);
    item.sequence = locate(problem, item.batch);
  }
  if (split != nullptr) item.head *= schedule.packing.heads.value();
  return item;
}

}  // namespace oneflash
