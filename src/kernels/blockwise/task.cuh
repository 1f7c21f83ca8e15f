// A thread block's share of the work, and its progress through it.
#pragma once

#include "kernels/attention/gradient.cuh"
#include "kernels/attention/walk.cuh"
#include "kernels/blockwise/layout.h"

namespace oneflash::blockwise {

// The shuffle lets the compiler keep all that follows from the warp in uniform registers.
OF_DEVICE int warp_index() { return ptx::shuffle(ptx::thread_index() / 32, 0); }

// For short sequences, whose tiles cost alike. Heads change fastest, since they share cache lines.
OF_DEVICE WorkItem dense_item(const Params& params, int32_t tile_rows) {
  const auto index = static_cast<int32_t>(ptx::block_index());
  const int32_t slot = params.heads.quotient(index);
  const int32_t batch = params.tiles.quotient(slot);
  const auto span = [&](int32_t rows) { return SequenceSpan{batch, 0, rows, rows, true}; };
  return {batch,
          index - slot * params.heads.value(),
          (slot - batch * params.tiles.value()) * tile_rows,
          {span(params.problem.queries.rows), span(params.problem.keys.rows)}};
}

struct Task {
  WorkItem item;
  int32_t slice;
  Band band;
  Range seen;  // the columns that any of the tile's rows see, as far as they are this split's
  const GqaPacking* packing;
  KeySplit split;

  template <KernelSpec kSpec>
  OF_DEVICE static Task of(const Problem& problem, const WorkItem& item, int32_t slice,
                           const GqaPacking* packing = nullptr) {
    Task task{item, slice, attention::band_of<kSpec>(problem, item.sequence), {}, packing};
    task.seen = task.seen_by<kSpec>(0, kSpec.rows);
    return task;
  }

  // Returns false if this thread block has nothing to do.
  template <KernelSpec kSpec>
  OF_DEVICE bool claim(const Params& params) {
    if constexpr (kSpec.is_dense()) {
      *this = of<kSpec>(params.problem, dense_item(params, kSpec.rows), 0);
      return true;
    }
    const Schedule& schedule = params.schedule;
    const uint32_t slices = kSpec.slice != 0 ? params.slices : 1;
    const uint32_t index = params.first_item + ptx::block_index() / slices;
    if (index >= (kSpec.split_kv ? schedule.split_items() : schedule.items())) return false;
    KeySplit part;
    *this = of<kSpec>(params.problem,
                      work_item(params.problem, schedule, index, kSpec.split_kv ? &part : nullptr),
                      static_cast<int32_t>(ptx::block_index() % slices), &schedule.packing);
    split = part;
    seen = part.share_of(seen, kSpec.columns);
    return item.has_work(kSpec.rows_are_keys());
  }

  // The token in its sequence, and the head, of row `row` of the tile.
  template <KernelSpec kSpec>
  OF_DEVICE GqaPacking::Row row_at(int row) const {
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
    const Range rows = tokens_of<kSpec>(first, count);
    return rows.empty() ? Range{0, 0} : band.seen_by_any<kSpec.rows_are_keys()>(rows);
  }
};

struct Block {
  int32_t column;
  int32_t head;  // the query head
  int32_t mask_state;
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
