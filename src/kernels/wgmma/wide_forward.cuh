// The forward pass for heads of up to 576 and values of up to 512, on dense, paged or listed keys.
//
// The first warpgroup computes S (64, 64) = Q K^T and its softmax, and hands P to the second, with
// the factors by which O must shrink. Each then adds P V to its half of O.
#pragma once

#include "kernels/blockwise/softmax_step.cuh"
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
    const Problem& problem = params.problem;
    WideConsumer<kSpec, kHalf> consumer(params, task);
    blockwise::Progress<kSpec> progress(problem, task);
    float output[kHalfColumns / 2] = {};
    Softmax softmax;
    softmax.reset();
    if (kHalf == 1) consumer.announce(consumer.kTaken);
    for (; progress.advance(problem, task); ++consumer.cursor.step) {
      Probs probs;
      float factor[2] = {1.0F, 1.0F};
      if constexpr (kHalf == 0) {
        weigh(problem, task, consumer, progress.current(), softmax, probs, factor);
        hand_over(probs, factor);
      } else {
        take_over(probs, factor);
        consumer.announce(consumer.kTaken);
      }
      if (OF_RARELY(ptx::any(factor[0] != 1.0F || factor[1] != 1.0F)))
        tile::scale_rows(output, factor);
      const int slot = consumer.cursor.values(kHalf);
      consumer.await(slot);
      tile::begin_gemms(output, probs);
      consumer.add_sum(output, probs, consumer.shared().columns[slot]);
      ptx::wgmma_commit();
      tile::await_gemms<0>(output, probs);
      consumer.release(slot);
    }
    epilogue<kHalf>(params, task, softmax, output);
  }

 private:
  using First = WideConsumer<kSpec, 0>;
  using Softmax = attention::Softmax<kSpec.dtype, kSpec.features>;
  using Probs = typename First::Probs;
  static_assert(kSpec.columns == 64);

  OF_DEVICE static void weigh(const Problem& problem, const Task& task, const First& consumer,
                              const Block& block, Softmax& softmax, Probs& probs,
                              float (&factor)[2]) {
    typename First::Scores scores;
    consumer.template gemm_scores<0>(scores, 0);
    consumer.template gemm_scores<0>(scores, 1);
    const auto place = task.place_of<kSpec>(problem, First::lane_row(), block);
    const auto reach = task.reach_of<kSpec>(First::lane_row());
    const bool masked = Layout::kIndexed || reach.cuts(block.column, kSpec.columns);
    const bool frees_keys = !consumer.cursor.values_are_in_keys;
    ptx::wgmma_wait<1>();
    if (frees_keys) consumer.release(consumer.cursor.keys(0));
    tile::await_gemms<0>(scores);
    if (frees_keys) consumer.release(consumer.cursor.keys(1));
    const float scale =
        attention::apply_score_mods<kSpec.features>(scores, problem, problem.scale, place);
    if (masked)
      attention::hide_unseen<false>(scores, reach, problem.tile_mask, block.mask_state, place);
    softmax.step(
        scores, scale,
        [&](const float(&shrink)[2]) {
          factor[0] *= shrink[0];
          factor[1] *= shrink[1];
        },
        [&](int i, float first, float second) {
          tile::pack_into_operand<kSpec.dtype>(probs, i, first, second);
        });
  }

  OF_DEVICE static void hand_over(const Probs& probs, const float (&factor)[2]) {
    First::meet(First::kTaken);
    OF_UNROLL
    for (int n = 0; n < 4; ++n)
      First::handed(0, n) = {{probs[n][0], probs[n][1], probs[n][2], probs[n][3]}};
    OF_UNROLL
    for (int half = 0; half < 2; ++half)
      First::shared().factors[First::thread()][half] = factor[half];
    First::announce(First::kHanded);
  }

  OF_DEVICE static void take_over(Probs& probs, float (&factor)[2]) {
    First::meet(First::kHanded);
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      const tile::Words4 piece = First::handed(0, n);
      OF_UNROLL
      for (int i = 0; i < 4; ++i) probs[n][i] = piece.word[i];
    }
    OF_UNROLL
    for (int half = 0; half < 2; ++half)
      factor[half] = First::shared().factors[First::thread()][half];
  }

  template <int kHalf>
  OF_DEVICE static void epilogue(const Params& params, const Task& task, const Softmax& softmax,
                                 const float (&output)[kHalfColumns / 2]) {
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
