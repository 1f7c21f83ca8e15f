// What both passes for wide heads share: the roles, and a consumer's products.
#pragma once

#include "kernels/ptx/matrix.cuh"
#include "kernels/wgmma/products.cuh"
#include "kernels/wgmma/wide_producer.cuh"

namespace oneflash::wgmma {

// The warpgroup that sums half `kHalf` of the results.
template <KernelSpec kSpec, int kHalf>
class WideConsumer {
 public:
  using L = WideLayout<kSpec>;
  using Scores = float[kSpec.columns / 2];
  using Probs = uint32_t[kSpec.columns / 16][4];

  OF_DEVICE explicit WideConsumer(const Params& params)
      : cursor(SlotCursor<kSpec>::first(params)) {}

  // Waits for the thread block's tile with that count, and its rows. Returns false after the last.
  OF_DEVICE static bool await_tile(uint32_t count) {
    ptx::barrier_wait(shared().tile.full[0], count % 2);
    return ptx::any(shared().tasks[count % kTaskSlots].exists);
  }
  // Call once for each tile, when no product will read its rows any more.
  OF_DEVICE static void release_rows() { release(shared().tile.empty[0]); }

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }
  OF_DEVICE static int thread() { return ptx::thread_index() % kWarpgroupThreads; }
  OF_DEVICE static int lane_row() { return thread() / 32 * 16 + ptx::fresh_lane() / 4; }

  OF_DEVICE static void meet(Meeting meeting) {
    ptx::named_sync_unaligned(meeting, 2 * kWarpgroupThreads);
  }
  OF_DEVICE static void announce(Meeting meeting) {
    ptx::named_arrive(meeting, 2 * kWarpgroupThreads);
  }
  OF_DEVICE static void meet_own_warps() {
    ptx::named_sync(kFirstConsumer + kHalf, kWarpgroupThreads);
  }

  // Piece `n` of those that a thread hands to its twin. A warp's lie in its own rows of the tile.
  static constexpr int kHandedPieces = L::Handed::kBytes / kWarpgroupThreads / 16;
  OF_DEVICE static tile::Words4& handed(int buffer, int n) {
    return reinterpret_cast<tile::Words4*>(
        shared().handed[buffer].bytes)[(thread() / 32 * kHandedPieces + n) * 32 + tile::lane()];
  }

  OF_DEVICE static void await(Slot slot) {
    ptx::barrier_wait(shared().slots.full[slot.index], slot.full_parity);
  }
  OF_DEVICE static void release(Slot slot) { release(shared().slots.empty[slot.index]); }

  // Issues S = Q K^T, or for `kWhich` 1 dP = dO V^T: a group for each half when its slot is full.
  template <int kWhich>
  OF_DEVICE void gemm_scores(Scores& scores) const {
    gemm_half<kWhich>(scores, L::kFirstHalf, true);
    gemm_half<kWhich>(scores, 1 - L::kFirstHalf, false);
  }

  // With `fresh` it overwrites the scores.
  template <int kWhich>
  OF_DEVICE void gemm_half(Scores& scores, int half, bool fresh) const {
    const Slot slot = kWhich == 0 ? cursor.keys(half) : cursor.values(half);
    await(slot);
    ptx::wgmma_fence();
    add_scores(scores, shared().rows[2 * kWhich + half], shared().columns[slot.index], fresh);
    if constexpr (L::kHasTail && kWhich == 0) {
      if (half == L::kFirstHalf) {
        add_scores(scores, shared().rows_tail, shared().tails[slot.index / 2], false);
      }
    }
    ptx::wgmma_commit();
  }

  // sums += probs * columns, without the fence and the commit.
  template <int kSize, typename Columns>
  OF_DEVICE static void add_sum(float (&sums)[kSize], const Probs& probs, const Columns& columns) {
    OF_UNROLL
    for (int step = 0; step < kSpec.columns / 16; ++step) {
      ptx::Wgmma<2 * kSize>::template run<kSpec.dtype, true>(
          sums, probs[step], Columns::down_columns(ptx::shared_address(&columns), step), true);
    }
  }

  // Where a buffer never changes, ptxas would keep every step's descriptor in registers for good.
  OF_DEVICE uint32_t address_of(const auto& tile) const {
    return ptx::shared_address(&tile) + (cursor.step >> 31);
  }

  SlotCursor<kSpec> cursor;

 private:
  OF_DEVICE static void release(uint64_t& empty) {
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive(empty);
  }

  template <typename Rows, typename Columns>
  OF_DEVICE void add_scores(Scores& scores, const Rows& rows, const Columns& columns,
                            bool fresh) const {
    OF_UNROLL
    for (int step = 0; step < Rows::kRowSteps; ++step) {
      ptx::Wgmma<kSpec.columns>::template run<kSpec.dtype, false, false>(
          scores, Rows::along_rows(address_of(rows), step),
          Columns::along_rows(ptx::shared_address(&columns), step), step != 0 || !fresh);
    }
  }
};

template <KernelSpec kSpec, typename Pass, int kHalf>
OF_DEVICE void consume_tiles(const Params& params) {
  ptx::grow_registers<Pass::kRegisters[kHalf]>();
  WideConsumer<kSpec, kHalf> consumer(params);
  for (uint32_t count = 0; consumer.await_tile(count); ++count) {
    Pass::consume(params,
                  reinterpret_cast<const Task&>(consumer.shared().tasks[count % kTaskSlots].task),
                  consumer);
  }
}

// `Pass::consume(params, task, consumer)` is the kernel proper, and gets `Pass::kRegisters[half]`.
template <KernelSpec kSpec, typename Pass>
OF_DEVICE void run_wide(const Params& params) {
  constexpr int kAtLaunch = 168;
  auto& shared = ptx::shared_memory<typename WideLayout<kSpec>::Shared>();
  if (ptx::thread_index() == 0) {
    ptx::barrier_init(shared.tile.full[0], 4);
    ptx::barrier_init(shared.tile.empty[0], 8);
    for (uint64_t& barrier : shared.slots.full) ptx::barrier_init(barrier, 1);
    for (uint64_t& barrier : shared.slots.empty) ptx::barrier_init(barrier, 4);
  }
  ptx::sync_block();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const int warp = blockwise::warp_index();
  if (warp < 4) {
    ptx::shrink_registers<3 * kAtLaunch - Pass::kRegisters[0] - Pass::kRegisters[1]>();
    WideProducer<kSpec>::run(params);
  } else if (warp < 8) {
    consume_tiles<kSpec, Pass, 0>(params);
  } else {
    consume_tiles<kSpec, Pass, 1>(params);
  }
}

}  // namespace oneflash::wgmma
