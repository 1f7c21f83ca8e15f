// The backward pass on Hopper: one source for the kernel that owns rows of dq and for those that
// own rows of dk and dv. Each recomputes the scores that it needs, so no gradient is shared between
// blocks: there are no atomics and no float32 copies, and the result always repeats.
//
// A turn at the tensor cores holds one block's sums and the next block's S and dP, as in the
// forward.
#pragma once

#include "kernels/sm90/backward_steps.cuh"
#include "kernels/sm90/roles.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct Backward {
  using Layout = sm90::Layout<kSpec>;
  using Params = sm90::Params;

  OF_DEVICE static void run(const Params& params) {
    run_roles<kSpec>(params, [&](Consumer<kSpec>& consumer) { consume(params, consumer); });
  }

 private:
  using Steps = BackwardSteps<kSpec>;
  using Scores = typename Steps::Scores;
  using Sums = typename Steps::Sums;
  using Outlook = typename Steps::Outlook;
  using Weighed = typename Steps::Weighed;
  static constexpr bool kWantsDs = Steps::kWantsDs;
  static constexpr bool kOverlaps = Steps::kOverlaps;

  OF_DEVICE static void consume(const Params& params, Consumer<kSpec>& consumer) {
    typename Steps::Rows rows{};
    Sums sums{};
    const bool makes_delta = can_make_delta(kSpec) && params.makes_delta;
    uint32_t out_stage = 0;
    const auto next_tile = [&] {
      const bool exists = consumer.next_tile();
      if (kSpec.dq && exists) rows.fetch(params, consumer.tile(), consumer.lane_row());
      if (makes_delta && exists) {
        consumer.first.await();
        out_stage = consumer.first.advance();
      }
      return exists;
    };
    const auto begin_tile = [&] {
      const WorkItem& item = consumer.tile().item;
      if constexpr (can_make_delta(kSpec)) {
        if (makes_delta) {
          consumer.multiply_rows(rows.terms.deltas, out_stage);
          Steps::finish_deltas(params.problem.grad, item, consumer.lane_row(), rows.terms.deltas);
          consumer.first.release(out_stage);
          sums = {};  // tells the compiler that their registers were free
        }
      }
      rows.begin(params.problem, item, consumer.lane_row());
    };
    if (!next_tile()) return;
    Scores scores = {};
    Scores dp = {};
    consumer.first.await();
    if (kWantsDs) consumer.second.await();
    consumer.take_turn();
    consumer.template issue_scores<0>(scores);
    if constexpr (kWantsDs) consumer.template issue_scores<1>(dp);
    consumer.pass_turn();
    begin_tile();
    Outlook outlook = Steps::look_ahead(params.problem, consumer, rows);
    await_products<0>(scores, dp);

    bool more = true;
    for (bool fresh = true; more;) {
      Weighed weighed;
      Steps::weigh(params, consumer, rows, outlook, scores, dp, sums, weighed);
      more = take_turn(consumer, next_tile, outlook, fresh, weighed, sums, scores, dp);
      fresh = outlook.block.is_last();
      if (OF_RARELY(fresh)) {
        Steps::write_rows(params, consumer, sums);
        if (more) begin_tile();
      }
      outlook = Steps::look_ahead(params.problem, consumer, rows);
      await_products<kOverlaps ? 1 : 0>(scores);
      if constexpr (kWantsDs && !kOverlaps) pin_all(dp);
    }
    if constexpr (kOverlaps) await_products<0>(dp);
  }

  // Sums a block, and leaves the next one's S and dP in flight. Returns false if there is none;
  // they are then computed from stale operands, as in the forward.
  template <typename NextTile>
  OF_DEVICE static bool take_turn(Consumer<kSpec>& consumer, NextTile next_tile,
                                  const Outlook& outlook, bool fresh, Weighed& weighed, Sums& sums,
                                  Scores& scores, Scores& dp) {
    constexpr bool kLate = Consumer<kSpec>::kResidentsComeLate || kSpec.stages < 3;
    bool more = true;
    const auto await_first = [&] {
      if (outlook.block.is_last()) more = next_tile();
      if (more) consumer.first.await();
    };
    if (OF_RARELY(!outlook.ready)) {
      if (!kLate) await_first();
      if (!kWantsDs || (!kLate && more)) consumer.second.await();
    }
    const uint32_t second_stage = kWantsDs ? outlook.second_stage : consumer.second.advance();
    if constexpr (kSpec.dv && kWantsDs) {
      consumer.take_turn(consumer.zero_after(weighed.p, weighed.ds));
    } else {
      consumer.take_turn(consumer.zero_after(kWantsDs ? weighed.ds : weighed.p));
    }

    // Each wait frees registers for the product after it, while the one before still runs.
    const auto finish_second = [&] {
      await_products<1>(sums.second, weighed.p);
      consumer.second.release(second_stage);
    };
    if constexpr (kSpec.dv) {
      consumer.template issue_sum<1>(sums.second, weighed.p, second_stage, fresh);
    }
    if constexpr (kWantsDs) {
      consumer.template issue_sum<0>(sums.first, weighed.ds, outlook.first_stage, fresh);
    }
    if constexpr (kSpec.dv && kWantsDs) finish_second();
    if (kLate && OF_RARELY(!outlook.ready)) await_first();
    consumer.template issue_scores<0>(scores);
    if constexpr (kWantsDs) {
      await_products<1>(sums.first, weighed.ds);
      consumer.first.release(outlook.first_stage);
      if (kLate && OF_RARELY(!outlook.ready && more)) consumer.second.await();
      consumer.template issue_scores<1>(dp);
    }
    consumer.pass_turn();
    if constexpr (!kWantsDs) finish_second();
    return more;
  }
};

}  // namespace oneflash::sm90
