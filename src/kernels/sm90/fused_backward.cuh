// The backward pass in one kernel, for long sequences: five products for each block, where the
// kernels of backward.cuh need seven. It is the dk and dv kernel, which also multiplies each
// block's dS by its keys and adds that to float32 sums of dq in global memory, in no fixed order.
// sweeper.cuh clears and rounds those.
//
// That product sums over both warpgroups' keys, so dS goes through shared memory, and each
// warpgroup computes half of the result. They do so one turn late, so neither waits for the other.
#pragma once

#include "kernels/sm90/backward_steps.cuh"
#include "kernels/sm90/roles.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct FusedBackward {
  using Layout = sm90::Layout<kSpec>;
  using Params = sm90::Params;

  OF_DEVICE static void run(const Params& params) {
    run_roles<kSpec>(params, [&](Consumer<kSpec>& consumer) { consume(params, consumer); });
  }

 private:
  using Steps = BackwardSteps<kSpec>;
  using Shared = typename Layout::Shared;
  using Piece = float[DqSums::kPieceFloats / kGroupThreads];
  using DsTile = tile::SwizzledTile<kSpec.rows, kSpec.columns * 2>;
  using KeyTile = typename Layout::ResidentFirst;
  static_assert(kSpec.adds_dq && Layout::kGroups == 2 && kSpec.resident_stages == 1);
  static_assert(DsTile::kPanels * KeyTile::kPanels == 2, "a block's dq must be two pieces");

  // A block whose dS is in shared memory.
  struct Share {
    static constexpr uint32_t kNone = ~0U;

    uint32_t index;  // its number within the sequence, times the heads, plus its head
    uint32_t buffer;

    OF_DEVICE float* sums(const Tile& tile) const {
      return index == kNone ? nullptr : tile.dq_sums + int64_t{index} * DqSums::kBlockFloats;
    }
  };

  OF_DEVICE static void consume(const Params& params, Consumer<kSpec>& consumer) {
    typename Steps::Sums sums{};
    Share due{};
    for (consumer.leave_tile(); consumer.await_tile();) {
      run_tile(params, consumer, sums, due);
      consumer.take_turn();
      Piece piece = {};
      issue_piece(consumer, piece, due.buffer);
      await_products<0>(piece);
      consumer.pass_turn();
      if (consumer.group() == 1) release_keys();
      stage_piece(piece);
      ptx::fence_async_shared();  // TMA will read the piece
      add_staged_piece(due.sums(consumer.tile()));
      consumer.leave_tile();
      Steps::write_rows(params, consumer, sums);
      consumer.complete_additions();
    }
    Sweeper<kSpec>::take_over(params, shared(), consumer_thread() / 32);
  }

  // Leaves the tile's last block `due`.
  OF_DEVICE static void run_tile(const Params& params, Consumer<kSpec>& consumer,
                                 typename Steps::Sums& sums, Share& due) {
    const Problem& problem = params.problem;
    typename Steps::Scores scores = {};
    typename Steps::Scores dp = {};
    consumer.first.await();
    consumer.second.await();
    consumer.take_turn();
    consumer.template issue_scores<0>(scores);
    consumer.template issue_scores<1>(dp);
    consumer.pass_turn();
    typename Steps::Rows rows{};
    rows.begin(problem, consumer.tile().item, consumer.lane_row());
    auto outlook = Steps::look_ahead(problem, consumer, rows);
    due.index = Share::kNone;
    await_products<0>(scores, dp);

    for (bool fresh = true;; fresh = false) {
      const Block& block = outlook.block;
      const bool last = block.is_last();
      // A tile that sees nothing may have no queries, and so no sums.
      const uint32_t index = ptx::shuffle(
          block.mask_state == TileMask::kHidden
              ? Share::kNone
              : static_cast<uint32_t>(block.column) / kSpec.columns * problem.heads + block.head,
          0);
      typename Steps::Weighed weighed;
      Steps::weigh(params, consumer, rows, outlook, scores, dp, sums, weighed);
      if (OF_RARELY(!outlook.ready && !last)) {
        consumer.first.await();
        consumer.second.await();
      }

      consumer.take_turn(consumer.zero_after(weighed.p, weighed.ds));
      // In S's registers, which are idle: left to itself, ptxas picks others and spills.
      auto& piece = reinterpret_cast<Piece&>(scores);
      issue_piece(consumer, piece, due.buffer);
      share_ds(consumer, weighed.ds, due.buffer ^ 1);
      consumer.template issue_sum<1>(sums.second, weighed.p, outlook.second_stage, fresh);
      consumer.template issue_sum<0>(sums.first, weighed.ds, outlook.first_stage, fresh);
      await_products<2>(piece);
      stage_piece(piece);
      await_products<1>(sums.second, weighed.p);
      consumer.second.release(outlook.second_stage);
      // After a tile's last block these use stale operands, as in the forward.
      consumer.template issue_scores<0>(scores);
      await_products<1>(sums.first, weighed.ds);
      consumer.first.release(outlook.first_stage);
      consumer.template issue_scores<1>(dp);
      ptx::fence_async_shared();  // TMA will read the piece, and the next turn's wgmma dS
      consumer.pass_turn();

      add_staged_piece(due.sums(consumer.tile()));
      due = {index, due.buffer ^ 1};
      outlook = Steps::look_ahead(problem, consumer, rows, !last);
      await_products<Steps::kOverlaps ? 1 : 0>(scores);
      if constexpr (!Steps::kOverlaps) pin_all(dp);
      if (last) break;
    }
    await_products<0>(dp);
  }

  OF_DEVICE static Shared& shared() { return ptx::shared_memory<Shared>(); }

  OF_DEVICE static void share_ds(const Consumer<kSpec>& consumer, const typename Steps::Weights& ds,
                                 uint32_t buffer) {
    const uint32_t address = ptx::shared_address(&shared().ds[buffer]) +
                             DsTile::offset(consumer.group() * kGroupRows, 0) +
                             Consumer<kSpec>::template matrix_offset<DsTile>(0);
    OF_UNROLL
    for (int step = 0; step < kSpec.columns / 16; ++step) {
      ptx::store_matrices((address ^ step % 4 * 32) + step / 4 * DsTile::kPanelBytes, ds[step]);
    }
  }

  // Issues piece = dS^T * K, for this warpgroup's panel of whichever of the two has two.
  OF_DEVICE static void issue_piece(const Consumer<kSpec>& consumer, Piece& piece,
                                    uint32_t buffer) {
    constexpr int kSteps = kGroupRows / 16;
    const uint32_t ds = ptx::shared_address(&shared().ds[buffer]) +
                        consumer.group() * (DsTile::kPanels - 1) * DsTile::kPanelBytes;
    const uint32_t keys = ptx::shared_address(&shared().resident[0][0]) + (buffer >> 1) +
                          consumer.group() * (KeyTile::kPanels - 1) * KeyTile::kPanelBytes;
    ptx::wgmma_fence();
    OF_UNROLL
    for (int step = 0; step < 2 * kSteps; ++step) {
      const uint32_t owner = keys + step / kSteps * sizeof(typename Layout::Resident);
      ptx::Wgmma<64>::run<kSpec.dtype, true, true>(piece, DsTile::down_columns(ds, step),
                                                   KeyTile::down_columns(owner, step % kSteps),
                                                   step != 0);
    }
    ptx::wgmma_commit();
  }

  OF_DEVICE static int consumer_thread() { return ptx::thread_index() - kGroupThreads; }

  // Each warp has a staging area of its own.
  OF_DEVICE static void stage_piece(const Piece& piece) {
    ptx::bulk_wait_read<0>();
    ptx::sync_warp();
    OF_UNROLL
    for (int i = 0; i < 32; i += 4) {
      *reinterpret_cast<tile::Floats4*>(shared().staged +
                                        DqSums::place(consumer_thread(), i / 4)) = {
          {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]}};
    }
  }

  OF_DEVICE static void add_staged_piece(float* sums) {
    ptx::sync_warp();
    const int place = DqSums::place(ptx::shuffle(consumer_thread(), 0), 0);
    if (ptx::elect_one() && sums != nullptr) {
      ptx::bulk_add(sums + place, ptx::shared_address(shared().staged + place), 32 * sizeof(Piece));
      ptx::bulk_commit();
    }
  }

  // The second warpgroup is the last to read either's keys.
  OF_DEVICE static void release_keys() {
    ptx::sync_warp();
    if (!ptx::elect_one()) return;
    for (auto& ring : shared().resident_ring) ptx::barrier_arrive(ring.drained[0]);
  }
};

}  // namespace oneflash::sm90
