// What a consumer does between its turns in the backward pass.
//
// With rows as the resident side, every backward kernel computes S = first * first^T and
// dP = second * second^T, and then sums dS * first (dq or dk) and P * second (dv).
#pragma once

#include "kernels/attention/gradient.cuh"
#include "kernels/sm90/block_options.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct BackwardSteps {
  using Layout = sm90::Layout<kSpec>;
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static constexpr bool kWantsDs = kSpec.dq || kSpec.dk;
  static_assert(!(kWantsDs && kSpec.dv) || Layout::kSecondStages > 1,
                "a turn holds two blocks of dO");

  static constexpr bool kOverlaps = kWantsDs && kSpec.overlap;
  using Scores = float[kSpec.columns / 2];
  using Weights = uint32_t[kSpec.columns / 16][4];

  struct Sums {
    float first[kWantsDs ? kSpec.head_dim / 2 : 1];    // dq or dk
    float second[kSpec.dv ? kSpec.value_dim / 2 : 1];  // dv
    float measured[2];                                 // see Params::measures_delta
  };

  // What a lane knows of the tile in hand.
  struct Rows {
    attention::RowReach reach;
    attention::RowTerms terms;  // where rows are queries
    bool huge;

    // Starts reading the terms, so that a turn hides the latency.
    OF_DEVICE void fetch(const Params& params, const Tile& tile, int lane_row) {
      const Problem& problem = params.problem;
      const Range rows{0, tile.item.sequence.queries.length};
      const bool has_delta = !(kSpec.has(Feature::kCenterKeys) && params.measures_delta) &&
                             !(can_make_delta(kSpec) && params.makes_delta);
      OF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int32_t row = tile.item.row + lane_row + 8 * half;
        terms.references[half] =
            rows.contains(row) ? tile.lse[row * problem.lse.row_stride] : kInfinity;
        terms.deltas[half] = rows.contains(row) && has_delta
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
        for (float& reference : terms.references) reference = attention::reference_of(reference);
        huge = ptx::any(attention::is_huge(terms.references[0]) |
                        attention::is_huge(terms.references[1]));
      }
    }
  };

  using Terms =
      std::conditional_t<kByKeys, attention::PrefetchedTerms<kSpec.prefetch>, attention::RowTerms>;

  // What can be settled about a block while its scores are still being computed.
  struct Outlook {
    Block block;
    Terms terms;
    attention::FragmentBits<kSpec.columns / 2> kept;
    uint32_t first_stage;
    uint32_t second_stage;
    bool huge;
    bool ordinary;
    bool ready;  // the next turn's operands have arrived
  };

  // The weights of a block, as operands.
  struct Weighed {
    Weights p;
    Weights ds;
  };

  // Unless there is a block, the streams stay where they are and the result is meaningless.
  OF_DEVICE static Outlook look_ahead(const Problem& problem, Consumer<kSpec>& consumer,
                                      const Rows& rows, bool exists = true) {
    Outlook outlook{consumer.block()};
    const Block& block = outlook.block;
    outlook.kept = draw_dropout(problem, consumer, block);
    if constexpr (kByKeys) {
      const auto& terms =
          ptx::shared_memory<typename Layout::Shared>().terms[consumer.first.stage()];
      outlook.terms.stored = {terms.references, terms.deltas};
      outlook.terms.prefetch_references();
    } else {
      outlook.terms = rows.terms;
    }
    outlook.first_stage = exists ? consumer.first.advance() : 0;
    // Without dP, the second operand is first needed in the next turn.
    if constexpr (kWantsDs) outlook.second_stage = exists ? consumer.second.advance() : 0;
    const bool arrived = consumer.first.has_arrived() & consumer.second.has_arrived();
    outlook.ready = !ptx::any(block.is_last() | !arrived);
    outlook.huge = kByKeys ? (block.flags & Block::kHuge) != 0 : rows.huge;
    outlook.ordinary = !ptx::any(
        outlook.huge | attention::rewrites_scores<kSpec.features>(problem, problem.scale) |
        (kSpec.has(Feature::kMask) && block.mask_state != TileMask::kVisible) |
        rows.reach.cuts_lane(block.column, kSpec.columns));
    return outlook;
  }

  OF_DEVICE static void weigh(const Params& params, Consumer<kSpec>& consumer, const Rows& rows,
                              Outlook& outlook, Scores& scores, Scores& dp, Sums& sums,
                              Weighed& weighed) {
    const Problem& problem = params.problem;
    const Block& block = outlook.block;
    const attention::GradientBlock<kByKeys> work{
        place_of(problem, consumer, block), rows.reach,      block.mask_state, outlook.huge,
        kSpec.dq && params.measures_delta,  outlook.ordinary};
    const auto finish_scores = [&] {
      if (!kSpec.dv) consumer.second.release(outlook.second_stage);
      consumer.finish_scores(block);
    };
    if constexpr (!kOverlaps) finish_scores();
    if constexpr (kSpec.dk) outlook.terms.prefetch_deltas();
    attention::weigh_scores<kSpec.features, kWantsDs>(scores, dp, problem, work, outlook.terms,
                                                      outlook.kept,
                                                      bias_at<kSpec>(outlook.first_stage));
    if constexpr (kOverlaps) {
      consumer.first.has_arrived(consumer.zero_after(scores));
      await_products<0>(dp);
      finish_scores();
    }
    attention::weigh_differences<kSpec.features, kWantsDs>(scores, dp, outlook.terms, [&](int i) {
      if constexpr (kSpec.dv) {
        tile::pack_into_operand<kSpec.dtype>(weighed.p, i, scores[i], scores[i + 1]);
      }
      if constexpr (kWantsDs) tile::pack_into_operand<kSpec.dtype>(weighed.ds, i, dp[i], dp[i + 1]);
    });
    if constexpr (!kWantsDs) consumer.first.release(outlook.first_stage);
    if constexpr (kSpec.has(Feature::kCenterKeys) || kSpec.has(Feature::kDbias))
      use_ds(params, dp, work.place, sums);
    if (kSpec.dv && kSpec.has(Feature::kDropout) && problem.dropout.active()) {
      attention::drop_weights(weighed.p, outlook.kept);
    }
  }

  OF_DEVICE static void use_ds(const Params& params, const Scores& ds,
                               const attention::ScorePlace<false>& place, Sums& sums) {
    if (params.measures_delta) {
      OF_UNROLL
      for (int i = 0; i < kSpec.columns / 2; ++i) sums.measured[tile::half_of(i)] += ds[i];
    } else if (params.problem.grad.dbias.present()) {
      attention::write_bias_gradient(ds, params.problem.grad.dbias, params.dbias_is_shared, place);
    }
  }

  OF_DEVICE static void write_rows(const Params& params, const Consumer<kSpec>& consumer,
                                   Sums& sums) {
    const Problem& problem = params.problem;
    if constexpr (kSpec.dv) {
      const float factor = kSpec.has(Feature::kDropout) ? problem.dropout.keep_scale : 1.0F;
      consumer.template write_result<1>(problem, sums.second, {factor, factor});
    }
    if constexpr (kWantsDs) {
      consumer.template write_result<0>(problem, sums.first, {problem.scale, problem.scale});
    }
    if (kSpec.has(Feature::kCenterKeys) && params.measures_delta) {
      finish_deltas(problem.grad, consumer.finished_tile().item, consumer.lane_row(),
                    sums.measured);
      sums.measured[0] = sums.measured[1] = 0.0F;
    }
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
