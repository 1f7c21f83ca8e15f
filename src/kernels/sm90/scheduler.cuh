// The producer warp that claims tiles, announces them and loads their resident operands.
#pragma once

#include "core/visibility.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/layout.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::sm90 {

OF_DEVICE Band band_of(const Problem& problem, const Sequence& sequence) {
  return {problem.window, sequence.queries.length, sequence.keys.length};
}

// Copies a box of rows into each panel of `Target`.
template <typename Target, int kElementBytes>
OF_DEVICE void load_panels(uint32_t address, const TensorMap& map, BoxOrigin at, uint64_t& barrier,
                           ptx::Eviction eviction) {
  OF_UNROLL
  for (int panel = 0; panel < Target::kPanels; ++panel) {
    at.column = panel * tile::kPanelWidth / kElementBytes;
    ptx::load_box(address + panel * Target::kPanelBytes, map, at, barrier, eviction);
  }
}

template <KernelSpec kSpec>
class Scheduler {
 public:
  using L = Layout<kSpec>;
  static constexpr bool kByKeys = kSpec.rows_are_keys();

  // The whole warp runs it, so that most of its values live in uniform registers.
  OF_DEVICE static void run(const Params& params, typename L::Shared& shared) {
    uint32_t index = ptx::block_index();
    for (uint32_t count = 0;; index = claim_next(params.schedule, index)) {
      Tile& tile = shared.tiles[count % L::kTiles];
      const bool exists = ptx::any(index < params.schedule.items());
      if (exists && !describe(params, index, tile)) continue;
      if (ptx::elect_one()) {
        tile.exists = exists;
        announce(params, shared, tile, count);
      }
      ptx::sync_warp();
      if (!exists) return;
      // Claiming late keeps a block with a long tile from sitting on another.
      ptx::barrier_wait(shared.tile_wanted, count++ % 2);
    }
  }

 private:
  OF_DEVICE static uint32_t claim_next(const Schedule& schedule, uint32_t index) {
    if (schedule.counter != nullptr && tile::lane() == 0) index = ptx::atomic_add(schedule.counter, 1U);
    return ptx::grid_size() + ptx::shuffle(index, 0);
  }

  // Returns false if the item has no rows.
  OF_DEVICE static bool describe(const Params& params, uint32_t index, Tile& tile) {
    const WorkItem item = work_item(params.problem, params.schedule, index);
    if (!ptx::any(item.has_work(kByKeys))) return false;
    if (ptx::elect_one()) {
      const Range rows{item.row, min_of(item.row + kSpec.rows, item.rows(kByKeys).length)};
      tile.item = item;
      tile.seen = band_of(params.problem, item.sequence).template seen_by_any<kByKeys>(rows);
    }
    return true;
  }

  OF_DEVICE static void announce(const Params& params, typename L::Shared& shared, const Tile& tile,
                                 uint32_t count) {
    ptx::barrier_arrive(shared.tile_announced);
    if (kSpec.resident_stages == 1 && kSpec.register_operands < L::kResidents && tile.exists) {
      prefetch_residents(params, tile.item);  // their buffer will be free only at the last moment
    }
    const auto cursor = tile::RingCursor<kSpec.resident_stages>::at(count);
    OF_NO_UNROLL
    for (int group = 0; group < L::kGroups; ++group) {
      auto& ring = shared.resident_ring[group];
      ptx::barrier_wait(ring.drained[cursor.stage], cursor.drained_parity());
      if (tile.exists) {
        load_residents(params, tile.item, group, shared.resident[cursor.stage][group],
                       ring.filled[cursor.stage]);
      } else {
        ptx::barrier_arrive(ring.filled[cursor.stage]);
      }
    }
  }

  OF_DEVICE static BoxOrigin origin(const MappedTensor& tensor, const WorkItem& item, int group) {
    const SequenceSpan& span = item.rows(kByKeys);
    BoxOrigin at = tensor.origin(span.entry, span.start, span.length, item.head);
    at.row += item.row + group * kGroupRows;
    return at;
  }

  OF_DEVICE static void prefetch_residents(const Params& params, const WorkItem& item) {
    OF_NO_UNROLL
    for (int box = 0; box < L::kGroups * L::kResidents; ++box) {
      const int which = box % L::kResidents;
      BoxOrigin at = origin(params.resident[which], item, box / L::kResidents);
      for (; at.column < (which == 0 ? kSpec.head_dim : kSpec.value_dim);
           at.column += tile::kPanelWidth / L::kElementBytes) {
        ptx::prefetch_box(params.resident[which].map, at);
      }
    }
  }

  OF_DEVICE static void load_residents(const Params& params, const WorkItem& item, int group,
                                       typename L::Resident& target, uint64_t& filled) {
    const uint32_t address = ptx::shared_address(&target);
    ptx::barrier_arrive_expecting(filled, sizeof target);
    load_panels<typename L::ResidentFirst, L::kElementBytes>(
        address, params.resident[0].map, origin(params.resident[0], item, group), filled,
        ptx::Eviction::kFirst);
    if constexpr (L::kResidents == 2) {
      load_panels<typename L::ResidentSecond, L::kElementBytes>(
          address + L::ResidentFirst::kBytes, params.resident[1].map,
          origin(params.resident[1], item, group), filled, ptx::Eviction::kFirst);
    }
  }
};

}  // namespace oneflash::sm90
