// A thread block's share of the work, and its progress through it.
#pragma once

#include "kernels/attention/gradient.cuh"
#include "kernels/attention/walk.cuh"
#include "kernels/blockwise/layout.h"

namespace oneflash::blockwise {

// The shuffle lets the compiler keep all that follows from the warp in uniform registers.
OF_DEVICE int warp_index() { return ptx::shuffle(ptx::thread_index() / 32, 0); }

struct Task {
  WorkItem item;
  int32_t slice;
  Band band;
  Range seen;  // the columns that any of the tile's rows see

  template <KernelSpec kSpec>
  OF_DEVICE static Task of(const Problem& problem, const WorkItem& item, int32_t slice) {
    Task task{
        item, slice, {problem.window, item.sequence.queries.length, item.sequence.keys.length}};
    task.seen = task.seen_by<kSpec>(0, kSpec.rows);
    return task;
  }

  // Returns false if this thread block has nothing to do.
  template <KernelSpec kSpec>
  OF_DEVICE bool claim(const Params& params) {
    const uint32_t slices = kSpec.slice != 0 ? params.slices : 1;
    const uint32_t index = params.first_item + ptx::block_index() / slices;
    if (index >= params.schedule.items()) return false;
    *this = of<kSpec>(params.problem, work_item(params.problem, params.schedule, index),
                      static_cast<int32_t>(ptx::block_index() % slices));
    return item.has_work(kSpec.rows_are_keys());
  }

  // The columns that any of `count` rows see, from row `first` of the tile.
  template <KernelSpec kSpec>
  OF_DEVICE Range seen_by(int first, int count) const {
    constexpr bool kByKeys = kSpec.rows_are_keys();
    const Range rows{item.row + first, min_of(item.row + first + count, item.rows(kByKeys).length)};
    return rows.empty() ? Range{0, 0} : band.seen_by_any<kByKeys>(rows);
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
