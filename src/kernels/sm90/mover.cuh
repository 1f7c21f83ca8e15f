// The producer warp that loads each tile's resident operands, and stores the results that were
// staged in their place.
#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/dq_progress.cuh"
#include "kernels/tile/fragment.cuh"

namespace oneflash::sm90 {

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

// The operand that takes the place of kQk or kVdo. The second block of a paired backward swaps
// them.
template <KernelSpec kSpec>
OF_DEVICE int operand_for(int which) {
  return kSpec.paired ? which ^ static_cast<int>(ptx::cluster_rank()) : which;
}

// Waits for the announcement of the block's `count`th tile.
template <KernelSpec kSpec>
OF_DEVICE const Tile& announced_tile(typename Layout<kSpec>::Shared& shared, uint32_t count) {
  const auto state = tile::PipelineState<Layout<kSpec>::kTiles>::at(count);
  ptx::barrier_wait(shared.tile_announced[state.stage], state.full_parity());
  return shared.tiles[state.stage];
}

template <KernelSpec kSpec>
class Mover {
 public:
  using L = Layout<kSpec>;
  static constexpr bool kByKeys = kSpec.rows_are_keys();

  // One lane runs it.
  OF_DEVICE static void run(const Params& params, typename L::Shared& shared) {
    uint32_t count = 0;
    for (bool exists = true; exists; ++count) {
      const Tile& tile = announced_tile<kSpec>(shared, count);
      exists = tile.exists;
      const uint32_t stage = count % kSpec.resident_stages;
      if constexpr (kSpec.adds_dq) {
        exists ? await_clear_sums(params, tile.item) : ptx::barrier_arrive(shared.tiles_ended);
      }
      OF_NO_UNROLL
      for (int warpgroup = 0; warpgroup < L::kWarpgroups; ++warpgroup) {
        reclaim(params, shared, count, warpgroup);
        uint64_t& full = shared.resident_pipeline[warpgroup].full[stage];
        if (exists) {
          load_residents(params, tile, warpgroup, shared.resident[stage][warpgroup], full);
        } else {
          ptx::barrier_arrive(full);
        }
      }
      if (kSpec.adds_dq && count != 0) report_added(params, shared, count - 1);
    }
    OF_NO_UNROLL
    for (int n = 0; n < L::kWarpgroups * (kSpec.resident_stages - 1); ++n) {
      reclaim(params, shared, count + n / L::kWarpgroups, n % L::kWarpgroups);
    }
  }

  // Brings a tile's resident operands into L2.
  OF_DEVICE static void prefetch(const Params& params, const Tile& tile) {
    OF_NO_UNROLL
    for (int box = 0; box < L::kWarpgroups * L::kResidents; ++box) {
      const int which = operand_for<kSpec>(box % L::kResidents);
      BoxOrigin at = resident_origin(params, which, tile, box / L::kResidents);
      for (; at.column < (which == 0 ? kSpec.head_dim : kSpec.value_dim);
           at.column += tile::kPanelWidth / L::kElementBytes) {
        ptx::prefetch_box(params.maps[kResidentMap + which], at);
      }
    }
  }

 private:
  // Without its resident operands, the consumers cannot start on a tile.
  OF_DEVICE static void await_clear_sums(const Params& params, const WorkItem& item) {
    const DqProgress<kSpec> progress(params, item, item.head);
    while (!progress.is_cleared()) ptx::pause();
  }

  // The consumers leave this to the mover, because its fence takes long.
  OF_DEVICE static void report_added(const Params& params, typename L::Shared& shared,
                                     uint32_t count) {
    const auto state = tile::PipelineState<2>::at(count);
    ptx::barrier_wait(shared.tile_added[state.stage], state.full_parity());
    const WorkItem& item = shared.tiles[count % L::kTiles].item;
    DqProgress<kSpec>(params, item, item.head).advance();
  }

  // Frees a warpgroup's buffer for the `count`th tile, storing the results that it holds.
  OF_DEVICE static void reclaim(const Params& params, typename L::Shared& shared, uint32_t count,
                                int warpgroup) {
    if (count < kSpec.resident_stages) return;
    const auto state = tile::PipelineState<kSpec.resident_stages>::at(count);
    ptx::barrier_wait(shared.resident_pipeline[warpgroup].empty[state.stage], state.empty_parity());
    const Tile& tile = shared.tiles[(count - kSpec.resident_stages) % L::kTiles];
    const WorkItem& item = tile.item;
    if (!L::kStagesResults || first_row(params, item, warpgroup) < 0) return;
    // The consumers write partial results themselves.
    if (kByKeys ? params.gqa_splits > 1 : kSpec.split_kv && tile.split.is_partial()) return;
    const uint32_t address = ptx::shared_address(&shared.resident[state.stage][warpgroup]);
    store_result<0>(params, item, warpgroup, address);
    store_result<1>(params, item, warpgroup, address);
    ptx::bulk_commit();
    ptx::bulk_wait_read<0>();
  }

  template <int kWhich>
  OF_DEVICE static void store_result(const Params& params, const WorkItem& item, int warpgroup,
                                     uint32_t address) {
    using Result = typename L::template Result<kWhich>;
    BoxOrigin at = origin(params, kResultMap + kWhich, item, warpgroup);
    OF_UNROLL
    for (int panel = 0; panel < (L::has_result(kWhich) ? Result::kPanels : 0); ++panel) {
      at.column = panel * tile::kPanelWidth / 2;
      ptx::store_box(params.maps[kResultMap + kWhich], at,
                     address + L::result_offset(kWhich) + panel * Result::kPanelBytes);
    }
  }

  OF_DEVICE static int32_t first_row(const Params& params, const WorkItem& item, int warpgroup) {
    return item.row +
           warpgroup * (kSpec.split_kv ? params.schedule.packing.tokens : kWarpgroupRows);
  }

  // A warpgroup whose rows lie before the sequence gets the first rows.
  OF_DEVICE static BoxOrigin origin(const Params& params, int map, const WorkItem& item,
                                    int warpgroup) {
    const SequenceSpan& span = item.rows(kByKeys);
    BoxOrigin at = params.addressing[map].origin(span.entry, span.start, span.length, item.head);
    at.row += max_of(first_row(params, item, warpgroup), 0);
    return kSpec.split_kv ? at.with_heads_inside() : at;
  }

  OF_DEVICE static BoxOrigin resident_origin(const Params& params, int which, const Tile& tile,
                                             int warpgroup) {
    BoxOrigin at = origin(params, kResidentMap + which, tile.item, warpgroup);
    if (kByKeys) at.head = tile.resident_head;
    return at;
  }

  OF_DEVICE static void load_residents(const Params& params, const Tile& tile, int warpgroup,
                                       typename L::Resident& target, uint64_t& full) {
    const uint32_t address = ptx::shared_address(&target);
    const int rows = kSpec.split_kv ? params.schedule.packing.rows_in_use() : kWarpgroupRows;
    const auto eviction = params.hints_to_l2 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
    ptx::barrier_arrive_expecting(full, L::kResidentBytes / kWarpgroupRows * rows);
    const int first = operand_for<kSpec>(kQk);
    load_panels<typename L::ResidentQk, L::kElementBytes>(
        address, params.maps[kResidentMap + first], resident_origin(params, first, tile, warpgroup),
        full, eviction);
    if constexpr (L::kResidents == 2) {
      load_panels<typename L::ResidentVdo, L::kElementBytes>(
          address + L::ResidentQk::kBytes, params.maps[kResidentMap + kVdo],
          resident_origin(params, kVdo, tile, warpgroup), full, eviction);
    }
  }
};

}  // namespace oneflash::sm90
