// The producer warp that claims tiles and announces them.
#pragma once

#include "core/visibility.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/walk.cuh"
#include "kernels/sm90/mover.cuh"

namespace oneflash::sm90 {

using attention::band_of;

// Takes the next number from a schedule's counter, for the whole warp.
OF_DEVICE uint32_t claim(const Schedule& schedule) {
  return ptx::shuffle(tile::lane() == 0 ? ptx::atomic_add(schedule.counter, 1U) : 0, 0);
}

template <KernelSpec kSpec>
class Planner {
 public:
  using L = Layout<kSpec>;
  static constexpr bool kByKeys = kSpec.rows_are_keys();

  // The whole warp runs it, so that most of its values live in uniform registers.
  OF_DEVICE static void run(const Params& params, typename L::Shared& shared) {
    // Where others wait for a tile, it may not belong to a block that has yet to start.
    uint32_t index =
        kSpec.adds_dq ? claim(params.schedule) : ptx::block_index() / L::kClusterBlocks;
    for (uint32_t count = 0;; index = claim_next(params.schedule, index)) {
      if constexpr (kSpec.paired) {
        if (follows()) index = receive_claim(shared, count);
      }
      Tile& tile = shared.tiles[count % L::kTiles];
      const bool exists = ptx::any(
          index < (kSpec.split_kv ? params.schedule.split_items() : params.schedule.items()));
      if (exists && !describe(params, index, tile)) continue;
      if (ptx::elect_one()) {
        if constexpr (kSpec.paired) {
          if (!follows()) send_claim(shared, count, index);
        }
        tile.exists = exists;
        ptx::barrier_arrive(shared.tile_announced[count % L::kTiles]);
        // Their buffer may be free only at the last moment.
        if (exists && count >= kSpec.resident_stages && params.hints_to_l2) {
          Mover<kSpec>::prefetch(params, tile);
        }
      }
      ptx::sync_warp();
      if (!exists) return;
      // Claiming late keeps a block with a long tile from sitting on another.
      ptx::barrier_wait(shared.tile_wanted, count++ % 2);
    }
  }

 private:
  // In a cluster, the first block claims for both.
  OF_DEVICE static bool follows() { return kSpec.paired && ptx::cluster_rank() != 0; }

  OF_DEVICE static void send_claim(typename L::Shared& shared, uint32_t count, uint32_t index) {
    ptx::send_to(1, ptx::shared_address(shared.pairing.claims[count % L::kTiles]), {index},
                 shared.pairing.tile_claimed[count % L::kTiles]);
  }

  OF_DEVICE static uint32_t receive_claim(typename L::Shared& shared, uint32_t count) {
    const auto state = tile::PipelineState<L::kTiles>::at(count);
    uint64_t& claimed = shared.pairing.tile_claimed[state.stage];
    if (ptx::elect_one()) ptx::barrier_arrive_expecting(claimed, sizeof shared.pairing.claims[0]);
    ptx::barrier_wait(claimed, state.full_parity());
    return ptx::shuffle(shared.pairing.claims[state.stage][0], 0);
  }

  OF_DEVICE static uint32_t claim_next(const Schedule& schedule, uint32_t index) {
    if constexpr (kSpec.adds_dq) return claim(schedule);
    if (L::kForward && schedule.counter == nullptr) {
      // To and fro, so that a block that had one of a round's longest tiles gets a short one next.
      return index + 2 * (ptx::grid_size() - index % ptx::grid_size()) - 1;
    }
    if (schedule.counter != nullptr && tile::lane() == 0 && !follows()) {
      index = ptx::atomic_add(schedule.counter, 1U);
    }
    return ptx::grid_size() / L::kClusterBlocks + ptx::shuffle(index, 0);
  }

  // Returns false if the item has no rows.
  OF_DEVICE static bool describe(const Params& params, uint32_t index, Tile& tile) {
    KeySplit split;
    WorkItem item = params.dense_order.item(params.problem, params.schedule, index,
                                            kSpec.split_kv ? &split : nullptr);
    if (!ptx::any(item.has_work(kByKeys))) return false;
    if (!ptx::elect_one()) return true;
    const Problem& problem = params.problem;
    const SequenceSpan& span = item.rows(kByKeys);
    const int32_t split_head = item.head;
    if constexpr (kSpec.adds_dq) item.head >>= params.log2_query_splits;
    const int32_t tokens = kSpec.split_kv ? params.schedule.tile_rows : kSpec.rows;
    const Range rows{max_of(item.row, 0), min_of(item.row + tokens, span.length)};
    tile.item = item;
    tile.seen = band_of<kSpec>(problem, item.sequence).template seen_by_any<kByKeys>(rows);
    if constexpr (kSpec.split_kv) {
      tile.split = split;
      tile.seen = split.share_of(tile.seen, kSpec.columns);
    }
    if (kByKeys) tile.resident_head = item.head / params.gqa_splits;
    if (!kByKeys) tile.lse = problem.lse.at<float>(span.entry, span.start, item.head);
    if (kSpec.dq) tile.delta = problem.grad.delta.at<float>(span.entry, span.start, item.head);
    if (kSpec.adds_dq) {
      const int32_t parts = 1 << params.log2_query_splits;
      tile.seen = KeySplit{split_head & (parts - 1), parts}.share_of(tile.seen, kSpec.columns);
      tile.dq_sums =
          params.dq.data +
          DqSums::offset(
              problem,
              first_block(problem.queries, item.sequence.queries, item.batch, kSpec.columns), 0);
    }
    if constexpr (L::kFp8) {
      const int32_t kv_head = item.head / problem.group;
      tile.scale = problem.scale * tile::descale_of(problem.q_descale, item.batch, kv_head) *
                   tile::descale_of(problem.k_descale, item.batch, kv_head);
      tile.value_descale = tile::descale_of(problem.v_descale, item.batch, kv_head);
    }
    if constexpr (L::kFp8Pv) {
      tile.value_block = static_cast<int32_t>(
          first_block(problem.keys, item.sequence.keys, item.batch, kSpec.columns));
    }
    const int32_t result_head = kSpec.adds_dq ? item.head / params.gqa_splits : item.head;
    OF_UNROLL
    for (int which = 0; which < (kByKeys ? 2 : L::kStagesResults ? 0 : 1); ++which) {
      const Tensor& result = result_tensor(problem, kSpec.dq, kByKeys, which);
      const int64_t width = kByKeys && result.dtype == DType::kF32 ? 2 : 1;
      tile.results[which] = static_cast<uint16_t*>(result.data) +
                            width * result.offset(span.entry, span.start, result_head);
    }
    return true;
  }
};

}  // namespace oneflash::sm90
