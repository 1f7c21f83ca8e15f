// Runs before attention kernels, and clears their counters. For each side, one thread block lists
// the tiles of a packed batch, with `split_kv` after choosing each sequence's splits. The others
// fill the rows that no tile will write.
//
// Attention waits for all this, and most of its time goes into fetching instructions. So it is
// kept short.
#pragma once

#include "kernels/common/choose_splits.cuh"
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
    if (lists && (side.schedule.table == nullptr || list_tiles(params, side.schedule))) return;
    fill_unused_rows(params.problem, side.unused,
                     (lists ? 0 : int64_t{block - 1} * kThreads) + ptx::thread_index(),
                     lists ? kThreads : int64_t{ptx::grid_size() / sides - 1} * kThreads, lists);
  }

 private:
  static_assert(kMostSequencesToSplit % kThreads == 0);
  using Chooser = SplitChooser<typename Layout::Shared>;

  struct Cost {
    uint32_t tiles;
    int32_t splits;
    int length_class;  // 0 for the longest

    OF_DEVICE uint32_t slots() const { return tiles * splits; }
  };

  // What one sequence puts into the table, and into the list of split tiles.
  struct Placement {
    TileSlot slot;
    uint32_t slots;
    uint32_t entries;
    uint32_t repeats;  // entries for each tile
    uint32_t listed_at;

    OF_DEVICE Placement of_lane(int lane) const {
      const auto of = [&](auto value) { return ptx::shuffle(value, lane); };
      const auto span_of = [&](const SequenceSpan& span) {
        return SequenceSpan{of(span.entry), of(span.start), of(span.length), of(span.room), true};
      };
      return {{of(slot.index),
               of(slot.first),
               of(slot.tiles),
               of(slot.splits),
               of(slot.first_partial),
               {span_of(slot.sequence.queries), span_of(slot.sequence.keys)}},
              of(slots),
              of(entries),
              of(repeats),
              of(listed_at)};
    }

    OF_DEVICE void write(const Schedule& schedule, uint32_t first, uint32_t step) const {
      OF_NO_UNROLL
      for (uint32_t n = first; n < max_of(slots, entries); n += step) {
        if (n < slots) schedule.table[slot.first + n] = slot;
        if (kSpec.split_kv && n < entries) {
          schedule.split_kv.listed[listed_at + n] = slot.first * schedule.heads + n / repeats;
        }
      }
    }
  };

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename Layout::Shared>(); }

  // An invalid sequence has no rows. Nor has one past the batch, which fills up a warp.
  OF_DEVICE static Sequence sequence_of(const Problem& problem, int32_t index) {
    if (index >= problem.batch) return {};
    const Sequence sequence = locate(problem, index);
    return sequence.valid() ? sequence : Sequence{};
  }

  OF_DEVICE static Cost cost_of(const Schedule& schedule, const Sequence& sequence, int32_t index,
                                float longest_item) {
    const bool by_keys = schedule.rows_are_keys;
    auto length = static_cast<float>(by_keys ? sequence.queries.length : sequence.keys.length);
    float splits = 1;
    if constexpr (kSpec.split_kv) {
      splits = Chooser::splits_of(shared().loads[index], longest_item);
      // By its mean tile, so that a prefill's short ones are left to fill the gaps that decodes
      // leave.
      length = shared().loads[index].mean * ptx::reciprocal(splits);
    }
    // A float's exponent and first two fraction bits are a logarithm in quarters.
    const uint32_t quarters = (ptx::bits_of(length + 1.0F) >> 21) - (127 << 2);
    return {ceil_div<uint32_t>(by_keys ? sequence.keys.length : sequence.queries.length,
                               schedule.tile_rows),
            static_cast<int32_t>(splits), Layout::kClasses - 1 - static_cast<int>(quarters)};
  }

  // A counting sort of the sequences. Returns false if their tiles do not fit the table.
  OF_DEVICE static bool list_tiles(const Params& params, const Schedule& schedule) {
    enum Phase { kWeigh, kCount, kPlace };
    constexpr int kFirstPhase = kSpec.split_kv ? kWeigh : kCount;
    const int thread = ptx::thread_index();
    const int64_t batch = params.problem.batch;
    if (thread < Layout::kClasses) shared().next_slot[thread] = 0;
    if (thread == 0) shared().overflowed = shared().partials = shared().listed = 0;
    ptx::sync_block();
    // Neighbours go to different warps, since a warp places its long sequences one by one.
    const int own = tile::lane() * (kThreads / 32) + thread / 32;
    Sequence sequence{};
    float longest_item = 0;
    OF_NO_UNROLL
    for (int phase = kFirstPhase; phase <= kPlace; ++phase) {
      OF_NO_UNROLL
      for (int64_t passed = 0; passed + thread / 32 < batch; passed += kThreads) {
        const auto index = static_cast<int32_t>(min_of<int64_t>(passed + own, INT32_MAX));
        if (phase == kFirstPhase || batch > kThreads) sequence = sequence_of(params.problem, index);
        if (phase == kWeigh) {
          shared().loads[index] = Chooser::load_of(params, sequence);
          continue;
        }
        const Cost cost = cost_of(schedule, sequence, index, longest_item);
        const uint32_t first =
            ptx::atomic_add(&shared().next_slot[cost.length_class], cost.slots());
        if (uint64_t{first} + cost.slots() > schedule.slots) shared().overflowed = 1;
        if (phase == kPlace) {
          place(schedule, {index, first, cost.tiles, cost.splits, 0, sequence}, cost);
        }
      }
      ptx::sync_block();
      if constexpr (kSpec.split_kv) {
        if (phase == kWeigh) longest_item = Chooser::longest_item(params, shared());
      }
      if (phase == kCount && !find_first_slots(schedule)) return false;
    }
    if (kSpec.split_kv && thread == 0) schedule.split_kv.listed[0] = shared().listed;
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

  // Writes each lane's slots, and lists its tiles if they are split. The whole warp takes part.
  OF_DEVICE static void place(const Schedule& schedule, TileSlot slot, const Cost& cost) {
    constexpr uint32_t kMostAlone = 8;
    Placement own{slot, cost.slots()};
    if (kSpec.split_kv && cost.splits > 1) {
      const uint32_t tiles = cost.tiles * schedule.heads;
      own.repeats = schedule.times_listed(slot.sequence, cost.splits);
      own.entries = tiles * own.repeats;
      own.listed_at = 1 + ptx::atomic_add(&shared().listed, own.entries);
      own.slot.first_partial = ptx::atomic_add(&shared().partials, tiles * cost.splits);
    }
    const bool is_long = max_of(own.slots, own.entries) > kMostAlone;
    if (!is_long) own.write(schedule, 0, 1);
    OF_NO_UNROLL
    for (uint32_t rest = ptx::ballot(is_long); rest != 0; rest &= rest - 1) {
      own.of_lane(ptx::lowest_set_bit(rest)).write(schedule, tile::lane(), 32);
    }
  }
};

}  // namespace oneflash::common
