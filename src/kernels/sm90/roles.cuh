// How every Hopper attention kernel starts.
#pragma once

#include "kernels/sm90/consumer.cuh"
#include "kernels/sm90/loader.cuh"
#include "kernels/sm90/sweeper.cuh"

namespace oneflash::sm90 {

// Nothing else writes the rows of Q that GQA packing leaves idle. Stale values there could make a
// warp redo its softmax, and so change the bits of its other rows.
template <KernelSpec kSpec>
OF_DEVICE void clear_idle_rows(const GqaPacking& packing, typename Layout<kSpec>::Shared& shared) {
  constexpr int kRowPieces = tile::kPanelWidth / 16;
  if (packing.rows_in_use() == kWarpgroupRows) return;
  auto* pieces = reinterpret_cast<tile::Words4*>(shared.resident);
  for (uint32_t piece = ptx::thread_index(); piece < sizeof shared.resident / 16;
       piece += Layout<kSpec>::kThreads) {
    if (static_cast<int32_t>(piece / kRowPieces % kWarpgroupRows) >= packing.rows_in_use()) {
      pieces[piece] = {};
    }
  }
  ptx::fence_async_shared();  // wgmma will read them
}

// What the last producer warp does differs from kernel to kernel.
template <KernelSpec kSpec>
OF_DEVICE void run_spare_warp(const Params& params, typename Layout<kSpec>::Shared& shared) {
  if constexpr (kSpec.adds_dq) {
    Sweeper<kSpec>::run(params, shared);
  } else if constexpr (Layout<kSpec>::kGathers) {
    gather_tiles<kSpec, kVdo>(params, shared);
  } else if constexpr (kSpec.has(Feature::kPaged)) {
    if (params.problem.cache.paged()) Loader<kSpec>::run_for_paged_values(params, shared);
  } else {
    if (params.runs_beside) ptx::pdl_wait();  // so that this kernel's end implies theirs
  }
}

template <KernelSpec kSpec>
OF_DEVICE void run_producer(const Params& params, typename Layout<kSpec>::Shared& shared,
                            int warp) {
  if (warp == 0) {
    if constexpr (Layout<kSpec>::kGathers) {
      gather_tiles<kSpec, kQk>(params, shared);
    } else {
      Loader<kSpec>::run(params, shared);
    }
  } else if (warp == 1) {
    Planner<kSpec>::run(params, shared);
  } else if (warp == 2) {
    if (ptx::elect_one()) Mover<kSpec>::run(params, shared);
  } else {
    run_spare_warp<kSpec>(params, shared);
  }
}

template <KernelSpec kSpec>
OF_DEVICE void init_barriers(typename Layout<kSpec>::Shared& shared) {
  using L = Layout<kSpec>;
  const auto init = [](auto& pipeline, uint32_t releasing_warps) {
    for (uint64_t& barrier : pipeline.full) ptx::barrier_init(barrier, 1);
    for (uint64_t& barrier : pipeline.empty) ptx::barrier_init(barrier, releasing_warps);
  };
  for (auto& pipeline : shared.resident_pipeline) init(pipeline, 4);
  init(shared.qk_pipeline, 4 * L::kWarpgroups);
  init(shared.vdo_pipeline, 4 * L::kWarpgroups);
  for (uint64_t& barrier : shared.tile_announced) ptx::barrier_init(barrier, 1);
  ptx::barrier_init(shared.tile_wanted, 1);
  if constexpr (kSpec.adds_dq) {
    for (uint64_t& barrier : shared.tile_added) ptx::barrier_init(barrier, 4 * L::kWarpgroups);
    ptx::barrier_init(shared.tiles_ended, 1);
    ptx::barrier_init(shared.sweeper_ended, 1);
  }
  if constexpr (kSpec.paired) {
    for (uint64_t& barrier : shared.pairing.tile_claimed) ptx::barrier_init(barrier, 1);
    for (auto& pipeline : shared.pairing.probs_pipeline) init(pipeline, 1);
  }
  ptx::fence_async_shared();  // the copies will signal these barriers
}

// Sets up the barriers and gives each warp its role. `mainloop(consumer)` is the kernel proper.
template <KernelSpec kSpec, typename Mainloop>
OF_DEVICE void run_roles(const Params& params, Mainloop mainloop) {
  using L = Layout<kSpec>;
  auto& shared = ptx::shared_memory<typename L::Shared>();
  if (ptx::thread_index() == 0) {
    init_barriers<kSpec>(shared);
  } else if (ptx::thread_index() == 32) {
    for (int i = 0; i < L::kResidents; ++i) {
      ptx::prefetch_map(params.maps[kResidentMap + operand_for<kSpec>(i)]);
    }
    for (int i = 0; i < 2 && !L::kGathers; ++i) ptx::prefetch_map(params.maps[kStreamedMap + i]);
  }
  if constexpr (kSpec.split_kv) clear_idle_rows<kSpec>(params.schedule.packing, shared);
  kSpec.paired ? ptx::sync_cluster() : ptx::sync_block();
  if (kSpec.adds_dq || !params.runs_beside) ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  // The shuffle lets the compiler keep all that follows from the warp in uniform registers.
  const int warp = ptx::shuffle(ptx::thread_index() / 32, 0);
  if (warp < 4) {
    ptx::shrink_registers<L::kProducerRegisters>();
    run_producer<kSpec>(params, shared, warp);
  } else {
    ptx::grow_registers<L::kConsumerRegisters>();
    Consumer<kSpec> consumer(params, shared, warp / 4 - 1);
    mainloop(consumer);
    if (kSpec.paired) ptx::sync_cluster();  // the other block may still be releasing stages
  }
}

}  // namespace oneflash::sm90
