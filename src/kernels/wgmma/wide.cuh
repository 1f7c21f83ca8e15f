// What both passes for wide heads share: the roles, the producers, and a consumer's products.
#pragma once

#include "kernels/blockwise/loader.cuh"
#include "kernels/blockwise/softmax_step.cuh"
#include "kernels/ptx/matrix.cuh"
#include "kernels/wgmma/layout.h"
#include "kernels/wgmma/products.cuh"

namespace oneflash::wgmma {

using blockwise::Block;
using blockwise::Params;
using blockwise::Task;

inline constexpr int kWarpgroupThreads = 128;

// Which slots a block is in.
struct SlotCursor {
  bool values_are_in_keys;
  uint32_t step = 0;

  OF_DEVICE int keys(int half) const {
    return half + static_cast<int>(values_are_in_keys ? step % 2 * 2 : 0);
  }
  OF_DEVICE int values(int half) const { return values_are_in_keys ? keys(half) : 2 + half; }
  OF_DEVICE uint32_t full_parity() const { return (values_are_in_keys ? step / 2 : step) % 2; }
};

template <KernelSpec kSpec>
OF_DEVICE void produce(const Params& params, const Task& task, int slot) {
  using L = WideLayout<kSpec>;
  auto& shared = ptx::shared_memory<typename L::Shared>();
  const blockwise::Loader<kSpec, 32> loader(params, task);
  blockwise::Progress<kSpec> progress(params.problem, task);
  const int half = slot % 2;
  const Range clear = task.band.seen_by_all<false>(task.tokens_of<kSpec>(0, kSpec.rows));
  for (SlotCursor cursor{params.values_are_in_keys}; progress.advance(params.problem, task);
       ++cursor.step) {
    if (cursor.keys(half) != slot && cursor.values(half) != slot) continue;
    const Block& block = progress.current();
    const int which = cursor.keys(half) == slot ? 0 : 1;
    const bool has_tail = L::kHasTail && which == 0 && half == 1;
    const auto found = loader.template find_columns<kSpec.columns>(which, block);
    const auto tail =
        has_tail ? loader.template find_columns<kSpec.columns>(blockwise::kTail, block) : found;
    const bool masked =
        L::kIndexed ? found.lacks_rows() : blockwise::needs_mask<kSpec>(block, clear);
    ptx::barrier_wait(shared.slots.empty[slot], cursor.full_parity() ^ 1);
    if (L::kForward && ptx::elect_one()) shared.needs_mask[slot] = masked;
    loader.template load_columns<typename L::ColumnsHalf>(shared.columns[slot].bytes, which, block,
                                                          found, half * kHalfColumns);
    if (has_tail) {
      loader.template load_columns<typename L::ColumnsTail>(shared.tails[slot / 2].bytes,
                                                            blockwise::kTail, block, tail, 0);
    }
    ptx::copy_commit();
    ptx::copy_wait<0>();
    ptx::fence_async_shared();
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive(shared.slots.full[slot]);
  }
}

// The warpgroup that sums half `kHalf` of the results.
template <KernelSpec kSpec, int kHalf>
class WideConsumer {
 public:
  using L = WideLayout<kSpec>;
  using Scores = float[kSpec.columns / 2];
  using Probs = uint32_t[kSpec.columns / 16][4];

  OF_DEVICE WideConsumer(const Params& params, const Task& task)
      : cursor{params.values_are_in_keys} {
    const blockwise::Loader<kSpec, kWarpgroupThreads> loader(params, task);
    OF_UNROLL
    for (int which = 0; which < (L::kForward ? 1 : 2); ++which) {
      loader.template load_rows<typename L::RowsHalf>(shared().rows[2 * which + kHalf].bytes, which,
                                                      0, kHalf * kHalfColumns);
    }
    if constexpr (L::kHasTail && kHalf == 1) {
      loader.template load_rows<typename L::RowsTail>(shared().rows_tail.bytes, blockwise::kTail);
    }
    ptx::copy_commit();
    ptx::copy_wait<0>();
    ptx::fence_async_shared();
    meet(kLoaded);
  }

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }
  OF_DEVICE static int thread() { return ptx::thread_index() % kWarpgroupThreads; }
  OF_DEVICE static int lane_row() { return thread() / 32 * 16 + tile::lane_row(); }

  // Named barriers of both warpgroups.
  enum Meeting { kLoaded = 1, kHanded, kTaken };
  OF_DEVICE static void meet(Meeting meeting) { ptx::named_sync(meeting, 2 * kWarpgroupThreads); }
  OF_DEVICE static void announce(Meeting meeting) {
    ptx::named_arrive(meeting, 2 * kWarpgroupThreads);
  }
  OF_DEVICE static void meet_own_warps() { ptx::named_sync(kTaken + 1 + kHalf, kWarpgroupThreads); }

  // Piece `n` of the four that a thread hands to its twin. A warp's lie in its own rows of the
  // tile.
  OF_DEVICE static tile::Words4& handed(int buffer, int n) {
    return reinterpret_cast<tile::Words4*>(
        shared().handed[buffer].bytes)[(thread() / 32 * 4 + n) * 32 + tile::lane()];
  }

  OF_DEVICE void await(int slot) const {
    ptx::barrier_wait(shared().slots.full[slot], cursor.full_parity());
  }
  OF_DEVICE static void release(int slot) {
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive(shared().slots.empty[slot]);
  }

  // Issues S = Q K^T, or for `kWhich` 1 dP = dO V^T: a group for each half when its slot is full.
  // The second half comes first, since its slot is the first to be free again.
  template <int kWhich>
  OF_DEVICE void gemm_scores(Scores& scores) const {
    OF_UNROLL
    for (int half = 1; half >= 0; --half) {
      const int slot = kWhich == 0 ? cursor.keys(half) : cursor.values(half);
      await(slot);
      ptx::wgmma_fence();
      add_scores(scores, shared().rows[2 * kWhich + half], shared().columns[slot], half == 1);
      if (L::kHasTail && kWhich == 0 && half == 1) {
        add_scores(scores, shared().rows_tail, shared().tails[slot / 2], false);
      }
      ptx::wgmma_commit();
    }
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

  SlotCursor cursor;

 private:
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

// `Pass::consume<half>(params, task)` is the kernel proper, and gets `Pass::kRegisters[half]`.
template <KernelSpec kSpec, typename Pass>
OF_DEVICE void run_wide(const Params& params) {
  constexpr int kAtLaunch = 168;
  auto& shared = ptx::shared_memory<typename WideLayout<kSpec>::Shared>();
  Task claimed;
  if (!claimed.claim<kSpec>(params)) return;
  const Task& task = claimed.copied_to(shared.task);
  auto& slots = shared.slots;
  if (ptx::thread_index() < kSlots) {
    ptx::barrier_init(slots.full[ptx::thread_index()], 1);
    ptx::barrier_init(slots.empty[ptx::thread_index()], 4);
  }
  ptx::sync_block();
  const int warp = blockwise::warp_index();
  if (warp < 4) {
    ptx::shrink_registers<3 * kAtLaunch - Pass::kRegisters[0] - Pass::kRegisters[1]>();
    produce<kSpec>(params, task, warp);
  } else if (warp < 8) {
    ptx::grow_registers<Pass::kRegisters[0]>();
    Pass::template consume<0>(params, task);
  } else {
    ptx::grow_registers<Pass::kRegisters[1]>();
    Pass::template consume<1>(params, task);
  }
}

}  // namespace oneflash::wgmma
