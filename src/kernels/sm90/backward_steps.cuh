// What a consumer does between its turns in the backward pass.
//
// Every backward kernel computes S = Q K^T and dP = dO V^T, transposed if its rows are keys, and
// from them P and dS. It then sums dQ += dS K, or dK += dS^T Q and dV += P^T dO.
#pragma once

#include "kernels/attention/gradient.cuh"
#include "kernels/attention/mean_key.cuh"
#include "kernels/sm90/block_options.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct BackwardSteps {
  using Layout = sm90::Layout<kSpec>;
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static constexpr bool kWantsDs = kSpec.dq || kSpec.dk;
  static_assert(!(kWantsDs && kSpec.dv) || Layout::kVdoStages > 1, "a turn holds two blocks of dO");

  static constexpr bool kOverlaps = kWantsDs && kSpec.overlap;
  using Scores = float[kSpec.columns / 2];
  using Probs = uint32_t[kSpec.columns / 16][4];

  struct Sums {
    float dqk[kWantsDs ? kSpec.head_dim / 2 : 1];
    float dv[kSpec.dv ? kSpec.value_dim / 2 : 1];
    float ds[2];  // of its rows: for the mean key, or see Params::measures_delta
  };

  // The visible columns of the lane's two rows, and for queries their lse and delta.
  struct Rows {
    attention::RowReach reach;
    attention::RowStats stats;  // where rows are queries
    bool huge;

    // Starts reading the stats, so that a turn hides the latency.
    OF_DEVICE void fetch(const Params& params, const Tile& tile, int lane_row) {
      const Problem& problem = params.problem;
      const Range rows{0, tile.item.sequence.queries.length};
      const bool has_delta = !(kSpec.has(Feature::kCenterKeys) && params.measures_delta) &&
                             !(can_make_delta(kSpec) && params.makes_delta);
      OF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int32_t row = tile.item.row + lane_row + 8 * half;
        stats.lses[half] = rows.contains(row) ? tile.lse[row * problem.lse.row_stride] : kInfinity;
        stats.deltas[half] = rows.contains(row) && has_delta
                                 ? tile.delta[row * problem.grad.delta.row_stride]
                                 : 0.0F;
      }
    }

    OF_DEVICE void begin(const Problem& problem, const WorkItem& item, int lane_row) {
      reach = attention::RowReach::of<kByKeys>(band_of<kSpec>(problem, item.sequence),
                                               item.row + lane_row);
      if constexpr (kSpec.adds_dq) {
        reach.exclude_rows_from(item.sequence.keys.length, item.row + lane_row);
      }
      if constexpr (!kByKeys) {
        for (float& lse_log2 : stats.lses) lse_log2 = attention::lse_log2_of(lse_log2);
        huge = ptx::any(attention::is_huge(stats.lses[0]) | attention::is_huge(stats.lses[1]));
      }
    }
  };

  using Stats =
      std::conditional_t<kByKeys, attention::PrefetchedStats<kSpec.prefetch>, attention::RowStats>;

  // What can be settled about a block while its scores are still being computed.
  struct Outlook {
    Block block;
    Stats stats;
    attention::FragmentBits<kSpec.columns / 2> kept;
    uint32_t qk_stage;
    uint32_t vdo_stage;
    bool huge;
    bool ordinary;
    bool ready;  // the next turn's operands have arrived
  };

  // P and dS, rounded to A operands.
  struct GemmOperands {
    Probs p;
    Probs ds;
  };

  // Unless there is a block, the streams stay where they are and the result is meaningless.
  OF_DEVICE static Outlook look_ahead(const Problem& problem, Consumer<kSpec>& consumer,
                                      const Rows& rows, bool exists = true) {
    Outlook outlook{consumer.block()};
    const Block& block = outlook.block;
    outlook.kept = draw_dropout(problem, consumer, block);
    if constexpr (kByKeys) {
      const auto& stats = ptx::shared_memory<typename Layout::Shared>().stats[consumer.qk.stage()];
      outlook.stats.stored = {stats.lses, stats.deltas};
      outlook.stats.prefetch_lses();
    } else {
      outlook.stats = rows.stats;
    }
    outlook.qk_stage = exists ? consumer.qk.advance() : 0;
    // Without dP, dO is first needed in the next turn.
    if constexpr (kWantsDs) outlook.vdo_stage = exists ? consumer.vdo.advance() : 0;
    const bool arrived = consumer.qk.has_arrived() & consumer.vdo.has_arrived();
    outlook.ready = !ptx::any(block.is_last() | !arrived);
    outlook.huge = kByKeys ? (block.flags & Block::kHuge) != 0 : rows.huge;
    outlook.ordinary =
        !ptx::any(outlook.huge | rewrites_scores<kSpec>(problem, block, problem.scale) |
                  (kSpec.has(Feature::kBlockMask) && block.mask_state != TileMask::kVisible) |
                  rows.reach.cuts_lane(block.column, kSpec.columns));
    return outlook;
  }

  OF_DEVICE static void softmax_step(const Params& params, Consumer<kSpec>& consumer,
                                     const Rows& rows, Outlook& outlook, Scores& scores, Scores& dp,
                                     Sums& sums, GemmOperands& operands) {
    const Problem& problem = params.problem;
    const Block& block = outlook.block;
    const attention::GradientBlock<kByKeys> work{
        place_of(problem, consumer, block), rows.reach,      block.mask_state, outlook.huge,
        kSpec.dq && params.measures_delta,  outlook.ordinary};
    const auto finish_scores = [&] {
      if (!kSpec.dv) consumer.vdo.release(outlook.vdo_stage);
      consumer.finish_scores(block);
    };
    if constexpr (!kOverlaps) finish_scores();
    if constexpr (kSpec.dk) outlook.stats.prefetch_deltas();
    attention::recompute_probs<kSpec.features, kWantsDs>(scores, dp, problem, work, outlook.stats,
                                                         outlook.kept,
                                                         bias_of<kSpec>(block, outlook.qk_stage));
    if constexpr (kOverlaps) {
      // Its answer is not wanted. It keeps ptxas from sinking the exponentials below the wait.
      consumer.qk.has_arrived(consumer.zero_after(scores));
      await_gemms<0>(dp);
      finish_scores();
    }
    attention::compute_ds<kSpec.features, kWantsDs>(scores, dp, outlook.stats, [&](int i) {
      if constexpr (kSpec.dv) {
        tile::pack_into_operand<kSpec.dtype>(operands.p, i, scores[i], scores[i + 1]);
      }
      if constexpr (kWantsDs) {
        tile::pack_into_operand<kSpec.dtype>(operands.ds, i, dp[i], dp[i + 1]);
      }
    });
    if constexpr (!kWantsDs) consumer.qk.release(outlook.qk_stage);
    if constexpr (kSpec.has(Feature::kCenterKeys) || kSpec.has(Feature::kDbias)) {
      use_ds(params, dp, work.place, sums);
    }
    if constexpr (kSpec.dq && kSpec.has(Feature::kMeanKey)) {
      if (OF_RARELY((block.flags & Block::kMeanKey) != 0)) {
        attention::add_along_rows<kSpec.dtype>(sums.ds, operands.ds);
      }
    }
    if (kSpec.dv && kSpec.has(Feature::kDropout) && problem.dropout.active()) {
      attention::drop_probs(operands.p, outlook.kept);
    }
  }

  OF_DEVICE static void use_ds(const Params& params, const Scores& ds,
                               const attention::ScorePlace<false>& place, Sums& sums) {
    if (params.measures_delta) {
      attention::add_to_row_sums(sums.ds, ds);
    } else if (kSpec.has(Feature::kDiagonalDbias) && params.problem.dbias_is_by_distance()) {
      attention::add_diagonals(ds, params.problem.grad.dbias, place);
    } else if (params.problem.grad.dbias.present()) {
      attention::write_bias_gradient(ds, params.problem.grad.dbias, params.dbias_is_shared, place);
    }
  }

  OF_DEVICE static void epilogue(const Params& params, const Consumer<kSpec>& consumer,
                                 Sums& sums) {
    const Problem& problem = params.problem;
    if constexpr (kSpec.dv) {
      const float factor = kSpec.has(Feature::kDropout) ? problem.dropout.keep_scale : 1.0F;
      consumer.template epilogue<1>(problem, sums.dv, {factor, factor});
    }
    if constexpr (kSpec.dq && kSpec.has(Feature::kMeanKey)) {
      if (OF_RARELY(problem.subtracts_mean_key && ptx::any(sums.ds[0] != 0 || sums.ds[1] != 0))) {
        const WorkItem& item = consumer.finished_tile().item;
        const uint16_t* mean =
            attention::mean_key_of(problem, item.batch, item.head / problem.group);
        attention::subtract_mean_key(sums.dqk, sums.ds, mean, kSpec.dtype, problem.head_dim,
                                     [](int n) { return tile::column_in_row(n); });
      }
    }
    if constexpr (kWantsDs) {
      consumer.template epilogue<0>(problem, sums.dqk, {problem.scale, problem.scale});
    }
    if (kSpec.has(Feature::kCenterKeys) && params.measures_delta) {
      finish_deltas(problem.grad, consumer.finished_tile().item, consumer.lane_row(), sums.ds);
    }
    sums.ds[0] = sums.ds[1] = 0.0F;
    consumer.hand_over_results();
  }

  // From each lane's share of its two rows' sums to their deltas, which it also stores.
  OF_DEVICE static void finish_deltas(const Gradients& grad, const WorkItem& item, int lane_row,
                                      float (&deltas)[2]) {
    const SequenceSpan& span = item.sequence.queries;
    for (float& delta : deltas) delta = tile::quad_sum(delta);
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int32_t row = item.row + lane_row + 8 * half;
      if (!Range{0, span.length}.contains(row)) continue;
      if (grad.dlse.present()) {
        deltas[half] -= *grad.dlse.at<const float>(span.entry, span.start + row, item.head);
      }
      if (tile::lane_column() != 0) continue;
      *grad.delta.at<float>(span.entry, span.start + row, item.head) = deltas[half];
    }
  }
};

}  // namespace oneflash::sm90
