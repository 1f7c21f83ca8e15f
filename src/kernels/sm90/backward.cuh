// The backward pass on Hopper: one source for the kernel that owns rows of dq and for those that
// own rows of dk and dv. Each recomputes the scores that it needs, so no gradient is shared between
// blocks: there are no atomics and no float32 copies, and the result always repeats.
//
// With rows as the resident side, both compute S = first * first^T and dP = second * second^T, and
// then sum dS * first (dq or dk) and P * second (dv). A turn at the tensor cores holds one block's
// sums and the next block's S and dP, as in the forward.
#pragma once

#include "kernels/sm90/consumer.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct Backward {
  using Layout = sm90::Layout<kSpec>;
  using Params = sm90::Params;

  OF_DEVICE static void run(const Params& params) {
    run_roles<kSpec>(params, [&](Consumer<kSpec>& consumer) { consume(params, consumer); });
  }

 private:
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static constexpr bool kWantsDs = kSpec.dq || kSpec.dk;
  static_assert(!(kWantsDs && kSpec.dv) || Layout::kSecondStages > 1, "a turn holds two blocks of dO");

  using Scores = float[kSpec.columns / 2];
  using Weights = uint32_t[kSpec.columns / 16][4];

  struct Sums {
    float first[kWantsDs ? kSpec.head_dim / 2 : 1];   // dq or dk
    float second[kSpec.dv ? kSpec.value_dim / 2 : 1];  // dv
    float measured[2];                                 // see Params::measures_delta
  };

  // Starts reading the terms of a lane's two queries. `references` get the lse as it is.
  OF_DEVICE static attention::RowTerms read_row_terms(const Params& params, const WorkItem& item,
                                                      int lane_row) {
    const Problem& problem = params.problem;
    const SequenceSpan& span = item.sequence.queries;
    attention::RowTerms terms{{kInfinity, kInfinity}, {}};
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int32_t row = item.row + lane_row + 8 * half;
      if (row >= span.length) continue;
      terms.references[half] = *problem.lse.at<const float>(span.entry, span.start + row, item.head);
      if (kSpec.options && params.measures_delta) continue;
      terms.deltas[half] = *problem.grad.delta.at<const float>(span.entry, span.start + row, item.head);
    }
    return terms;
  }

  OF_DEVICE static void consume(const Params& params, Consumer<kSpec>& consumer) {
    const Problem& problem = params.problem;
    auto& first = consumer.first;
    auto& second = consumer.second;
    attention::RowTerms row_terms{};
    const auto next_tile = [&] {
      const bool exists = consumer.next_tile();
      if (!kByKeys && exists) row_terms = read_row_terms(params, consumer.tile().item, consumer.lane_row());
      return exists;
    };
    if (!next_tile()) return;

    Sums sums{};
    Scores scores = {};
    Scores dp = {};
    first.await();
    if (kWantsDs) second.await();
    consumer.take_turn();
    consumer.template issue_scores<0, !kWantsDs>(scores, first.address());
    if constexpr (kWantsDs) consumer.template issue_scores<1, true>(dp, second.address());
    Block block{};
    const auto await_scores = [&] {
      block = consumer.block();
      await_products<0>(scores);
      if constexpr (kWantsDs) pin_all(dp);
    };
    await_scores();

    attention::RowReach reach{};
    bool huge_rows = false;
    bool more = true;
    for (bool fresh = true; more;) {
      const bool last = (block.flags & Block::kLast) != 0;
      const WorkItem& item = consumer.tile().item;
      const attention::ScorePlace<kByKeys> place{item.batch, block.head, item.row + consumer.lane_row(),
                                                 block.column, band_of(problem, item.sequence)};
      if (fresh) {
        reach = attention::RowReach::of<kByKeys>(place.band, place.row);
        if constexpr (!kByKeys) {
          for (float& reference : row_terms.references) reference = attention::reference_of(reference);
          huge_rows = ptx::any(attention::is_huge(row_terms.references[0]) ||
                               attention::is_huge(row_terms.references[1]));
        }
      }
      if (!kSpec.dv) second.release(second.stage());
      consumer.finish_scores(block);

      const attention::GradientBlock<kByKeys> work{
          place, reach, block.mask_state, kByKeys ? (block.flags & Block::kHuge) != 0 : huge_rows,
          kSpec.dq && params.measures_delta};
      Weights p;
      Weights ds;
      if constexpr (kByKeys) {
        const auto& terms = ptx::shared_memory<typename Layout::Shared>().terms[first.stage()];
        weigh(problem, work, attention::ColumnTerms{terms.references, terms.deltas}, scores, dp, p, ds);
      } else {
        weigh(problem, work, row_terms, scores, dp, p, ds);
        if constexpr (kSpec.options) use_ds(params, dp, place, sums);
      }

      const uint32_t first_stage = first.stage();
      const uint32_t second_stage = second.stage();
      const uint32_t first_address = first.address();
      const uint32_t second_address = second.address();
      if constexpr (!kWantsDs) {
        first.release(first_stage);
        second.await();
      }
      first.advance();
      second.advance();
      const auto await_first = [&] {
        if (last) more = next_tile();
        if (more) first.await();
      };
      const auto await_second = [&] {
        if (kWantsDs && more) second.await();
      };
      if (!kSpec.late_waits) {
        await_first();
        await_second();
      }

      // Each wait frees registers for the product after it, while the one before still runs.
      if constexpr (kSpec.dv && kWantsDs) {
        consumer.take_turn(p, ds);
      } else {
        consumer.take_turn(kWantsDs ? ds : p);
      }
      if constexpr (kSpec.dv) consumer.template issue_sum<1>(sums.second, p, second_address, fresh);
      if constexpr (kWantsDs) consumer.template issue_sum<0>(sums.first, ds, first_address, fresh);
      if constexpr (kSpec.dv && kWantsDs) {
        await_products<1>(sums.second, p);
        second.release(second_stage);
      }
      if (kSpec.late_waits) await_first();
      consumer.template issue_scores<0, !kWantsDs>(scores, first.address());
      if constexpr (kWantsDs) {
        await_products<1>(sums.first, ds);
        first.release(first_stage);
        if (kSpec.late_waits) await_second();
        consumer.template issue_scores<1, true>(dp, second.address());
      } else {
        await_products<1>(sums.second, p);
        second.release(second_stage);
      }

      fresh = last;
      if (last) write_rows(params, item, consumer.lane_row(), sums);
      await_scores();
    }
  }

  template <typename Terms>
  OF_DEVICE static void weigh(const Problem& problem, const attention::GradientBlock<kByKeys>& work,
                              const Terms& terms, Scores& scores, Scores& dp, Weights& p, Weights& ds) {
    const auto kept =
        attention::weigh_gradients<kSpec.options, kWantsDs>(scores, dp, problem, work, terms, [&](int i) {
          if constexpr (kSpec.dv) tile::pack_into_operand<kSpec.dtype>(p, i, scores[i], scores[i + 1]);
          if constexpr (kWantsDs) tile::pack_into_operand<kSpec.dtype>(ds, i, dp[i], dp[i + 1]);
        });
    if (kSpec.dv && kSpec.options && problem.dropout.active()) {
      OF_UNROLL
      for (int i = 0; i < kSpec.columns / 2; ++i) {
        if (!kept.test(i)) tile::zero_in_operand(p, i);
      }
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

  OF_DEVICE static void write_rows(const Params& params, const WorkItem& item, int lane_row, Sums& sums) {
    const Problem& problem = params.problem;
    const Gradients& grad = problem.grad;
    const int32_t row = item.row + lane_row;
    if constexpr (kSpec.dv) {
      const float factor = kSpec.options ? problem.dropout.keep_scale : 1.0F;
      store_rows<kSpec>(grad.dv, item, row, problem.value_dim, sums.second, {factor, factor});
    }
    if constexpr (kWantsDs) {
      store_rows<kSpec>(kSpec.dq ? grad.dq : grad.dk, item, row, problem.head_dim, sums.first,
                        {problem.scale, problem.scale});
    }
    if (kSpec.dq && kSpec.options && params.measures_delta) {
      const SequenceSpan& span = item.sequence.queries;
      OF_UNROLL
      for (int half = 0; half < 2; ++half) {
        float delta = tile::quad_sum(sums.measured[half]);
        sums.measured[half] = 0.0F;
        if (tile::lane_column() != 0 || row + 8 * half >= span.length) continue;
        const int32_t token = span.start + row + 8 * half;
        if (grad.dlse.present()) delta -= *grad.dlse.at<const float>(span.entry, token, item.head);
        *grad.delta.at<float>(span.entry, token, item.head) = delta;
      }
    }
  }
};

}  // namespace oneflash::sm90
