// Runs before attention kernels, and clears their counters. For each side, one thread block lists
// the tiles of a packed batch. The others fill the rows that no tile will write.
//
// Attention waits for all this, and most of its time goes into fetching instructions. So it is
// kept short.
#pragma once

#include "kernels/common/unused_rows.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Prepare {
  using Layout = PrepareLayout<kSpec>;
  using Params = PrepareParams;

  OF_DEVICE static void run(const Params& params) {
    pdl_begin();
    clear<kThreads>(params.counters);
    const uint32_t sides = params.side_count;
    if (sides == 0) return;
    const uint32_t block = ptx::block_index() / sides;
    const Params::Side& side = params.sides[ptx::block_index() % sides];
    // Offsets that fall back can give sequences more rows than there are.
    const bool lists = block == 0;
    if (lists && (side.schedule.table == nullptr || list_tiles(params.problem, side.schedule))) {
      return;
    }
    fill_unused_rows(params.problem, side.unused,
                     (lists ? 0 : int64_t{block - 1} * kThreads) + ptx::thread_index(),
                     lists ? kThreads : int64_t{ptx::grid_size() / sides - 1} * kThreads, lists);
  }

 private:
  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename Layout::Shared>(); }

  // An invalid sequence has no rows. Nor has one past the batch, which fills up a warp.
  OF_DEVICE static Sequence sequence_of(const Problem& problem, int32_t index) {
    if (index >= problem.batch) return {};
    const Sequence sequence = locate(problem, index);
    return sequence.valid() ? sequence : Sequence{};
  }

  // 0 for the longest. A float's exponent and first two fraction bits are a logarithm in quarters.
  OF_DEVICE static int class_of(int32_t length) {
    const uint32_t quarters = (ptx::bits_of(static_cast<float>(length) + 1.0F) >> 21) - (127 << 2);
    return Layout::kClasses - 1 - static_cast<int>(quarters);
  }

  // A counting sort of the sequences. Returns false if their tiles do not fit the table.
  OF_DEVICE static bool list_tiles(const Problem& problem, const Schedule& schedule) {
    enum Phase { kCount, kPlace };
    const int thread = ptx::thread_index();
    const int64_t batch = problem.batch;
    if (thread < Layout::kClasses) shared().next_slot[thread] = 0;
    if (thread == 0) shared().overflowed = 0;
    ptx::sync_block();
    // Neighbours go to different warps, since a warp places its long sequences one by one.
    const int own = tile::lane() * (kThreads / 32) + thread / 32;
    Sequence sequence{};
    OF_NO_UNROLL
    for (int phase = kCount; phase <= kPlace; ++phase) {
      OF_NO_UNROLL
      for (int64_t passed = 0; passed + thread / 32 < batch; passed += kThreads) {
        const auto index = static_cast<int32_t>(min_of<int64_t>(passed + own, INT32_MAX));
        if (phase == kCount || batch > kThreads) sequence = sequence_of(problem, index);
        const int32_t rows =
            schedule.rows_are_keys ? sequence.keys.length : sequence.queries.length;
        const int32_t streamed =
            schedule.rows_are_keys ? sequence.queries.length : sequence.keys.length;
        const auto tiles = ceil_div<uint32_t>(rows, schedule.tile_rows);
        const uint32_t first = ptx::atomic_add(&shared().next_slot[class_of(streamed)], tiles);
        if (uint64_t{first} + tiles > schedule.slots) shared().overflowed = 1;
        if (phase == kPlace) place(schedule, {index, first, tiles, 1, 0, sequence});
      }
      ptx::sync_block();
      if (phase == kCount && !find_first_slots(schedule)) return false;
    }
    return true;
  }

  // From the count of each class's slots. Returns false if there are too many.
  OF_DEVICE static bool find_first_slots(const Schedule& schedule) {
    constexpr int kClassesOfLane = Layout::kClasses / 32;
    if (ptx::thread_index() < 32) {
      uint32_t* const own = shared().next_slot + kClassesOfLane * tile::lane();
      int64_t end = 0;
      for (int n = 0; n < kClassesOfLane; ++n) end += own[n];
      for (int distance = 1; distance < 32; distance *= 2) {
        const int64_t earlier = ptx::shuffle(end, max_of(tile::lane() - distance, 0));
        if (tile::lane() >= distance) end += earlier;
      }
      if (tile::lane() == 31) {
        if (end > schedule.slots) shared().overflowed = 1;
        *schedule.slots_in_use = shared().overflowed != 0 ? 0 : static_cast<uint32_t>(end);
      }
      for (int n = kClassesOfLane - 1; n >= 0; --n) own[n] = static_cast<uint32_t>(end -= own[n]);
    }
    ptx::sync_block();
    return shared().overflowed == 0;
  }

  // Writes each lane's slots. The whole warp takes part.
  OF_DEVICE static void place(const Schedule& schedule, const TileSlot& own) {
    constexpr uint32_t kMostAlone = 8;
    const auto write = [&](const TileSlot& slot, uint32_t first, uint32_t step) {
      OF_NO_UNROLL
      for (uint32_t n = first; n < slot.tiles; n += step) schedule.table[slot.first + n] = slot;
    };
    const bool is_long = own.tiles > kMostAlone;
    if (!is_long) write(own, 0, 1);
    OF_NO_UNROLL
    for (uint32_t rest = ptx::ballot(is_long); rest != 0; rest &= rest - 1) {
      write(of_lane(own, ptx::lowest_set_bit(rest)), tile::lane(), 32);
    }
  }

  OF_DEVICE static TileSlot of_lane(const TileSlot& slot, int lane) {
    const auto of = [&](auto value) { return ptx::shuffle(value, lane); };
    const auto span_of = [&](const SequenceSpan& span) {
      return SequenceSpan{of(span.entry), of(span.start), of(span.length), of(span.room), true};
    };
    return {of(slot.index),
            of(slot.first),
            of(slot.tiles),
            1,
            0,
            {span_of(slot.sequence.queries), span_of(slot.sequence.keys)}};
  }
};

}  // namespace oneflash::common
