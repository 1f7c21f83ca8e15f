// The forward pass on Hopper: warp-specialised, persistent, and ping-pong between warpgroups.
//
// For its 64 queries and each block of keys, a consumer warpgroup computes
//   S (64, columns) = Q K^T      P = softmax step of S      O (64, value_dim) += P V
// In one turn at the tensor cores it issues PV for a block and QK for the next. That block's
// softmax runs during the other warpgroups' turns. The next block may belong to the next tile, so a
// tile's epilogue runs beside the first QK of the one after it.
#pragma once

#include "kernels/sm90/block_options.cuh"
#include "kernels/sm90/fp8.cuh"
#include "kernels/sm90/roles.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct Forward {
  using Layout = sm90::Layout<kSpec>;
  using Params = sm90::Params;

  OF_DEVICE static void run(const Params& params) {
    run_roles<kSpec>(params,
                     [&](Consumer<kSpec>& consumer) { mainloop(params.problem, consumer); });
  }

 private:
  using Softmax = attention::Softmax<Layout::kSumType, kSpec.features, kSpec.value_dim <= 128>;
  using Scores = float[kSpec.columns / 2];
  using Probs = uint32_t[kSpec.columns * bytes_of(Layout::kSumType) / 32][4];
  using Output = float[kSpec.value_dim / 2];

  // Where instructions limit a tile of one block, masking only its last quarter saves 2%.
  static constexpr int kTailFrom =
      kSpec.value_dim <= 64 && Layout::kWarpgroups == 2 && !kSpec.has(Feature::kBlockMask) ? 96 : 0;

  // The next block's dropout. The warp would otherwise stand still until P V lets it issue Q K^T,
  // so a part is drawn then.
  static constexpr int kProbSteps = kSpec.columns / 16;
  static constexpr int kStepsDrawnInTurn = kProbSteps * 3 / 8;
  struct Kept {
    DropoutStream::Row row;
    attention::KeptMasks<kProbSteps> masks;
  };

  // The softmax state and visible keys of the lane's two queries.
  struct Rows {
    Softmax softmax;
    attention::RowReach reach;
    float own_scale;  // these two serve FP8
    AccumulatorPromotion<kSpec> promotion;

    OF_DEVICE float scale(const Problem& problem) const {
      return Layout::kFp8 ? own_scale : problem.scale;
    }

    OF_DEVICE void begin(const Problem& problem, const Consumer<kSpec>& consumer) {
      const WorkItem& item = consumer.tile().item;
      if constexpr (Layout::kFp8) own_scale = consumer.tile().scale;
      softmax.reset();
      const int32_t first = consumer.packed_row(0).token;
      reach =
          attention::RowReach::of<false>(band_of<kSpec>(problem, item.sequence), item.row + first,
                                         consumer.packed_row(1).token - first);
    }
  };

  // From the end of one turn to the start of the next, every cycle counts. So all that can be
  // settled about a block is settled while its scores are still being computed.
  struct Outlook {
    Block block;
    uint32_t key_stage;
    bool unusual;  // it needs more than the softmax's usual step
    bool ready;    // the next turn's operands have arrived

    OF_DEVICE static Outlook take(const Problem& problem, Consumer<kSpec>& consumer,
                                  const Rows& rows) {
      const Block block = consumer.block();
      const uint32_t key_stage = consumer.qk.advance();
      const bool arrived = consumer.qk.has_arrived() & consumer.vdo.has_arrived();
      const bool unusual =
          rows.softmax.unsettled() | rows.reach.cuts_lane(block.column, kSpec.columns) |
          ((block.flags & Block::kSpoiled) != 0) |
          rewrites_scores<kSpec>(problem, block, rows.scale(problem)) |
          (kSpec.has(Feature::kBlockMask) && block.mask_state != TileMask::kVisible);
      return {block, key_stage, ptx::any(unusual), !ptx::any(block.is_last() | !arrived)};
    }
  };

  OF_DEVICE static void mainloop(const Problem& problem, Consumer<kSpec>& consumer) {
    if (!consumer.next_tile()) return;
    Output output = {};
    Scores scores = {};
    Rows rows{};
    rows.begin(problem, consumer);
    consumer.qk.await();
    consumer.ping_pong_wait();
    consumer.gemm_qk(scores);
    consumer.ping_pong_arrive();
    Kept kept{};
    draw<0, kProbSteps>(problem, consumer, kept);
    Outlook outlook = Outlook::take(problem, consumer, rows);
    await_gemms<0>(scores);

    bool more = true;
    for (bool fresh = true; more;) {
      const bool last = outlook.block.is_last();
      if (!kSpec.streams_bias) consumer.qk.release(outlook.key_stage);
      consumer.finish_scores(outlook.block);
      Probs probs;
      softmax_step(problem, consumer, outlook, fresh, rows, scores, output, probs);
      drop(problem, kept, probs);
      if (kSpec.streams_bias) consumer.qk.release(outlook.key_stage);

      // After the last tile the scores are computed all the same, from stale keys, and dropped:
      // the compiler would serialise a product that is issued conditionally.
      const auto await_keys = [&] {
        if (last) more = consumer.next_tile();
        if (more) consumer.qk.await();
      };
      constexpr bool kLate = Consumer<kSpec>::kResidentsComeLate;
      if (OF_RARELY(!outlook.ready)) {
        if (!kLate) await_keys();
        consumer.vdo.await();
      }
      const uint32_t value_stage = consumer.vdo.advance();
      consumer.ping_pong_wait(Layout::kFp8Pv ? consumer.zero_after(probs, rows.softmax.lane_sums())
                                             : 0);
      consumer.gemm_pv(output, probs, value_stage, fresh);
      if (kLate && !outlook.ready) await_keys();
      draw<0, kStepsDrawnInTurn>(problem, consumer, kept);
      consumer.gemm_qk(scores);
      const bool prolongs = prolongs_turn(fresh, last);
      end_turn_if(!prolongs, consumer);

      draw<kStepsDrawnInTurn, kProbSteps>(problem, consumer, kept);
      fresh = last;
      float factor[2] = {};
      if (OF_RARELY(last)) {
        epilogue_lse(problem, consumer, rows.softmax, factor);
        end_turn_if(prolongs, consumer);
        if (more) rows.begin(problem, consumer);
      }
      await_gemms<1>(output, probs);
      consumer.vdo.release(value_stage);
      if constexpr (Layout::kFp8Pv) {
        rows.promotion.count_block(consumer, output, rows.softmax, last);
      }
      if (OF_RARELY(last)) {
        consumer.template epilogue<0>(problem, output, factor);
        consumer.hand_over_results();
      }
      outlook = Outlook::take(problem, consumer, rows);
      await_gemms<0>(scores);
    }
  }

  // With narrow heads a turn is so short that the warpgroups' softmaxes would run together, and
  // queue for the same units. A longer one at each tile's end keeps them apart. Three warpgroups
  // gain from that only with tiles of one block.
  OF_DEVICE static bool prolongs_turn(bool first, bool last) {
    return kSpec.value_dim <= 80 && !Layout::kFp8 && last && (Layout::kWarpgroups == 2 || first);
  }
  OF_DEVICE static void end_turn_if(bool ends, const Consumer<kSpec>& consumer) {
    if (ends) consumer.ping_pong_arrive();
  }

  template <int kFirstStep, int kEndStep>
  OF_DEVICE static void draw(const Problem& problem, const Consumer<kSpec>& consumer, Kept& kept) {
    if (!kSpec.has(Feature::kDropout) || !problem.dropout.active()) return;
    if constexpr (kFirstStep == 0) {
      const Block block = consumer.block();
      // Heads are not packed with dropout.
      kept.row = block.dropout.row(consumer.tile().item.row + consumer.lane_row(),
                                   block.column + tile::lane_column());
    }
    OF_UNROLL
    for (int step = kFirstStep; step < kEndStep; ++step) {
      kept.masks.draw(step, kept.row, problem.dropout.threshold);
    }
  }

  OF_DEVICE static void drop(const Problem& problem, const Kept& kept, Probs& probs) {
    if constexpr (kSpec.has(Feature::kDropout)) {
      if (problem.dropout.active()) kept.masks.apply(probs);
    }
  }

  OF_DEVICE static void softmax_step(const Problem& problem, const Consumer<kSpec>& consumer,
                                     const Outlook& outlook, bool fresh, Rows& rows, Scores& scores,
                                     Output& output, Probs& probs) {
    const Block& block = outlook.block;
    // It pays only where tiles are much taller than a block is wide.
    const auto is_hidden = [&] {
      return Layout::kWarpgroups == 3 && (block.flags & Block::kSpoiled) == 0 &&
             rows.reach.misses(block.column, kSpec.columns);
    };
    const auto adjust = [&] {
      const auto place = place_of(problem, consumer, block);
      const float scale = attention::apply_score_mods<kSpec.features>(
          scores, problem, rows.scale(problem), place, bias_of<kSpec>(block, outlook.key_stage));
      // FP8 has no registers to keep the whole of the reach in.
      const auto reach =
          Layout::kFp8Pv ? attention::RowReach::of<false>(place.band, place.row) : rows.reach;
      attention::hide_unseen<kSpec.has(Feature::kBlockMask), kTailFrom>(
          scores, reach, problem.tile_mask, block.mask_state, place);
      if ((block.flags & Block::kSpoiled) != 0) rows.softmax.spoil();
      return scale;
    };
    rows.softmax.step_if(
        outlook.unusual, is_hidden, adjust, scores, rows.scale(problem) * kLog2E,
        [&](const float(&factor)[2]) {
          if (!fresh) tile::scale_rows(output, factor);
          if constexpr (Layout::kFp8Pv) rows.promotion.shrink(factor);
        },
        [&](int i, float first, float second) {
          tile::pack_into_operand<Layout::kSumType>(probs, i, first, second);
        });
  }

  // Writes the finished tile's lse, and finds what its output must be multiplied by.
  OF_DEVICE static void epilogue_lse(const Problem& problem, const Consumer<kSpec>& consumer,
                                     const Softmax& softmax, float (&factor)[2]) {
    if constexpr (kSpec.split_kv) {
      if (consumer.finished_a_split()) {
        OF_UNROLL
        for (int half = 0; half < 2; ++half) {
          attention::store_partial_stats<kSpec>(consumer.partial_row(half),
                                                consumer.is_result(consumer.packed_row(half)),
                                                softmax, half);
        }
        return;
      }
    }
    const Tile& tile = consumer.finished_tile();
    float sinks[2] = {-kInfinity, -kInfinity};
    if (OF_RARELY(problem.sinks.present())) {
      OF_UNROLL
      for (int half = 0; half < 2; ++half) {
        sinks[half] = attention::sink_of(problem, tile.item.head + consumer.packed_row(half).head);
      }
    }
    float lse[2];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const attention::RowResult result = attention::finish_row_with_sink(
          problem, sinks[half], softmax.running_max(half), softmax.row_sum(half));
      factor[half] = Layout::kFp8 ? result.factor * tile.value_descale : result.factor;
      lse[half] = result.lse;
    }
    // A quad's first two lanes each write one of its rows.
    const int half = tile::lane_column() / 2;
    const GqaPacking::Row row = consumer.packed_row(half % 2);
    if (half < 2 && problem.lse.present() && consumer.is_result(row)) {
      tile.lse[problem.lse.offset(0, tile.item.row + row.token, row.head)] =
          half == 0 ? lse[0] : lse[1];
    }
  }
};

}  // namespace oneflash::sm90
