// The forward pass for heads of up to 576 and values of up to 512, on dense, paged or listed keys.
//
// The first warpgroup computes S (64, 64) = Q K^T and its softmax, and hands P to the second, with
// the factors by which O must shrink. Each then adds P V to its half of O: the second beside the
// next block's Q K^T, and the first beside its softmax.
#pragma once

#include "kernels/blockwise/results.cuh"
#include "kernels/wgmma/wide.cuh"

namespace oneflash::wgmma {

template <KernelSpec kSpec>
struct WideForward {
  using Layout = WideLayout<kSpec>;
  using Params = blockwise::Params;
  static constexpr int kRegisters[2] = {240, 176};

  OF_DEVICE static void run(const Params& params) { run_wide<kSpec, WideForward>(params); }

  template <int kHalf>
  OF_DEVICE static void consume(const Params& params, const Task& task) {
    WideConsumer<kSpec, kHalf> consumer(params, task);
    blockwise::Progress<kSpec> progress(params.problem, task);
    Output output = {};
    Softmax softmax;
    softmax.reset();
    if constexpr (kHalf == 0) {
      if (progress.advance(params.problem, task)) {
        lead(params.problem, task, consumer, progress, softmax, output);
      }
    } else {
      follow(params.problem, task, consumer, progress, output);
    }
    epilogue<kHalf>(params, task, softmax, output);
  }

 private:
  using First = WideConsumer<kSpec, 0>;
  using Softmax = attention::Softmax<kSpec.dtype, kSpec.features>;
  using Scores = typename First::Scores;
  using Probs = typename First::Probs;
  using Output = float[kHalfColumns / 2];
  static_assert(kSpec.columns == 64);

  OF_DEVICE static void lead(const Problem& problem, const Task& task, First& consumer,
                             blockwise::Progress<kSpec>& progress, Softmax& softmax,
                             Output& output) {
    Scores scores;
    Probs probs;
    float factor[2];
    consumer.template gemm_scores<0>(scores);
    weigh<0>(problem, task, consumer, progress.current(), softmax, scores);
    read_handed(probs, factor);
    while (progress.advance(problem, task)) {
      const SlotCursor summed = consumer.cursor;
      ++consumer.cursor.step;
      consumer.template gemm_scores<0>(scores);
      gemm_pv<0>(summed, output, probs);
      weigh<1>(problem, task, consumer, progress.current(), softmax, scores);
      tile::await_gemms<0>(output, probs);
      consumer.release(summed.values(0));
      read_handed(probs,
                  factor);  // a copy between registers would make ptxas serialise the products
      shrink(output, factor);
    }
    gemm_pv<0>(consumer.cursor, output, probs);
    tile::await_gemms<0>(output, probs);
  }

  OF_DEVICE static void follow(const Problem& problem, const Task& task,
                               WideConsumer<kSpec, 1>& consumer,
                               blockwise::Progress<kSpec>& progress, Output& output) {
    consumer.announce(consumer.kTaken);
    for (; progress.advance(problem, task); ++consumer.cursor.step) {
      Probs probs;
      float factor[2];
      take_over(probs, factor);
      consumer.announce(consumer.kTaken);
      shrink(output, factor);
      gemm_pv<1>(consumer.cursor, output, probs);
      tile::await_gemms<0>(output, probs);
      consumer.release(consumer.cursor.values(1));
    }
  }

  OF_DEVICE static void shrink(Output& output, const float (&factor)[2]) {
    if (OF_RARELY(ptx::any(factor[0] != 1.0F || factor[1] != 1.0F))) {
      tile::scale_rows(output, factor);
    }
  }

  template <int kHalf>
  OF_DEVICE static void gemm_pv(const SlotCursor& cursor, Output& output, Probs& probs) {
    const int slot = cursor.values(kHalf);
    ptx::barrier_wait(First::shared().slots.full[slot], cursor.full_parity());
    tile::begin_gemms(output, probs);
    First::add_sum(output, probs, First::shared().columns[slot]);
    ptx::wgmma_commit();
  }

  // From scores in flight, behind which are `kLater` other products, to P, which it hands over.
  template <int kLater>
  OF_DEVICE static void weigh(const Problem& problem, const Task& task, const First& consumer,
                              const Block& block, Softmax& softmax, Scores& scores) {
    const bool masked = ptx::any(consumer.shared().needs_mask[consumer.cursor.keys(0)]);
    const bool frees_keys = !consumer.cursor.values_are_in_keys;
    ptx::wgmma_wait<kLater + 1>();
    if (frees_keys) consumer.release(consumer.cursor.keys(1));
    tile::await_gemms<kLater>(scores);
    if (frees_keys) consumer.release(consumer.cursor.keys(0));
    const float scale = attention::made_positive(scores, problem.scale * kLog2E);
    if (OF_RARELY(masked)) {
      attention::hide_unseen<false>(scores, task.reach_of<kSpec>(First::lane_row()),
                                    problem.tile_mask, block.mask_state,
                                    task.place_of<kSpec>(problem, First::lane_row(), block));
    }
    Probs probs;
    float factor[2] = {1.0F, 1.0F};
    softmax.step(
        scores, scale,
        [&](const float(&more)[2]) {
          factor[0] *= more[0];
          factor[1] *= more[1];
        },
        [&](int i, float first, float second) {
          tile::pack_into_operand<kSpec.dtype>(probs, i, first, second);
        });
    hand_over(probs, factor);
  }

  OF_DEVICE static void hand_over(const Probs& probs, const float (&factor)[2]) {
    First::meet(First::kTaken);
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      First::handed(0, n) = {{probs[n][0], probs[n][1], probs[n][2], probs[n][3]}};
    }
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      First::shared().factors[First::thread()][half] = factor[half];
    }
    First::announce(First::kHanded);
  }

  OF_DEVICE static void take_over(Probs& probs, float (&factor)[2]) {
    First::meet(First::kHanded);
    read_handed(probs, factor);
  }

  OF_DEVICE static void read_handed(Probs& probs, float (&factor)[2]) {
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      const tile::Words4 piece = First::handed(0, n);
      OF_UNROLL
      for (int i = 0; i < 4; ++i) probs[n][i] = piece.word[i];
    }
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      factor[half] = First::shared().factors[First::thread()][half];
    }
  }

  template <int kHalf>
  OF_DEVICE static void epilogue(const Params& params, const Task& task, const Softmax& softmax,
                                 const Output& output) {
    const Problem& problem = params.problem;
    const int row = First::lane_row();
    const bool is_split = kSpec.split_kv && task.split.is_partial();
    Probs unused = {};
    float factor[2] = {};
    if constexpr (kHalf == 0) {
      if (!is_split) blockwise::finish_rows<kSpec>(problem, task, row, softmax, factor);
      hand_over(unused, factor);
    } else {
      take_over(unused, factor);
    }
    if (!is_split) {
      return blockwise::store_rows<kSpec, Products<kSpec.dtype>>(
          problem.out, problem.value_dim, task, row, output, factor, kHalf * kHalfColumns);
    }
    blockwise::for_each_partial_row<kSpec>(
        params.schedule.split_kv, task, row, [&](float* target, bool exists, int half) {
          tile::store_row_unrounded(target + kHalf * kHalfColumns, exists, kHalfColumns, output,
                                    half, 1.0F);
          if (kHalf == 0) attention::store_partial_stats<kSpec>(target, exists, softmax, half);
        });
  }
};

}  // namespace oneflash::wgmma
