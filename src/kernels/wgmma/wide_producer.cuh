// The warpgroup that claims a wide kernel's tiles, and loads their operands. Each warp loads one
// half of K or of V, and works out its addresses while the slot is still in use.
#pragma once

#include "kernels/blockwise/loader.cuh"
#include "kernels/blockwise/softmax_step.cuh"
#include "kernels/blockwise/stats.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/wgmma/layout.h"

namespace oneflash::wgmma {

using blockwise::Block;
using blockwise::Params;
using blockwise::Task;

inline constexpr int kWarpgroupThreads = 128;

// The named barriers: three of both consumer warpgroups, and one for each warpgroup by itself.
enum Meeting { kStored = 1, kHanded, kTaken, kProducers, kFirstConsumer };

struct Slot {
  int index;
  uint32_t full_parity;
};

// Which slots a block is in.
template <KernelSpec kSpec>
struct SlotCursor {
  bool values_are_in_keys;
  uint32_t step = 0;

  OF_DEVICE static SlotCursor first(const Params& params) {
    return {!kSpec.rows_are_keys() && params.values_are_in_keys};
  }

  OF_DEVICE Slot keys(int half) const {
    const auto turn = static_cast<int>(step % 2);
    if (values_are_in_keys) return {half + 2 * turn, step / 2 % 2};
    if (WideLayout<kSpec>::kHasSpareSlot && half == 1) return {1 + 3 * turn, step / 2 % 2};
    return {half, step % 2};
  }
  OF_DEVICE Slot values(int half) const {
    return values_are_in_keys ? keys(half) : Slot{2 + half, step % 2};
  }
};

template <KernelSpec kSpec>
class WideProducer {
 public:
  OF_DEVICE static void run(const Params& params) {
    auto cursor = SlotCursor<kSpec>::first(params);
    for (uint32_t count = 0;; ++count) {
      // Its slot is free, since the consumers have begun the tile before the last.
      auto& slot = shared().tasks[count % kTaskSlots];
      Task& task = reinterpret_cast<Task&>(slot.task);
      if (ptx::thread_index() == 0) slot.exists = claim(params, count == 0, task);
      ptx::named_sync(kProducers, kWarpgroupThreads);
      ptx::barrier_wait(shared().tile.empty[0], count % 2 ^ 1);
      if (!ptx::any(slot.exists)) return publish(shared().tile.full[0]);
      load_rows(params, task);
      load_blocks(params, task, cursor);
    }
  }

 private:
  using L = WideLayout<kSpec>;
  using Loader = blockwise::Loader<kSpec, 32>;
  using Half = typename L::ColumnsHalf;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  // Returns false if no tile is left.
  OF_DEVICE static bool claim(const Params& params, bool is_first, Task& task) {
    static_assert(sizeof task <= sizeof(blockwise::TaskSlot));
    uint32_t* const counter = params.schedule.counter;
    for (; is_first || counter != nullptr; is_first = false) {
      const uint32_t number =
          is_first ? ptx::block_index() : ptx::grid_size() + ptx::atomic_add(counter, 1U);
      if (number >= (L::kIndexed ? params.items : params.schedule.split_items())) break;
      if (task.claim<kSpec>(params, number)) return true;
    }
    return false;
  }

  OF_DEVICE static void finish_copies() {
    ptx::copy_commit();
    ptx::copy_wait<0>();
    ptx::fence_async_shared();  // wgmma will read them
  }

  OF_DEVICE static void publish(uint64_t& full) {
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive(full);
  }

  OF_DEVICE static void load_rows(const Params& params, Task task) {
    if (L::kByKeys) task.item.head /= params.gqa_splits;
    const blockwise::Loader<kSpec, kWarpgroupThreads> loader(params, task);
    OF_NO_UNROLL
    for (int n = 0; n < 2 * L::kResidents; ++n) {
      loader.template load_rows<typename L::RowsHalf>(shared().rows[n].bytes, n / 2, 0,
                                                      n % 2 * kHalfColumns);
    }
    if constexpr (L::kHasTail) {
      loader.template load_rows<typename L::RowsTail>(shared().rows_tail.bytes, blockwise::kTail);
    }
  }

  // The rows are published with the warp's first block.
  OF_DEVICE static void load_blocks(const Params& params, const Task& task,
                                    SlotCursor<kSpec>& cursor) {
    const int warp = blockwise::warp_index();
    const Range clear = task.band.seen_by_all<false>(task.tokens_of<kSpec>(0, kSpec.rows));
    const int which = cursor.values_are_in_keys ? 0 : warp / 2;
    const int half = warp % 2;
    bool rows_are_due = true;
    for (blockwise::Progress<kSpec> progress(params.problem, task);
         progress.advance(params.problem, task); ++cursor.step) {
      if (cursor.values_are_in_keys && cursor.keys(half).index != warp) continue;
      const Slot slot = which == 0 ? cursor.keys(half) : cursor.values(half);
      load_half(params, task, progress.current(), clear, which, half, slot);
      finish_copies();
      publish(shared().slots.full[slot.index]);
      if (rows_are_due) publish(shared().tile.full[0]);
      rows_are_due = false;
    }
    if (!rows_are_due) return;
    finish_copies();
    publish(shared().tile.full[0]);
  }

  // In bytes, from the start of a row to its tail.
  OF_DEVICE static int64_t tail_shift(const Params& params) {
    const auto& side = params.operands[L::kColumnSide];
    return reinterpret_cast<intptr_t>(side[blockwise::kTail].tensor.data) -
           reinterpret_cast<intptr_t>(side[0].tensor.data);
  }

  OF_DEVICE static void load_half(const Params& params, const Task& task, const Block& block,
                                  Range clear, int which, int half, Slot slot) {
    const Loader loader(params, task);
    const auto sources =
        loader.template find_sources<kSpec.columns>(which, block, half * kHalfColumns);
    const bool has_tail = L::kHasTail && which == 0 && half == L::kFirstHalf;
    const bool has_stats = L::kByKeys && which == (kSpec.dv ? 1 : 0);
    blockwise::QueryStats stats[kSpec.columns / 32] = {};
    OF_UNROLL
    for (int n = 0; n < kSpec.columns / 32; ++n) {
      if (!has_stats) continue;
      stats[n] = blockwise::QueryStats::read(params.problem, task.item.sequence.queries,
                                             block.column + 32 * n + tile::lane(), block.head);
    }
    const bool masked =
        L::kIndexed ? !sources.are_whole : blockwise::needs_mask<kSpec>(block, clear);
    const bool is_whole = sources.are_whole && params.has_whole_columns;
    // This slot has too little time to be filled from memory.
    if (L::kForward && is_whole && params.prefetches && half != L::kFirstHalf) {
      Loader::template prefetch_whole<Half>(sources);
    }

    ptx::barrier_wait(shared().slots.empty[slot.index], slot.full_parity ^ 1);
    unsigned char* const target = shared().columns[slot.index].bytes;
    if (!OF_RARELY(!is_whole)) {
      Loader::template load_whole<Half>(target, sources);
      if (has_tail) {
        Loader::template load_whole<typename L::ColumnsTail>(
            tail_of(slot), sources,
            tail_shift(params) - L::kFirstHalf * kHalfColumns * L::kElementBytes);
      }
    } else {
      loader.template load_columns<Half>(target, which, block, half * kHalfColumns);
      if (has_tail) {
        loader.template load_columns<typename L::ColumnsTail>(tail_of(slot), blockwise::kTail,
                                                              block);
      }
    }
    if (L::kForward && ptx::elect_one()) shared().needs_mask[slot.index] = masked;
    OF_UNROLL
    for (int n = 0; n < kSpec.columns / 32; ++n) {
      if (!has_stats) continue;
      const int place = attention::ColumnStats::slot(tile::lane()) + 32 * n;
      shared().stats[slot.index].lses[place] = attention::lse_log2_of(stats[n].lse);
      shared().stats[slot.index].deltas[place] = stats[n].delta;
    }
  }

  OF_DEVICE static unsigned char* tail_of(Slot slot) {
    if constexpr (L::kHasTail) return shared().tails[slot.index / 2].bytes;
    return nullptr;
  }
};

}  // namespace oneflash::wgmma
