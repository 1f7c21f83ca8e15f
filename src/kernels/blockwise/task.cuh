// A thread block's share of the work, and its progress through it.
#pragma once

#include "kernels/attention/indexed.cuh"
#include "kernels/attention/walk.cuh"
#include "kernels/blockwise/layout.h"

namespace oneflash::blockwise {

// The shuffle lets the compiler keep all that follows from the warp in uniform registers.
OF_DEVICE int warp_index() { return ptx::shuffle(ptx::thread_index() / 32, 0); }

template <KernelSpec kSpec>
OF_DEVICE int lane_of() {
  return kSpec.lean ? ptx::fresh_lane() : tile::lane();
}

// For short sequences, whose tiles cost alike. Heads change fastest, since they share cache lines.
OF_DEVICE WorkItem dense_item(const Params& params, int32_t tile_rows, uint32_t number) {
  const auto index = static_cast<int32_t>(number);
  const int32_t slot = params.heads.quotient(index);
  const int32_t batch = params.tiles.quotient(slot);
  const auto span = [&](int32_t rows) { return SequenceSpan{batch, 0, rows, rows, true}; };
  return {batch,
          index - slot * params.heads.value(),
          (slot - batch * params.tiles.value()) * tile_rows,
          {span(params.problem.queries.rows), span(params.problem.keys.rows)}};
}

struct Block {
  int32_t column;
  int32_t head;  // the query head
  int32_t mask_state;
};

struct Task {
  WorkItem item;
  int32_t slice;
  Band band;
  Range seen;  // the columns that any of the tile's rows see, as far as they are this split's
  const GqaPacking* packing;
  KeySplit split;

  // With indices, the item's row is the query.
  KeyList list;
  int32_t first_position;  // in the list, where rows are keys
  Range heads;             // the group's, or where rows are heads those of the tile

  template <KernelSpec kSpec>
  OF_DEVICE static Task of(const Problem& problem, const WorkItem& item, int32_t slice,
                           const GqaPacking* packing = nullptr) {
    Task task{item, slice, attention::band_of<kSpec>(problem, item.sequence), {}, packing};
    task.seen = task.seen_by<kSpec>(0, kSpec.rows);
    return task;
  }

  // Takes the launch's piece of work with that number. Returns false if it is empty.
  template <KernelSpec kSpec>
  OF_DEVICE bool claim(const Params& params, uint32_t number = ptx::block_index()) {
    if constexpr (Shape<kSpec>::kIndexed) return claim_query<kSpec>(params, number);
    if constexpr (kSpec.is_dense()) {
      *this = of<kSpec>(params.problem, dense_item(params, kSpec.rows, number), 0);
      return true;
    }
    const Schedule& schedule = params.schedule;
    const uint32_t slices = kSpec.slice != 0 ? params.slices : 1;
    const uint32_t index = params.first_item + number / slices;
    if (index >= (kSpec.split_kv ? schedule.split_items() : schedule.items())) return false;
    KeySplit part;
    *this = of<kSpec>(params.problem,
                      work_item(params.problem, schedule, index, kSpec.split_kv ? &part : nullptr),
                      static_cast<int32_t>(number % slices), &schedule.packing);
    split = part;
    seen = part.share_of(seen, kSpec.columns);
    return item.has_work(kSpec.rows_are_keys());
  }

  // A barrier must come before the copy is read.
  OF_DEVICE const Task& copied_to(TaskSlot& slot) const {
    static_assert(sizeof(Task) <= sizeof slot);
    auto& copy = reinterpret_cast<Task&>(slot);
    if (ptx::thread_index() == 0) copy = *this;
    return copy;
  }

  // Key heads change slowest, so that the keys in use fit L2 best. For the same reason, tiles of
  // keys that run together have one place in their lists; see common/sort_lists.cuh.
  template <KernelSpec kSpec>
  OF_DEVICE bool claim_query(const Params& params, uint32_t number) {
    const Problem& problem = params.problem;
    const RowLayout& layout = problem.queries;
    uint32_t rest = params.first_item + number / params.slices;
    const auto take = [&](uint32_t count) {
      const uint32_t place = rest % count;
      rest /= count;
      return static_cast<int32_t>(place);
    };
    constexpr bool kByKeys = kSpec.rows_are_keys();
    const int32_t inner = take(kByKeys ? layout.rows : params.list_tiles);
    const int32_t outer = take(kByKeys ? params.list_tiles : layout.rows);
    const int32_t token = kByKeys ? inner : outer;
    const int32_t first = (kByKeys ? outer : inner) * kSpec.rows;
    const int32_t batch = sequence_at(layout, problem.batch, take(layout.entries), token);
    const auto kv_head = static_cast<int32_t>(rest);
    const Sequence sequence = locate(problem, batch);
    const int32_t query = token - sequence.queries.start;
    if (!sequence.valid() || !Range{0, sequence.queries.length}.contains(query)) return false;
    const Range group{kv_head * problem.group + (kByKeys ? 0 : first),
                      (kv_head + 1) * problem.group};
    *this = {{batch, kByKeys ? kv_head : group.begin, query, sequence},
             static_cast<int32_t>(number % params.slices),
             {problem.window, sequence.queries.length, sequence.keys.length},
             {0, kByKeys ? problem.group : problem.index_count},
             nullptr,
             {},
             KeyList::of(problem, sequence, query, kv_head),
             first,
             group};
    return true;
  }

  // The token in its sequence, and the head, of row `row` of the tile.
  template <KernelSpec kSpec>
  OF_DEVICE GqaPacking::Row row_at(int row) const {
    if constexpr (Shape<kSpec>::kIndexed) {
      return {item.row, min_of(heads.begin + row, heads.end - 1), row < heads.size()};
    }
    const GqaPacking::Row place =
        kSpec.split_kv ? packing->row(row) : GqaPacking::Row{row, 0, true};
    const int32_t token = item.row + place.token;
    return {token, item.head + place.head,
            place.exists && token < item.rows(kSpec.rows_are_keys()).length};
  }

  // The sequence's tokens among `count` rows, from row `first` of the tile.
  template <KernelSpec kSpec>
  OF_DEVICE Range tokens_of(int first, int count) const {
    return {row_at<kSpec>(first).token, min_of(row_at<kSpec>(first + count - 1).token + 1,
                                               item.rows(kSpec.rows_are_keys()).length)};
  }

  // The columns that any of them see.
  template <KernelSpec kSpec>
  OF_DEVICE Range seen_by(int first, int count) const {
    if constexpr (Shape<kSpec>::kIndexed) {
      const int32_t rows = kSpec.rows_are_keys() ? list.count - first_position : heads.size();
      return first < rows ? seen : Range{0, 0};
    }
    const Range rows = tokens_of<kSpec>(first, count);
    return rows.empty() ? Range{0, 0} : band.seen_by_any<kSpec.rows_are_keys()>(rows);
  }

  // Of a block's scores, for the lane whose first row of the tile is `row`. The whole warp takes
  // part.
  template <KernelSpec kSpec>
  OF_DEVICE auto place_of(const Problem& problem, int row, const Block& block) const {
    constexpr bool kByKeys = kSpec.rows_are_keys();
    if constexpr (Shape<kSpec>::kIndexed) {
      const int32_t column = block.column + tile::lane_column();
      bool skips = kByKeys;
      OF_UNROLL
      for (int n = 0; n < (kByKeys ? 0 : kSpec.columns); n += 32) {
        skips |= list.key_at(block.column + n + tile::lane()) == KeyList::kSkipped;
      }
      return attention::IndexedPlace<kByKeys>{problem,
                                              list,
                                              item.batch,
                                              item.row,
                                              band.shift(),
                                              heads.begin + (kByKeys ? column : row),
                                              kByKeys ? first_position + row : column,
                                              heads.end - 1,
                                              !ptx::any(skips)};
    } else {
      const GqaPacking::Row first = row_at<kSpec>(row);
      const GqaPacking::Row second = row_at<kSpec>(row + 8);
      return attention::ScorePlace<kByKeys>{item.batch,
                                            kByKeys ? block.head : first.head,
                                            first.token,
                                            block.column,
                                            band,
                                            second.token - first.token,
                                            second.head - first.head};
    }
  }

  // What that lane's rows see by position. A list has none of the other keys.
  template <KernelSpec kSpec>
  OF_DEVICE attention::RowReach reach_of(int row) const {
    if constexpr (Shape<kSpec>::kIndexed) return {};
    const int32_t first = row_at<kSpec>(row).token;
    return attention::RowReach::of<kSpec.rows_are_keys()>(band, first,
                                                          row_at<kSpec>(row + 8).token - first);
  }
};

// The block in hand, and the one that is loaded meanwhile.
template <KernelSpec kSpec>
class Progress {
 public:
  OF_DEVICE Progress(const Problem& problem, const Task& task)
      : walk_(attention::Walk<kSpec>::over(problem, task.item, task.seen)),
        has_next_(walk_.advance(problem, task.item)) {}

  // Takes the next block in hand. Returns false if there is none.
  OF_DEVICE bool advance(const Problem& problem, const Task& task) {
    if (!has_next_) return false;
    current_ = next();
    has_next_ = walk_.advance(problem, task.item);
    return true;
  }

  OF_DEVICE const Block& current() const { return current_; }
  OF_DEVICE bool has_next() const { return has_next_; }
  OF_DEVICE Block next() const {
    return {walk_.block * kSpec.columns, walk_.head, walk_.mask_state};
  }

  OF_DEVICE bool touches(Range columns) const {
    return current_.column < columns.end && columns.begin < current_.column + kSpec.columns;
  }

 private:
  attention::Walk<kSpec> walk_;
  bool has_next_;
  Block current_{};
};

}  // namespace oneflash::blockwise
