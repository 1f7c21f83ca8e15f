// Takes the place of prepare.cuh where the device chooses each sequence's splits.
//
// Such calls can be short, and wait for every instruction here. So each thread block weighs the
// whole batch and chooses the splits for itself, and each of its warps lists one sequence's tiles.
// The thread blocks after those fill the rows that no tile will write, and the last ones prefetch.
#pragma once

#include "kernels/common/choose_splits.cuh"
#include "kernels/common/plain_lengths.h"
#include "kernels/common/prefetch_keys.cuh"
#include "kernels/common/unused_rows.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct PrepareSplits {
  using Layout = PrepareSplitsLayout<kSpec>;
  using Params = PrepareParams;

  OF_DEVICE static void run(const Params& params) {
    pdl_begin();
    const auto block = static_cast<int32_t>(ptx::block_index());
    const int32_t blocks = static_cast<int32_t>(ptx::grid_size()) - params.prefetch.blocks;
    if (ptx::kArchitecture == 90 && OF_RARELY(block >= blocks)) {
      prefetch_keys(with_plain_lengths(params.problem), params.prefetch, block - blocks);
    } else {
      prepare(params, block, blocks);
    }
    clear<kThreads>(params.counters);
  }

 private:
  static constexpr int kWarps = Layout::kWarps;
  using Chooser = SplitChooser<typename Layout::Shared>;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename Layout::Shared>(); }

  OF_DEVICE static void prepare(const Params& params, int32_t block, int32_t blocks) {
    const Problem& problem = params.problem;
    if (OF_RARELY(!params.has_plain_lengths)) {
      weigh(params, problem);
    } else {
      prefetch_key_lengths(problem);
      weigh(params, with_plain_lengths(problem));
    }
    ptx::sync_block();
    const int32_t listing_blocks = Layout::listing_blocks(problem.batch);
    const bool lists = block < listing_blocks;
    // Offsets that fall back can give sequences more rows than there are. One warp then spoils all.
    const bool fills = lists ? !list_tiles(params, block * kWarps + ptx::thread_index() / 32)
                             : ptx::any(shared().leaves_rows[tile::lane() % kWarps]);
    if (!OF_RARELY(fills)) return;
    fill_unused_rows(
        problem, params.sides[0].unused,
        lists ? tile::lane() : int64_t{block - listing_blocks} * kThreads + ptx::thread_index(),
        lists ? 32 : int64_t{blocks - listing_blocks} * kThreads, lists);
  }

  // `locate` reads them only once it has the queries' offsets.
  OF_DEVICE static void prefetch_key_lengths(const Problem& problem) {
    const IndexArray& lengths =
        problem.keys.used.present() ? problem.keys.used : problem.keys.offsets;
    if constexpr (ptx::kArchitecture >= 80) {
      if (!lengths.present() || ptx::thread_index() >= problem.batch) return;
      ptx::prefetch_to_l1(ptx::shared_address(&shared().discarded),
                          static_cast<const int32_t*>(lengths.data) + ptx::thread_index());
    }
  }

  OF_DEVICE static void weigh(const Params& params, const Problem& problem) {
    bool leaves_rows = false;
    OF_NO_UNROLL
    for (int32_t index = ptx::thread_index(); index < problem.batch; index += kThreads) {
      Sequence sequence = locate(problem, index);
      const SequenceSpan& span = sequence.queries;
      const int32_t end = span.start + span.length;
      leaves_rows |= !sequence.valid() | (span.length != span.room) |
                     ((index == 0) & (span.start != 0)) |
                     ((index + 1 == problem.batch) & (end != problem.queries.rows));
      if (!sequence.valid()) sequence.queries.length = 0;
      if (index / kWarps == static_cast<int32_t>(ptx::block_index())) {
        shared().own[index % kWarps] = sequence;
      }
      shared().loads[index] = Chooser::load_of(params, problem.window, sequence);
    }
    leaves_rows = ptx::any(leaves_rows);
    if (tile::lane() == 0) shared().leaves_rows[ptx::thread_index() / 32] = leaves_rows;
  }

  // The whole thread block takes part. The warp of the last sequence in the order returns false if
  // the tiles do not fit the table.
  OF_DEVICE static bool list_tiles(const Params& params, int32_t own) {
    const Schedule& schedule = params.sides[0].schedule;
    const int32_t batch = params.problem.batch;
    const float longest_item = Chooser::longest_item(params, shared());
    if (own >= batch) return true;

    const Share share = Share::of(params, own, longest_item);
    Demand before{};
    bool is_last = true;
    OF_NO_UNROLL
    for (int32_t index = tile::lane(); index < batch; index += 32) {
      const Share other = Share::of(params, index, longest_item);
      const bool precedes =
          other.steps > share.steps || (other.steps == share.steps && index < own);
      if (precedes) before = before + other.demand;
      is_last &= precedes | (index == own);
    }
    for (int distance = 16; distance > 0; distance /= 2) before = before + before.across(distance);

    const Demand through = before + share.demand;
    const bool fits = through.slots <= schedule.slots;
    if (fits) write_tiles(schedule, own, share, before);
    if (ptx::any(!is_last)) return true;
    if (tile::lane() == 0) {
      *schedule.slots_in_use = fits ? static_cast<uint32_t>(through.slots) : 0;
      schedule.split_kv.listed[0] = fits ? through.entries : 0;
    }
    return fits;
  }

  // Of the table's slots, the partial results, and the entries in the list of split tiles.
  struct Demand {
    uint64_t slots;
    uint32_t partials;
    uint32_t entries;

    OF_DEVICE Demand operator+(const Demand& other) const {
      return {slots + other.slots, partials + other.partials, entries + other.entries};
    }
    OF_DEVICE Demand across(int distance) const {
      return {ptx::shuffle_xor(slots, distance), ptx::shuffle_xor(partials, distance),
              ptx::shuffle_xor(entries, distance)};
    }
  };

  // A sequence's part in the schedule.
  struct Share {
    // Of its mean item. The longest go first, so a prefill's short tiles are left to fill the gaps
    // that decodes leave.
    float steps;
    uint32_t tiles;
    int32_t splits;
    uint32_t repeats;  // entries for each split tile
    Demand demand;

    OF_DEVICE static Share of(const Params& params, int32_t index, float longest_item) {
      const Schedule& schedule = params.sides[0].schedule;
      const SequenceLoad load = shared().loads[index];
      const float parts = Chooser::splits_of(load, longest_item);
      const auto splits = static_cast<int32_t>(parts);
      const auto tiles = ceil_div<uint32_t>(load.queries, schedule.tile_rows);
      const uint32_t split_tiles = splits > 1 ? tiles * schedule.heads : 0;
      const uint32_t repeats = schedule.times_listed(load.queries, splits);
      return {load.mean * ptx::reciprocal(parts),
              tiles,
              splits,
              repeats,
              {uint64_t{tiles} * splits, split_tiles * splits, split_tiles * repeats}};
    }
  };

  OF_DEVICE static void write_tiles(const Schedule& schedule, int32_t own, const Share& share,
                                    const Demand& before) {
    const auto first = static_cast<uint32_t>(before.slots);
    const TileSlot slot{own,          first,           share.tiles,
                        share.splits, before.partials, shared().own[own % kWarps]};
    OF_NO_UNROLL
    for (uint32_t n = tile::lane(); n < share.demand.slots; n += 32) {
      schedule.table[first + n] = slot;
    }
    uint32_t* const listed = schedule.split_kv.listed + 1 + before.entries;
    OF_NO_UNROLL
    for (uint32_t n = tile::lane(); n < share.demand.entries; n += 32) {
      listed[n] = first * schedule.heads + n / share.repeats;
    }
  }
};

}  // namespace oneflash::common
