// Runs before an attention kernel. Block 0 resets the schedule's counter and lists the tiles of a
// packed batch, with `split_kv` after choosing each sequence's splits. Where lengths live on the
// device, the others fill the output rows that no tile will write: with NaN where the sequence is
// invalid, and otherwise with the output's filler.
#pragma once

#include "kernels/common/choose_splits.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Prepare {
  using Layout = PrepareLayout<kSpec>;
  using Params = PrepareParams;

  OF_DEVICE static void run(const Params& params) {
    const Schedule& schedule = params.schedule;
    pdl_begin();
    if (ptx::block_index() != 0) {
      fill_rows(params, grid_thread() - kThreads, grid_threads() - kThreads, false);
      return;
    }
    for (int64_t i = ptx::thread_index(); i < params.counter_count; i += kThreads) {
      params.counters[i] = 0;
    }
    // Offsets that fall back can give sequences more rows than there are.
    if (schedule.table != nullptr && !list_tiles(params)) {
      fill_rows(params, ptx::thread_index(), kThreads, true);
    }
  }

 private:
  using Chooser = SplitChooser<typename Layout::Shared>;

  struct Cost {
    uint32_t tiles;
    int32_t splits;
    int length_class;  // 0 for the longest
    int32_t rows;
    int32_t streamed;

    OF_DEVICE uint32_t slots() const { return tiles * splits; }
  };

  OF_DEVICE static Cost cost_of(const Params& params, int32_t index, float longest_item) {
    const WorkItem item{index, 0, 0, locate(params.problem, index)};
    const bool by_keys = params.schedule.rows_are_keys;
    if (!item.has_work(by_keys)) return {};
    const int32_t rows = item.rows(by_keys).length;
    const int32_t streamed = item.rows(!by_keys).length;
    float splits = 1.0F;
    if constexpr (kSpec.split_kv) {
      splits = Chooser::splits_of(ptx::shared_memory<typename Layout::Shared>().loads[index],
                                  longest_item);
    }
    // A float's exponent and first two fraction bits are a logarithm in quarters.
    const float length = static_cast<float>(streamed) * ptx::reciprocal(splits);
    const uint32_t quarters = (ptx::bits_of(length + 1.0F) >> 21) - (127 << 2);
    return {ceil_div<uint32_t>(rows, params.schedule.tile_rows), static_cast<int32_t>(splits),
            Layout::kClasses - 1 - static_cast<int>(quarters), rows, streamed};
  }

  // Returns the place of the sequence's first partial result.
  OF_DEVICE static uint32_t list_split_tiles(const Schedule& schedule, const Cost& cost,
                                             uint32_t first_slot) {
    auto& shared = ptx::shared_memory<typename Layout::Shared>();
    const uint32_t tiles = cost.tiles * schedule.heads;
    uint32_t* listed = schedule.split_kv.listed + 1 + ptx::atomic_add(&shared.split_tiles, tiles);
    for (uint32_t tile = 0; tile < tiles; ++tile) listed[tile] = first_slot * schedule.heads + tile;
    return ptx::atomic_add(&shared.partials, tiles * cost.splits);
  }

  // A counting sort of the sequences. Returns false if their tiles do not fit the table.
  OF_DEVICE static bool list_tiles(const Params& params) {
    auto& shared = ptx::shared_memory<typename Layout::Shared>();
    const Schedule& schedule = params.schedule;
    const int thread = ptx::thread_index();
    const int64_t batch = params.problem.batch;
    if (thread < Layout::kClasses) shared.next_slot[thread] = 0;
    if (thread == 0) shared.overflowed = shared.partials = shared.split_tiles = 0;
    float longest_item = 0;
    if constexpr (kSpec.split_kv) longest_item = Chooser::longest_item(params, shared);
    ptx::sync_block();
    for (int64_t index = thread; index < batch; index += kThreads) {
      const Cost cost = cost_of(params, static_cast<int32_t>(index), longest_item);
      const uint32_t before = ptx::atomic_add(&shared.next_slot[cost.length_class], cost.slots());
      if (uint64_t{before} + cost.slots() > schedule.slots) shared.overflowed = 1;
    }
    ptx::sync_block();
    uint64_t earlier = 0;
    if (thread <= Layout::kClasses) {
      for (int length_class = 0; length_class < thread; ++length_class) {
        earlier += shared.next_slot[length_class];
      }
    }
    ptx::sync_block();
    if (thread < Layout::kClasses) shared.next_slot[thread] = static_cast<uint32_t>(earlier);
    if (thread == Layout::kClasses) {
      if (earlier > schedule.slots) shared.overflowed = 1;
      *schedule.slots_in_use = shared.overflowed != 0 ? 0 : static_cast<uint32_t>(earlier);
    }
    ptx::sync_block();
    for (int64_t index = thread; shared.overflowed == 0 && index < batch; index += kThreads) {
      const Cost cost = cost_of(params, static_cast<int32_t>(index), longest_item);
      const uint32_t first = ptx::atomic_add(&shared.next_slot[cost.length_class], cost.slots());
      const uint32_t first_partial =
          kSpec.split_kv && cost.splits > 1 ? list_split_tiles(schedule, cost, first) : 0;
      for (uint32_t slot = 0; slot < cost.slots(); ++slot) {
        schedule.table[first + slot] = {static_cast<int32_t>(index),
                                        first,
                                        cost.rows,
                                        cost.streamed,
                                        cost.splits,
                                        first_partial};
      }
    }
    if constexpr (kSpec.split_kv) {
      ptx::sync_block();
      if (thread == 0) schedule.split_kv.listed[0] = shared.split_tiles;
    }
    return shared.overflowed == 0;
  }

  // Each lane judges a row, then the warp fills those that need it.
  OF_DEVICE static void fill_rows(const Params& params, int64_t thread, int64_t threads,
                                  bool spoil_all) {
    const Problem& problem = params.problem;
    const bool by_keys = params.schedule.rows_are_keys;
    const RowLayout& layout = by_keys ? problem.keys : problem.queries;
    const int64_t tokens = int64_t{layout.entries} * layout.rows;
    for (int64_t first = thread - tile::lane(); first < tokens; first += threads) {
      const int64_t token = min_of(first + tile::lane(), tokens - 1);
      const VectorPlace place = VectorPlace::of(token, layout.rows, 1);
      bool spoiled = spoil_all;
      bool unused = true;
      if (problem.batch != 0) {
        const int32_t index = sequence_at(layout, problem.batch, place.entry, place.row);
        const WorkItem item{index, 0, 0, locate(problem, index)};
        const SequenceSpan& span = item.rows(by_keys);
        spoiled = spoiled || !item.sequence.valid();
        unused = !Range{span.start, span.start + span.length}.contains(place.row);
      }
      uint32_t pending = ptx::ballot((spoiled || unused) && first + tile::lane() < tokens);
      for (; pending != 0; pending &= pending - 1) {
        const int owner = ptx::lowest_set_bit(pending);
        fill_row(params, ptx::shuffle(place.entry, owner), ptx::shuffle(place.row, owner),
                 ptx::shuffle(static_cast<int>(spoiled), owner) != 0);
      }
    }
  }

  OF_DEVICE static void fill_row(const Params& params, int32_t entry, int32_t row, bool spoiled) {
    for (const RowOutput& output : params.outputs) {
      if (!output.tensor.present()) continue;
      for (int i = tile::lane();
           i < (params.schedule.rows_are_keys ? params.problem.kv_heads : params.problem.heads) *
                   output.columns;
           i += 32) {
        const int64_t offset =
            output.tensor.offset(entry, row, i / output.columns, i % output.columns);
        tile::store_element(output.tensor, offset, spoiled ? kNaN : output.filler);
      }
    }
  }
};

}  // namespace oneflash::common
