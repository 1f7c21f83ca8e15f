// The forward pass on Hopper.
//
// A warpgroup alternates between one turn at the tensor cores, in which it issues O += P V for a
// block and S = Q K^T for the next, and that block's softmax, during which the other warpgroups
// have their turns. The next block may belong to the next tile, so there is no pause between tiles:
// the finished tile is written out while the new one's first scores are computed.
#pragma once

#include "kernels/sm90/consumer.cuh"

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
  using Weights = uint32_t[kSpec.columns / 16][4];
  using Output = float[kSpec.value_dim / 2];

  // What a lane knows of the tile in hand.
  struct Rows {
    attention::Softmax softmax;
    attention::RowReach reach;
    DropoutStream dropout;

    OF_DEVICE void begin(const Problem& problem, const WorkItem& item, int lane_row) {
      softmax.reset();
      reach = attention::RowReach::of<false>(band_of(problem, item.sequence), item.row + lane_row);
      if (kSpec.options && problem.dropout.active()) {
        dropout = DropoutStream::of(problem.dropout, item.batch, item.head);
      }
    }
  };

  OF_DEVICE static void consume(const Problem& problem, Consumer<kSpec>& consumer) {
    if (!consumer.next_tile()) return;
    Output output = {};
    Scores scores = {};
    Rows rows{};
    rows.begin(problem, consumer.tile().item, consumer.lane_row());
    consumer.first.await();
    consumer.take_turn();
    consumer.template issue_scores<0, true>(scores, consumer.first.address());
    Block block = consumer.block();
    await_products<0>(scores);

    bool more = true;
    for (bool fresh = true; more;) {
      const bool last = (block.flags & Block::kLast) != 0;
      const WorkItem& item = consumer.tile().item;
      consumer.first.release(consumer.first.stage());
      consumer.first.advance();
      consumer.finish_scores(block);

      Weights weights;
      weigh(problem, item, block, consumer.lane_row(), fresh, rows, scores, output, weights);

      // After the last tile the scores are computed all the same, from stale keys, and dropped:
      // the compiler would serialise a product that is issued conditionally.
      const auto await_keys = [&] {
        if (last) more = consumer.next_tile();
        if (more) consumer.first.await();
      };
      if (!kSpec.late_waits) await_keys();
      consumer.second.await();
      consumer.take_turn();
      consumer.template issue_sum<1>(output, weights, consumer.second.address(), fresh);
      if (kSpec.late_waits) await_keys();
      consumer.template issue_scores<0, true>(scores, consumer.first.address());
      await_products<1>(output, weights);
      consumer.second.release(consumer.second.stage());
      consumer.second.advance();

      fresh = last;
      if (last) {
        write_rows(problem, item, consumer.lane_row(), rows.softmax, output);
        if (more) rows.begin(problem, consumer.tile().item, consumer.lane_row());
      }
      block = consumer.block();
      await_products<0>(scores);
    }
  }

  OF_DEVICE static void weigh(const Problem& problem, const WorkItem& item, const Block& block,
                              int lane_row, bool fresh, Rows& rows, Scores& scores, Output& output,
                              Weights& weights) {
    const attention::ScorePlace<false> place{item.batch, item.head, item.row + lane_row, block.column,
                                             band_of(problem, item.sequence)};
    const float scale = attention::prepare_scores<kSpec.options>(scores, problem, problem.scale, place);
    attention::hide_unseen<kSpec.options>(scores, rows.reach, problem.tile_mask, block.mask_state, place);
    rows.softmax.step(
        scores, scale,
        [&](const float(&factor)[2]) {
          if (!fresh) tile::scale_rows(output, factor);
        },
        [&](int i, float first, float second) {
          tile::pack_into_operand<kSpec.dtype>(weights, i, first, second);
        });
    if ((block.flags & Block::kSpoiled) != 0) rows.softmax.spoil();
    if (kSpec.options && problem.dropout.active()) {
      attention::drop_weights(weights, rows.dropout, problem.dropout.threshold, place);
    }
  }

  OF_DEVICE static void write_rows(const Problem& problem, const WorkItem& item, int lane_row,
                                   const attention::Softmax& softmax, const Output& output) {
    const SequenceSpan& span = item.sequence.queries;
    const int32_t row = item.row + lane_row;
    float factor[2];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const attention::RowResult result =
          attention::finish_row(problem, item.head, softmax.reference(half), softmax.row_sum(half));
      factor[half] = result.factor;
      if (problem.lse.present() && tile::lane_column() == 0 && row + 8 * half < span.length) {
        *problem.lse.at<float>(span.entry, span.start + row + 8 * half, item.head) = result.lse;
      }
    }
    store_rows<kSpec>(problem.out, item, row, problem.value_dim, output, factor);
  }
};

}  // namespace oneflash::sm90
