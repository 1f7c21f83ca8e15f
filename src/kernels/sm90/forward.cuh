// The forward pass on Hopper.
//
// A warpgroup alternates between one turn at the tensor cores, in which it issues O += P V for a
// block and S = Q K^T for the next, and that block's softmax, during which the other warpgroups
// have their turns. The next block may belong to the next tile, so there is no pause between tiles:
// the finished tile is written out while the new one's first scores are computed.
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
    run_roles<kSpec>(params, [&](Consumer<kSpec>& consumer) { consume(params.problem, consumer); });
  }

 private:
  using Scores = float[kSpec.columns / 2];
  using Weights = uint32_t[kSpec.columns * bytes_of(Layout::kSumType) / 32][4];
  using Output = float[kSpec.value_dim / 2];

  // The next block's dropout. The warp would otherwise stand still until P V lets it issue Q K^T,
  // so a part is drawn then.
  static constexpr int kWeightSteps = kSpec.columns / 16;
  static constexpr int kStepsDrawnInTurn = kWeightSteps * 3 / 8;
  struct Kept {
    DropoutStream::Row row;
    attention::KeptMasks<kWeightSteps> masks;
  };

  // What a lane knows of the tile in hand.
  struct Rows {
    attention::Softmax softmax;
    attention::RowReach reach;
    float own_scale;  // these two serve FP8
    Carry<kSpec> carry;

    OF_DEVICE float scale(const Problem& problem) const {
      return Layout::kNarrow ? own_scale : problem.scale;
    }

    OF_DEVICE void begin(const Problem& problem, const Tile& tile, int lane_row) {
      const WorkItem& item = tile.item;
      if constexpr (Layout::kNarrow) own_scale = tile.scale;
      softmax.reset();
      reach = attention::RowReach::of<false>(band_of<kSpec>(problem, item.sequence),
                                             item.row + lane_row);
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
      const uint32_t key_stage = consumer.first.advance();
      const bool arrived = consumer.first.has_arrived() & consumer.second.has_arrived();
      const bool unusual =
          rows.softmax.unsettled() | rows.reach.cuts_lane(block.column, kSpec.columns) |
          ((block.flags & Block::kSpoiled) != 0) |
          attention::rewrites_scores<kSpec.features>(problem, rows.scale(problem)) |
          (kSpec.has(Feature::kMask) && block.mask_state != TileMask::kVisible);
      return {block, key_stage, ptx::any(unusual), !ptx::any(block.is_last() | !arrived)};
    }
  };

  OF_DEVICE static void consume(const Problem& problem, Consumer<kSpec>& consumer) {
    if (!consumer.next_tile()) return;
    Output output = {};
    Scores scores = {};
    Rows rows{};
    rows.begin(problem, consumer.tile(), consumer.lane_row());
    consumer.first.await();
    consumer.take_turn();
    consumer.template issue_scores<0>(scores);
    consumer.pass_turn();
    Kept kept{};
    draw<0, kWeightSteps>(problem, consumer, kept);
    Outlook outlook = Outlook::take(problem, consumer, rows);
    await_products<0>(scores);

    bool more = true;
    for (bool fresh = true; more;) {
      const bool last = outlook.block.is_last();
      if (!kSpec.streams_bias) consumer.first.release(outlook.key_stage);
      consumer.finish_scores(outlook.block);
      Weights weights;
      weigh(problem, consumer, outlook, fresh, rows, scores, output, weights);
      drop(problem, kept, weights);
      if (kSpec.streams_bias) consumer.first.release(outlook.key_stage);

      // After the last tile the scores are computed all the same, from stale keys, and dropped:
      // the compiler would serialise a product that is issued conditionally.
      const auto await_keys = [&] {
        if (last) more = consumer.next_tile();
        if (more) consumer.first.await();
      };
      constexpr bool kLate = Consumer<kSpec>::kResidentsComeLate;
      if (OF_RARELY(!outlook.ready)) {
        if (!kLate) await_keys();
        consumer.second.await();
      }
      const uint32_t value_stage = consumer.second.advance();
      consumer.take_turn(Layout::kNarrowSum ? consumer.zero_after(weights, rows.softmax.lane_sums())
                                            : 0);
      consumer.template issue_sum<1>(output, weights, value_stage, fresh);
      if (kLate && !outlook.ready) await_keys();
      draw<0, kStepsDrawnInTurn>(problem, consumer, kept);
      consumer.template issue_scores<0>(scores);
      consumer.pass_turn();

      draw<kStepsDrawnInTurn, kWeightSteps>(problem, consumer, kept);
      fresh = last;
      float factor[2] = {};
      if (OF_RARELY(last)) {
        finish_rows(problem, consumer, rows.softmax, factor);
        if (more) rows.begin(problem, consumer.tile(), consumer.lane_row());
      }
      await_products<1>(output, weights);
      consumer.second.release(value_stage);
      if constexpr (Layout::kNarrowSum) {
        rows.carry.count_block(consumer, output, rows.softmax, last);
      }
      if (OF_RARELY(last)) {
        consumer.template write_result<0>(problem, output, factor);
        consumer.hand_over_results();
      }
      outlook = Outlook::take(problem, consumer, rows);
      await_products<0>(scores);
    }
  }

  template <int kFirstStep, int kEndStep>
  OF_DEVICE static void draw(const Problem& problem, const Consumer<kSpec>& consumer, Kept& kept) {
    if (!kSpec.has(Feature::kDropout) || !problem.dropout.active()) return;
    if constexpr (kFirstStep == 0) {
      const Block block = consumer.block();
      const auto place = place_of(problem, consumer, block);
      kept.row = block.dropout.row(place.query(0), place.key(0));
    }
    OF_UNROLL
    for (int step = kFirstStep; step < kEndStep; ++step) {
      kept.masks.draw(step, kept.row, problem.dropout.threshold);
    }
  }

  OF_DEVICE static void drop(const Problem& problem, const Kept& kept, Weights& weights) {
    if constexpr (kSpec.has(Feature::kDropout)) {
      if (problem.dropout.active()) kept.masks.apply(weights);
    }
  }

  OF_DEVICE static void weigh(const Problem& problem, const Consumer<kSpec>& consumer,
                              const Outlook& outlook, bool fresh, Rows& rows, Scores& scores,
                              Output& output, Weights& weights) {
    const Block& block = outlook.block;
    // It pays only where tiles are much taller than a block is wide.
    const auto is_hidden = [&] {
      return Layout::kGroups == 3 && (block.flags & Block::kSpoiled) == 0 &&
             rows.reach.misses(block.column, kSpec.columns);
    };
    const auto adjust = [&] {
      const auto place = place_of(problem, consumer, block);
      const float scale = attention::prepare_scores<kSpec.features>(
          scores, problem, rows.scale(problem), place, bias_at<kSpec>(outlook.key_stage));
      // FP8 has no registers to keep the whole of the reach in.
      const auto reach =
          Layout::kNarrowSum ? attention::RowReach::of<false>(place.band, place.row) : rows.reach;
      attention::hide_unseen<kSpec.has(Feature::kMask)>(scores, reach, problem.tile_mask,
                                                        block.mask_state, place);
      if ((block.flags & Block::kSpoiled) != 0) rows.softmax.spoil();
      return scale;
    };
    rows.softmax.template step_if<Layout::kNarrowSum>(
        outlook.unusual, is_hidden, adjust, scores, rows.scale(problem) * kLog2E,
        [&](const float(&factor)[2]) {
          if (!fresh) tile::scale_rows(output, factor);
          if constexpr (Layout::kNarrowSum) rows.carry.shrink(factor);
        },
        [&](int i, float first, float second) {
          tile::pack_into_operand<Layout::kSumType>(weights, i, first, second);
        });
  }

  // Writes the finished tile's lse, and finds what its output must be multiplied by.
  OF_DEVICE static void finish_rows(const Problem& problem, const Consumer<kSpec>& consumer,
                                    const attention::Softmax& softmax, float (&factor)[2]) {
    const Tile& tile = consumer.finished_tile();
    const int32_t row = tile.item.row + consumer.lane_row();
    const Range rows{0, problem.lse.present() ? tile.item.sequence.queries.length : 0};
    float* const lses = tile.lse;
    float lse[2];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const attention::RowResult result = attention::finish_row_with_sink(
          problem, tile.sink, softmax.reference(half), softmax.row_sum(half));
      factor[half] = Layout::kNarrow ? result.factor * tile.value_descale : result.factor;
      lse[half] = result.lse;
    }
    // A quad's first two lanes each write one of its rows.
    const int half = tile::lane_column() / 2;
    if (half < 2 && rows.contains(row + 8 * half)) {
      lses[(row + 8 * half) * problem.lse.row_stride] = half == 0 ? lse[0] : lse[1];
    }
  }
};

}  // namespace oneflash::sm90
