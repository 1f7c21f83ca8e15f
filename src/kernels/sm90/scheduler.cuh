// The producer warp that claims tiles, announces them, loads their resident operands and stores
// the results that were staged in their place.
#pragma once

#include "core/visibility.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/layout.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::sm90 {

// Chunks count as an option here: their division would slow every tile.
template <KernelSpec kSpec>
OF_DEVICE Band band_of(const Problem& problem, const Sequence& sequence) {
  Window window = problem.window;
  if (!kSpec.options) window.chunk = 0;
  return {window, sequence.queries.length, sequence.keys.length};
}

// Copies a box of rows into each panel of `Target`.
template <typename Target, int kElementBytes>
OF_DEVICE void load_panels(uint32_t address, const TensorMap& map, BoxOrigin at, uint64_t& barrier,
                           ptx::Eviction eviction) {
  OF_UNROLL
  for (int panel = 0; panel < Target::kPanels; ++panel) {
    ptx::load_box(address + panel * Target::kPanelBytes, map, at, barrier, eviction);
    at.column += tile::kPanelWidth / kElementBytes;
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
    if (schedule.counter != nullptr && tile::lane() == 0) {
      index = ptx::atomic_add(schedule.counter, 1U);
    }
    return ptx::grid_size() + ptx::shuffle(index, 0);
  }

  // Returns false if the item has no rows.
  OF_DEVICE static bool describe(const Params& params, uint32_t index, Tile& tile) {
    const WorkItem item = work_item(params.problem, params.schedule, index);
    if (!ptx::any(item.has_work(kByKeys))) return false;
    if (!ptx::elect_one()) return true;
    const Problem& problem = params.problem;
    const SequenceSpan& span = item.rows(kByKeys);
    const Range rows{max_of(item.row, 0), min_of(item.row + kSpec.rows, span.length)};
    tile.item = item;
    tile.seen = band_of<kSpec>(problem, item.sequence).template seen_by_any<kByKeys>(rows);
    if (!kByKeys) tile.lse = problem.lse.at<float>(span.entry, span.start, item.head);
    if (kSpec.dq) tile.delta = problem.grad.delta.at<float>(span.entry, span.start, item.head);
    if (kSpec.adds_dq) {
      tile.dq_sums = params.dq_sums +
                     DqSums::offset(problem, DqSums::first_block(problem, item, kSpec.columns), 0);
    }
    if constexpr (L::kNarrow) {
      const int32_t kv_head = item.head / problem.group;
      tile.scale = problem.scale * tile::descale_of(problem.q_descale, item.batch, kv_head) *
                   tile::descale_of(problem.k_descale, item.batch, kv_head);
      tile.value_descale = tile::descale_of(problem.v_descale, item.batch, kv_head);
    }
    if (L::kForward) tile.sink = attention::sink_of(problem, item.head);
    OF_UNROLL
    for (int which = 0; which < (L::kStagesResults ? 0 : 2); ++which) {
      const Tensor& result = result_tensor(problem, kSpec.dq, kByKeys, which);
      tile.results[which] = result.at<uint16_t>(span.entry, span.start, item.head);
    }
    return true;
  }

  OF_DEVICE static void announce(const Params& params, typename L::Shared& shared, const Tile& tile,
                                 uint32_t count) {
    ptx::barrier_arrive(shared.tile_announced);
    // Their buffer may be free only at the last moment.
    if (tile.exists && count >= kSpec.resident_stages) prefetch_residents(params, tile.item);
    const uint32_t stage = count % kSpec.resident_stages;
    OF_NO_UNROLL
    for (int group = 0; group < L::kGroups; ++group) {
      reclaim(params, shared, count, group);
      uint64_t& filled = shared.resident_ring[group].filled[stage];
      if (tile.exists) {
        load_residents(params, tile.item, group, shared.resident[stage][group], filled);
      } else {
        ptx::barrier_arrive(filled);
      }
    }
    OF_NO_UNROLL
    for (int n = L::kGroups; !tile.exists && n < L::kGroups * kSpec.resident_stages; ++n) {
      reclaim(params, shared, count + n / L::kGroups, n % L::kGroups);
    }
  }

  // Frees a warpgroup's buffer for the `count`th tile, storing the results that it holds.
  OF_DEVICE static void reclaim(const Params& params, typename L::Shared& shared, uint32_t count,
                                int group) {
    if (count < kSpec.resident_stages) return;
    const auto cursor = tile::RingCursor<kSpec.resident_stages>::at(count);
    ptx::barrier_wait(shared.resident_ring[group].drained[cursor.stage], cursor.drained_parity());
    const WorkItem& item = shared.tiles[(count - kSpec.resident_stages) % L::kTiles].item;
    if (!L::kStagesResults || item.row + group * kGroupRows < 0) return;
    const uint32_t address = ptx::shared_address(&shared.resident[cursor.stage][group]);
    store_result<0>(params, item, group, address);
    store_result<1>(params, item, group, address);
    ptx::bulk_commit();
    ptx::bulk_wait_read<0>();
  }

  template <int kWhich>
  OF_DEVICE static void store_result(const Params& params, const WorkItem& item, int group,
                                     uint32_t address) {
    using Result = typename L::template Result<kWhich>;
    BoxOrigin at = origin(params.results[kWhich], item, group);
    OF_UNROLL
    for (int panel = 0; panel < (L::has_result(kWhich) ? Result::kPanels : 0); ++panel) {
      at.column = panel * tile::kPanelWidth / 2;
      ptx::store_box(params.results[kWhich].map, at,
                     address + L::result_offset(kWhich) + panel * Result::kPanelBytes);
    }
  }

  // A warpgroup whose rows lie before the sequence gets the first rows.
  OF_DEVICE static BoxOrigin origin(const MappedTensor& tensor, const WorkItem& item, int group) {
    const SequenceSpan& span = item.rows(kByKeys);
    BoxOrigin at = tensor.origin(span.entry, span.start, span.length, item.head);
    at.row += max_of(item.row + group * kGroupRows, 0);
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
    ptx::barrier_arrive_expecting(filled, L::kResidentBytes);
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
