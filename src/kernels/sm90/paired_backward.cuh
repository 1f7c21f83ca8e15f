// dk and dv of heads too wide for one thread block to hold both. Kernels of their own would each
// compute S. Here the two blocks of a cluster share a tile of keys, and two products are left to
// each:
//
//   rank   resident   first product   then                      second product
//   0      K          S  = K Q^T      P, which it sends         dV += P dO
//   1      V          dP = V dO^T     dS = P * (dP - delta)     dK += dS Q
//
// So both run one loop, with Q and dO swapped. Nothing is shared between clusters.
#pragma once

#include "kernels/sm90/block_options.cuh"
#include "kernels/sm90/roles.cuh"

namespace oneflash::sm90 {

// Carries each warp's P to its twin in the other block, as float16. That is finer than bfloat16,
// which would add to dS's error, and float32 would cost what the pairing gains.
template <KernelSpec kSpec>
class ProbsChannel {
 public:
  using Probs = float[kSpec.columns / 2];

  OF_DEVICE void send(const Probs& probs) {
    ptx::barrier_wait(pipeline().empty[state_.stage], state_.empty_parity());
    uint32_t words[kSteps][4];
    OF_UNROLL
    for (int i = 0; i < kSpec.columns / 2; i += 2) {
      tile::pack_into_operand<DType::kF16>(words, i, kRaise * probs[i], kRaise * probs[i + 1]);
    }
    OF_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      ptx::send_to(1, ptx::shared_address(place_of(step)), words[step],
                   pipeline().full[state_.stage]);
    }
    state_.advance();
  }

  OF_DEVICE void receive(Probs& probs) {
    uint64_t& full = pipeline().full[state_.stage];
    if (ptx::elect_one()) ptx::barrier_arrive_expecting(full, sizeof shared().probs[0][0]);
    ptx::barrier_wait(full, state_.full_parity());
    OF_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const tile::Words4 words = *reinterpret_cast<const tile::Words4*>(place_of(step));
      OF_UNROLL
      for (int i = 0; i < 8; ++i) {
        probs[8 * step + i] =
            tile::unpack_pair<DType::kF16>(words.word[i / 2], i % 2) * (1 / kRaise);
      }
    }
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::barrier_arrive_in(0, pipeline().empty[state_.stage]);
    state_.advance();
  }

 private:
  static constexpr int kSteps = kSpec.columns / 16;
  static constexpr float kRaise = 0x1p12F;  // the weights of 2^26 equal keys stay normal numbers

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename Layout<kSpec>::Shared>(); }
  OF_DEVICE auto& pipeline() const { return shared().pairing.probs_pipeline[warp_]; }
  OF_DEVICE uint32_t* place_of(int step) const {
    return shared().probs[warp_][state_.stage][step][tile::lane()];
  }

  int warp_ = ptx::shuffle(ptx::thread_index() / 32 - 4, 0);
  tile::PipelineState<Layout<kSpec>::kProbsStages> state_;
};

template <KernelSpec kSpec>
struct PairedBackward {
  using Layout = sm90::Layout<kSpec>;
  using Params = sm90::Params;

  OF_DEVICE static void run(const Params& params) {
    run_roles<kSpec>(params,
                     [&](Consumer<kSpec>& consumer) { mainloop(params.problem, consumer); });
  }

 private:
  static_assert(kSpec.paired && kSpec.head_dim == kSpec.value_dim);
  using Scores = float[kSpec.columns / 2];
  using Operand = uint32_t[kSpec.columns / 16][4];

  OF_DEVICE static bool makes_dv() { return ptx::cluster_rank() == 0; }

  // What can be settled about a block while its first product still runs. With the stats in
  // registers, its stage is free as soon as that ends.
  struct Outlook {
    Block block;
    attention::PrefetchedStats<kSpec.columns / 4> stats;  // rank 1 has the deltas for lses
    uint32_t stage;
    bool huge;
    bool ordinary;
    bool ready;  // the next turn's operands have arrived

    OF_DEVICE static Outlook take(const Problem& problem, Consumer<kSpec>& consumer,
                                  const attention::RowReach& reach) {
      Outlook outlook{consumer.block()};
      const Block& block = outlook.block;
      const auto& stats = ptx::shared_memory<typename Layout::Shared>().stats[consumer.qk.stage()];
      outlook.stats.stored.lses = makes_dv() ? stats.lses : stats.deltas;
      outlook.stats.prefetch_lses();
      outlook.stage = consumer.qk.advance();
      const bool arrived = consumer.qk.has_arrived() & consumer.vdo.has_arrived();
      outlook.ready = !ptx::any(block.is_last() | !arrived);
      outlook.huge = (block.flags & Block::kHuge) != 0;
      outlook.ordinary =
          !ptx::any(outlook.huge | rewrites_scores<kSpec>(problem, block, problem.scale) |
                    reach.cuts_lane(block.column, kSpec.columns));
      return outlook;
    }
  };

  OF_DEVICE static attention::RowReach reach_of(const Problem& problem,
                                                const Consumer<kSpec>& consumer) {
    const WorkItem& item = consumer.tile().item;
    return attention::RowReach::of<true>(band_of<kSpec>(problem, item.sequence),
                                         item.row + consumer.lane_row());
  }

  OF_DEVICE static void mainloop(const Problem& problem, Consumer<kSpec>& consumer) {
    if (!consumer.next_tile()) return;
    ProbsChannel<kSpec> channel;
    float sum[kSpec.head_dim / 2] = {};
    Scores scores = {};  // or dP
    consumer.qk.await();
    consumer.ping_pong_wait();
    consumer.gemm_qk(scores);
    consumer.ping_pong_arrive();
    attention::RowReach reach = reach_of(problem, consumer);
    Outlook outlook = Outlook::take(problem, consumer, reach);
    await_gemms<0>(scores);

    bool more = true;
    for (bool fresh = true; more;) {
      const bool last = outlook.block.is_last();
      consumer.qk.release(outlook.stage);
      consumer.finish_scores(outlook.block);
      Operand operand;
      softmax_step(problem, consumer, outlook, reach, channel, scores, operand);

      if (OF_RARELY(!outlook.ready)) consumer.vdo.await();
      const uint32_t stage = consumer.vdo.advance();
      consumer.ping_pong_wait(consumer.zero_after(operand));
      consumer.gemm_pv(sum, operand, stage, fresh);
      if (OF_RARELY(!outlook.ready)) {
        if (last) more = consumer.next_tile();
        if (more) consumer.qk.await();
      }
      consumer.gemm_qk(scores);  // after the last tile from stale operands, as in the forward
      consumer.ping_pong_arrive();
      await_gemms<1>(sum, operand);
      consumer.vdo.release(stage);
      fresh = last;
      if (OF_RARELY(last)) {
        makes_dv() ? consumer.template epilogue<1>(problem, sum, {1.0F, 1.0F})
                   : consumer.template epilogue<0>(problem, sum, {problem.scale, problem.scale});
        if (more) reach = reach_of(problem, consumer);
      }
      outlook = Outlook::take(problem, consumer, reach);
      await_gemms<0>(scores);
    }
  }

  OF_DEVICE static void softmax_step(const Problem& problem, const Consumer<kSpec>& consumer,
                                     const Outlook& outlook, const attention::RowReach& reach,
                                     ProbsChannel<kSpec>& channel, Scores& scores,
                                     Operand& operand) {
    if (makes_dv()) {
      const attention::GradientBlock<true> work{place_of(problem, consumer, outlook.block),
                                                reach,
                                                outlook.block.mask_state,
                                                outlook.huge,
                                                false,
                                                outlook.ordinary};
      attention::recompute_probs<kSpec.features, false>(
          scores, scores, problem, work, outlook.stats, {}, attention::BiasInPlace{});
      channel.send(scores);
    } else {
      Scores probs;
      channel.receive(probs);
      OF_UNROLL
      for (int i = 0; i < kSpec.columns / 2; ++i) {
        scores[i] = probs[i] * (scores[i] - outlook.stats.lse_log2(i));
      }
    }
    OF_UNROLL
    for (int i = 0; i < kSpec.columns / 2; i += 2) {
      tile::pack_into_operand<kSpec.dtype>(operand, i, scores[i], scores[i + 1]);
    }
  }
};

}  // namespace oneflash::sm90
