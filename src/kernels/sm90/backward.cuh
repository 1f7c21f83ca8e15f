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
    run_roles<kSpec>(params, [&](Consumer<kSpec>& consumer) { mainloop(params, consumer); });
  }

 private:
  using Steps = BackwardSteps<kSpec>;
  using Scores = typename Steps::Scores;
  using Sums = typename Steps::Sums;
  using Outlook = typename Steps::Outlook;
  using GemmOperands = typename Steps::GemmOperands;
  static constexpr bool kWantsDs = Steps::kWantsDs;
  static constexpr bool kOverlaps = Steps::kOverlaps;

  OF_DEVICE static void mainloop(const Params& params, Consumer<kSpec>& consumer) {
    typename Steps::Rows rows{};
    Sums sums{};
    const bool makes_delta = can_make_delta(kSpec) && params.makes_delta;
    uint32_t out_stage = 0;
    const auto next_tile = [&] {
      const bool exists = consumer.next_tile();
      if (kSpec.dq && exists) rows.fetch(params, consumer.tile(), consumer.lane_row());
      if (makes_delta && exists) {
        consumer.qk.await();
        out_stage = consumer.qk.advance();
      }
      return exists;
    };
    const auto begin_tile = [&] {
      const WorkItem& item = consumer.tile().item;
      if constexpr (can_make_delta(kSpec)) {
        if (makes_delta) {
          consumer.multiply_rows(rows.stats.deltas, out_stage);
          Steps::finish_deltas(params.problem.grad, item, consumer.lane_row(), rows.stats.deltas);
          consumer.qk.release(out_stage);
          sums = {};  // tells the compiler that their registers were free
        }
      }
      rows.begin(params.problem, item, consumer.lane_row());
    };
    if (!next_tile()) return;
    Scores scores = {};
    Scores dp = {};
    consumer.qk.await();
    if (kWantsDs) consumer.vdo.await();
    consumer.ping_pong_wait();
    consumer.gemm_qk(scores);
    if constexpr (kWantsDs) consumer.gemm_dp(dp);
    consumer.ping_pong_arrive();
    begin_tile();
    Outlook outlook = Steps::look_ahead(params.problem, consumer, rows);
    await_gemms<0>(scores, dp);

    bool more = true;
    for (bool fresh = true; more;) {
      GemmOperands operands;
      Steps::softmax_step(params, consumer, rows, outlook, scores, dp, sums, operands);
      more = issue_gemms(consumer, next_tile, outlook, fresh, operands, sums, scores, dp);
      fresh = outlook.block.is_last();
      if (OF_RARELY(fresh)) {
        Steps::epilogue(params, consumer, sums);
        if (more) begin_tile();
      }
      outlook = Steps::look_ahead(params.problem, consumer, rows);
      await_gemms<kOverlaps ? 1 : 0>(scores);
      if constexpr (kWantsDs && !kOverlaps) pin_all(dp);
    }
    if constexpr (kOverlaps) await_gemms<0>(dp);
  }

  // Sums a block, and leaves the next one's S and dP in flight. Returns false if there is none;
  // they are then computed from stale operands, as in the forward.
  template <typename NextTile>
  OF_DEVICE static bool issue_gemms(Consumer<kSpec>& consumer, NextTile next_tile,
                                    const Outlook& outlook, bool fresh, GemmOperands& operands,
                                    Sums& sums, Scores& scores, Scores& dp) {
    constexpr bool kLate = Consumer<kSpec>::kResidentsComeLate || kSpec.stages < 3;
    bool more = true;
    const auto await_qk = [&] {
      if (outlook.block.is_last()) more = next_tile();
      if (more) consumer.qk.await();
    };
    if (OF_RARELY(!outlook.ready)) {
      if (!kLate) await_qk();
      if (!kWantsDs || (!kLate && more)) consumer.vdo.await();
    }
    const uint32_t vdo_stage = kWantsDs ? outlook.vdo_stage : consumer.vdo.advance();
    if constexpr (kSpec.dv && kWantsDs) {
      consumer.ping_pong_wait(consumer.zero_after(operands.p, operands.ds));
    } else {
      consumer.ping_pong_wait(consumer.zero_after(kWantsDs ? operands.ds : operands.p));
    }

    // Each wait frees registers for the product after it, while the one before still runs.
    const auto finish_dv = [&] {
      await_gemms<1>(sums.dv, operands.p);
      consumer.vdo.release(vdo_stage);
    };
    if constexpr (kSpec.dv) {
      consumer.gemm_pv(sums.dv, operands.p, vdo_stage, fresh);
    }
    if constexpr (kWantsDs) {
      consumer.gemm_ds(sums.dqk, operands.ds, outlook.qk_stage, fresh);
    }
    if constexpr (kSpec.dv && kWantsDs) finish_dv();
    if (kLate && OF_RARELY(!outlook.ready)) await_qk();
    consumer.gemm_qk(scores);
    if constexpr (kWantsDs) {
      await_gemms<1>(sums.dqk, operands.ds);
      consumer.qk.release(outlook.qk_stage);
      if (kLate && OF_RARELY(!outlook.ready && more)) consumer.vdo.await();
      consumer.gemm_dp(dp);
    }
    consumer.ping_pong_arrive();
    if constexpr (!kWantsDs) finish_dv();
    return more;
  }
};

}  // namespace oneflash::sm90
