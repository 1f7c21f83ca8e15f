// `work_item` for a batch whose lengths the host knows, with all its divisions prepared. One warp
// takes longer over the general one than Hopper takes over a short tile.
#pragma once

#include "core/schedule.h"

namespace oneflash {

class DenseOrder {
 public:
  // The problem has no index arrays, and appends nothing.
  static DenseOrder of(const Problem& problem, const Schedule& schedule) {
    DenseOrder order;
    if (schedule.most_items() == 0 || schedule.most_split_items() > INT32_MAX) return order;
    const bool by_keys = schedule.rows_are_keys;
    const int32_t rows = by_keys ? problem.keys.longest : problem.queries.longest;
    const int32_t tiles = ceil_div(rows, schedule.tile_rows);
    const int32_t heads = schedule.heads * problem.batch;
    const auto width = static_cast<int32_t>(
        schedule.section_heads(heads, by_keys ? problem.queries.longest : problem.keys.longest));
    order.exists_ = true;
    order.sequence_ = locate(problem, 0);
    order.whole_items_ = tiles * heads - static_cast<int32_t>(schedule.split_kv.tiles);
    order.split_tiles_ = Divisor(max_of(static_cast<int32_t>(schedule.split_kv.tiles), 1));
    order.short_items_ = heads % width * tiles;
    order.short_width_ = Divisor(max_of(heads % width, 1));
    order.width_ = Divisor(width);
    order.tiles_ = Divisor(tiles);
    order.heads_ = Divisor(schedule.heads);
    order.first_row_ = by_keys ? 0 : round_up(rows, schedule.row_step) - schedule.tile_rows;
    order.row_step_ = by_keys ? schedule.tile_rows : -schedule.tile_rows;
    return order;
  }

  // As `work_item`, which it calls where there is no dense order.
  OF_PORTABLE WorkItem item(const Problem& problem, const Schedule& schedule, uint32_t number,
                            KeySplit* split = nullptr) const {
    if (OF_RARELY(!exists_)) return work_item<true>(problem, schedule, number, split);
    auto index = static_cast<int32_t>(number);
    if (split != nullptr && index >= whole_items_) {
      const int32_t part = split_tiles_.quotient(index - whole_items_);
      index -= part * split_tiles_.value();
      *split = {part, schedule.split_kv.count, static_cast<uint32_t>(index - whole_items_),
                schedule.split_kv.tiles};
    }
    int32_t rank = short_width_.quotient(index);
    int32_t head = short_width_.remainder(index);
    int32_t width = short_width_.value();
    int32_t first_head = 0;
    if (index >= short_items_) {
      const int32_t turn = width_.quotient(index - short_items_);
      rank = tiles_.remainder(turn);
      head = width_.remainder(index - short_items_);
      width = width_.value();
      first_head = tiles_.quotient(short_items_) + tiles_.quotient(turn) * width;
    }
    const TilePlace place = in_runs({static_cast<uint32_t>(head), static_cast<uint32_t>(rank)},
                                    width, tiles_.value(), schedule.log2_run);
    rank = static_cast<int32_t>(place.rank);
    head = first_head + static_cast<int32_t>(place.head);
    WorkItem item{heads_.quotient(head), heads_.remainder(head), first_row_ + rank * row_step_,
                  sequence_};
    if (split != nullptr) item.head *= schedule.packing.heads.value();
    item.sequence.queries.entry = item.sequence.keys.entry = item.batch;
    return item;
  }

 private:
  bool exists_ = false;
  Sequence sequence_{};
  int32_t whole_items_ = 0;  // before those that are split
  Divisor split_tiles_;
  int32_t short_items_ = 0;  // of the section that is not full
  Divisor short_width_;      // its heads
  Divisor width_;
  Divisor tiles_;
  Divisor heads_;  // of a sequence
  int32_t first_row_ = 0;
  int32_t row_step_ = 0;
};

}  // namespace oneflash
