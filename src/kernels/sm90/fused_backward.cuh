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
    run_roles<kSpec>(params, [&](Consumer<kSpec>& consumer) { mainloop(params, consumer); });
  }

 private:
  using Steps = BackwardSteps<kSpec>;
  using Shared = typename Layout::Shared;
  using DqFragment = float[DqSums::kPieceFloats / kWarpgroupThreads];
  using DsTile = tile::SwizzledTile<kSpec.rows, kSpec.columns * 2>;
  using KeyTile = typename Layout::ResidentQk;
  static_assert(kSpec.adds_dq && Layout::kWarpgroups == 2 && kSpec.resident_stages == 1);
  static_assert(DsTile::kPanels * KeyTile::kPanels == 2, "a block's dq must be two pieces");

  // A block whose dS is in shared memory.
  struct PendingDq {
    static constexpr uint32_t kNone = ~0U;

    uint32_t index;  // its number within the sequence, times the heads, plus its head
    uint32_t buffer;

    OF_DEVICE float* sums(const Tile& tile) const {
      return index == kNone ? nullptr : tile.dq_sums + int64_t{index} * DqSums::kBlockFloats;
    }
  };

  OF_DEVICE static void mainloop(const Params& params, Consumer<kSpec>& consumer) {
    typename Steps::Sums sums{};
    PendingDq due{};
    for (consumer.leave_tile(); consumer.await_tile();) {
      run_tile(params, consumer, sums, due);
      consumer.ping_pong_wait();
      DqFragment piece = {};
      gemm_dq(consumer, piece, due.buffer);
      await_gemms<0>(piece);
      consumer.ping_pong_arrive();
      if (consumer.warpgroup() == 1) release_keys();
      stage_piece(consumer, piece);
      ptx::fence_async_shared();  // TMA will read the piece
      add_staged_piece(consumer, due.sums(consumer.tile()));
      consumer.leave_tile();
      Steps::epilogue(params, consumer, sums);
      consumer.complete_additions();
    }
    Sweeper<kSpec>::take_over(params, shared(), consumer_thread() / 32);
  }

  // Leaves the tile's last block `due`.
  OF_DEVICE static void run_tile(const Params& params, Consumer<kSpec>& consumer,
                                 typename Steps::Sums& sums, PendingDq& due) {
    const Problem& problem = params.problem;
    typename Steps::Scores scores = {};
    typename Steps::Scores dp = {};
    consumer.qk.await();
    consumer.vdo.await();
    consumer.ping_pong_wait();
    consumer.gemm_qk(scores);
    consumer.gemm_dp(dp);
    consumer.ping_pong_arrive();
    typename Steps::Rows rows{};
    rows.begin(problem, consumer.tile().item, consumer.lane_row());
    auto outlook = Steps::look_ahead(problem, consumer, rows);
    due.index = PendingDq::kNone;
    await_gemms<0>(scores, dp);

    for (bool fresh = true;; fresh = false) {
      const Block& block = outlook.block;
      const bool last = block.is_last();
      // A tile that sees nothing may have no queries, and so no sums.
      const uint32_t index = ptx::shuffle(
          block.mask_state == TileMask::kHidden
              ? PendingDq::kNone
              : static_cast<uint32_t>(block.column) / kSpec.columns * problem.heads + block.head,
          0);
      typename Steps::GemmOperands operands;
      Steps::softmax_step(params, consumer, rows, outlook, scores, dp, sums, operands);
      if (kSpec.has(Feature::kMeanKey) && OF_RARELY((block.flags & Block::kMeanKey) != 0)) {
        add_ds_sums(operands.ds, PendingDq{index}.sums(consumer.tile()));
        pin_all(operands.ds);  // or ptxas serialises
      }
      if (OF_RARELY(!outlook.ready && !last)) {
        consumer.qk.await();
        consumer.vdo.await();
      }

      consumer.ping_pong_wait(consumer.zero_after(operands.p, operands.ds));
      // In S's registers, which are idle: left to itself, ptxas picks others and spills.
      auto& piece = reinterpret_cast<DqFragment&>(scores);
      gemm_dq(consumer, piece, due.buffer);
      store_ds(consumer, operands.ds, due.buffer ^ 1);
      consumer.gemm_pv(sums.dv, operands.p, outlook.vdo_stage, fresh);
      consumer.gemm_ds(sums.dqk, operands.ds, outlook.qk_stage, fresh);
      await_gemms<2>(piece);
      stage_piece(consumer, piece);
      await_gemms<1>(sums.dv, operands.p);
      consumer.vdo.release(outlook.vdo_stage);
      // After a tile's last block these use stale operands, as in the forward.
      consumer.gemm_qk(scores);
      await_gemms<1>(sums.dqk, operands.ds);
      consumer.qk.release(outlook.qk_stage);
      consumer.gemm_dp(dp);
      ptx::fence_async_shared();  // TMA will read the piece, and the next turn's wgmma dS
      consumer.ping_pong_arrive();

      add_staged_piece(consumer, due.sums(consumer.tile()));
      due = {index, due.buffer ^ 1};
      outlook = Steps::look_ahead(problem, consumer, rows, !last);
      await_gemms<Steps::kOverlaps ? 1 : 0>(scores);
      if constexpr (!Steps::kOverlaps) pin_all(dp);
      if (last) break;
    }
    await_gemms<0>(dp);
  }

  OF_DEVICE static Shared& shared() { return ptx::shared_memory<Shared>(); }

  OF_DEVICE static void add_ds_sums(const typename Steps::Probs& ds, float* sums) {
    if (sums == nullptr) return;
    OF_UNROLL
    for (int step = 0; step < kSpec.columns / 16; step += 4) {
      const uint32_t pair = attention::add_down_columns<kSpec.dtype>(ds, step);
      ptx::add_pair_to_global(sums + DqSums::kDsSumsAt + 16 * step + 2 * ptx::fresh_lane(),
                              tile::unpack_pair<kSpec.dtype>(pair, 0),
                              tile::unpack_pair<kSpec.dtype>(pair, 1));
    }
  }

  OF_DEVICE static void store_ds(const Consumer<kSpec>& consumer, const typename Steps::Probs& ds,
                                 uint32_t buffer) {
    const uint32_t address = ptx::shared_address(&shared().ds[buffer]) +
                             DsTile::offset(consumer.warpgroup() * kWarpgroupRows, 0) +
                             Consumer<kSpec>::template matrix_offset<DsTile>(0);
    OF_UNROLL
    for (int step = 0; step < kSpec.columns / 16; ++step) {
      ptx::store_matrices((address ^ step % 4 * 32) + step / 4 * DsTile::kPanelBytes, ds[step]);
    }
  }

  // Issues a 64 x 64 piece of dQ = dS K, for this warpgroup's panel of whichever of the two has
  // two.
  OF_DEVICE static void gemm_dq(const Consumer<kSpec>& consumer, DqFragment& piece,
                                uint32_t buffer) {
    constexpr int kSteps = kWarpgroupRows / 16;
    const uint32_t ds = ptx::shared_address(&shared().ds[buffer]) +
                        consumer.warpgroup() * (DsTile::kPanels - 1) * DsTile::kPanelBytes;
    // buffer >> 1 is zero. It keeps ptxas from holding all of K's descriptors in registers.
    const uint32_t keys = ptx::shared_address(&shared().resident[0][0]) + (buffer >> 1) +
                          consumer.warpgroup() * (KeyTile::kPanels - 1) * KeyTile::kPanelBytes;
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

  OF_DEVICE static int consumer_thread() { return ptx::thread_index() - kWarpgroupThreads; }

  // The others lie past the head, and are zero.
  OF_DEVICE static int columns_in_use(const Consumer<kSpec>& consumer) {
    constexpr int kOfLast = kSpec.head_dim - (KeyTile::kPanels - 1) * 64;
    return KeyTile::kPanels == 2 && consumer.warpgroup() == 0 ? 64 : kOfLast;
  }

  // Each warp has a staging area of its own.
  OF_DEVICE static void stage_piece(const Consumer<kSpec>& consumer, const DqFragment& piece) {
    ptx::bulk_wait_read<0>();
    ptx::sync_warp();
    OF_UNROLL
    for (int i = 0; i < 32; i += 4) {
      // ptxas serialises a product of which a part is never read.
      if (KeyTile::kPanels == 2 && tile::column_of(i) >= columns_in_use(consumer)) continue;
      *reinterpret_cast<tile::Floats4*>(shared().staged +
                                        DqSums::place(consumer_thread(), i / 4)) = {
          {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]}};
    }
  }

  OF_DEVICE static void add_staged_piece(const Consumer<kSpec>& consumer, float* sums) {
    ptx::sync_warp();
    const int place = DqSums::place(ptx::shuffle(consumer_thread(), 0), 0);
    if (ptx::elect_one() && sums != nullptr) {
      ptx::bulk_add(sums + place, ptx::shared_address(shared().staged + place),
                    16 * sizeof(float) * columns_in_use(consumer));
      ptx::bulk_commit();
    }
  }

  // The second warpgroup is the last to read either's keys.
  OF_DEVICE static void release_keys() {
    ptx::sync_warp();
    if (!ptx::elect_one()) return;
    for (auto& pipeline : shared().resident_pipeline) ptx::barrier_arrive(pipeline.empty[0]);
  }
};

}  // namespace oneflash::sm90
