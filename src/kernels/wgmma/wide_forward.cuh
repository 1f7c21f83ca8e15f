// The forward pass for heads of up to 576 and values of up to 512, on dense, paged or listed keys.
//
// The first warpgroup computes S (64, 64) = Q K^T and its softmax, and hands P to the second, with
// the factors by which O must shrink. Each then adds P V to its half of O: the first before the
// next block's Q K^T, and the second beside that block's softmax. So every slot is free a good
// while before it is needed again.
#pragma once

#include "kernels/blockwise/results.cuh"
#include "kernels/wgmma/wide.cuh"

namespace oneflash::wgmma {

template <KernelSpec kSpec>
struct WideForward {
  using Layout = WideLayout<kSpec>;
  using Params = blockwise::Params;
  static constexpr int kRegisters[2] = {240, 184};

  OF_DEVICE static void run(const Params& params) { run_wide<kSpec, WideForward>(params); }

  template <int kHalf>
  OF_DEVICE static void consume(const Params& params, const Task& task,
                                WideConsumer<kSpec, kHalf>& consumer) {
    blockwise::Progress<kSpec> progress(params.problem, task);
    Output output = {};
    Softmax softmax;
    softmax.reset();
    if constexpr (kHalf == 1) {
      consumer.release_rows();
      follow(params.problem, task, consumer, progress, output);
    } else if (progress.advance(params.problem, task)) {
      lead(params.problem, task, consumer, progress, softmax, output);
    } else {
      consumer.release_rows();
    }
    epilogue<kHalf>(params, task, softmax, output);
  }

 private:
  using First = WideConsumer<kSpec, 0>;
  using Softmax = attention::Softmax<kSpec.dtype, kSpec.features>;
  using Scores = typename First::Scores;
  using Probs = typename First::Probs;
  using Output = float[kHalfColumns / 2];
  static constexpr int kFirstHalf = Layout::kFirstHalf;
  static_assert(kSpec.columns == 64);

  // Listed keys are read again and again, so the results should not push them out of L2.
  struct Results {
    OF_DEVICE static void store_row(const Tensor& tensor, int64_t offset, int columns,
                                    const Output& sums, int half, float factor) {
      tile::store_row<kSpec.dtype, Layout::kIndexed>(static_cast<uint16_t*>(tensor.data) + offset,
                                                     true, columns, sums, half, factor);
    }
  };

  OF_DEVICE static void lead(const Problem& problem, const Task& task, First& consumer,
                             blockwise::Progress<kSpec>& progress, Softmax& softmax,
                             Output& output) {
    Scores scores;
    Probs probs;
    consumer.template gemm_scores<0>(scores);
    weigh(problem, task, consumer, progress, softmax, scores, probs, output);
    while (progress.advance(problem, task)) {
      const Slot summed = gemm_pv<0>(consumer.cursor, output, probs);
      ++consumer.cursor.step;
      consumer.template gemm_half<0>(scores, kFirstHalf, true);
      tile::await_gemms<1>(output, probs);
      consumer.release(summed);
      consumer.template gemm_half<0>(scores, 1 - kFirstHalf, false);
      consumer.announce(kHanded);
      weigh(problem, task, consumer, progress, softmax, scores, probs, output);
    }
    consumer.announce(kHanded);
    const Slot summed = gemm_pv<0>(consumer.cursor, output, probs);
    tile::await_gemms<0>(output, probs);
    consumer.release(summed);
    ++consumer.cursor.step;
  }

  OF_DEVICE static void follow(const Problem& problem, const Task& task,
                               WideConsumer<kSpec, 1>& consumer,
                               blockwise::Progress<kSpec>& progress, Output& output) {
    consumer.announce(kTaken);
    for (; progress.advance(problem, task); ++consumer.cursor.step) {
      Probs probs;
      float factor[2];
      take_over(probs, factor);
      consumer.announce(kTaken);
      if (OF_RARELY(ptx::any(factor[0] != 1.0F || factor[1] != 1.0F))) {
        tile::scale_rows(output, factor);
      }
      const Slot summed = gemm_pv<1>(consumer.cursor, output, probs);
      tile::await_gemms<0>(output, probs);
      consumer.release(summed);
    }
  }

  // Returns the slot that it reads.
  template <int kHalf>
  OF_DEVICE static Slot gemm_pv(const SlotCursor<kSpec>& cursor, Output& output, Probs& probs) {
    const Slot slot = cursor.values(kHalf);
    if (kHalf == 1 || !cursor.values_are_in_keys) First::await(slot);
    tile::begin_gemms(output, probs);
    First::add_sum(output, probs, First::shared().columns[slot.index]);
    ptx::wgmma_commit();
    return slot;
  }

  // From scores in flight to P, which it also leaves for the second warpgroup.
  OF_DEVICE static void weigh(const Problem& problem, const Task& task, const First& consumer,
                              const blockwise::Progress<kSpec>& progress, Softmax& softmax,
                              Scores& scores, Probs& probs, Output& output) {
    const Block& block = progress.current();
    const bool masked = ptx::any(consumer.shared().needs_mask[consumer.cursor.keys(0).index]);
    const bool frees_keys = !consumer.cursor.values_are_in_keys;
    ptx::wgmma_wait<1>();
    if (frees_keys) consumer.release(consumer.cursor.keys(kFirstHalf));
    tile::await_gemms<0>(scores);
    if (frees_keys) consumer.release(consumer.cursor.keys(1 - kFirstHalf));
    if (!progress.has_next()) consumer.release_rows();
    const float scale = attention::made_positive(scores, problem.scale * kLog2E);
    if (OF_RARELY(masked)) {
      attention::hide_unseen<false>(scores, task.reach_of<kSpec>(First::lane_row()),
                                    problem.tile_mask, block.mask_state,
                                    task.place_of<kSpec>(problem, First::lane_row(), block));
    }
    float factor[2] = {1.0F, 1.0F};
    softmax.step(
        scores, scale,
        [&](const float(&more)[2]) {
          factor[0] *= more[0];
          factor[1] *= more[1];
          tile::scale_rows(output, more);
        },
        [&](int i, float first, float second) {
          tile::pack_into_operand<kSpec.dtype>(probs, i, first, second);
        });
    hand_over(probs, factor);
  }

  // The second warpgroup takes them after the next kHanded.
  OF_DEVICE static void hand_over(const Probs& probs, const float (&factor)[2]) {
    First::meet(kTaken);
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      First::handed(0, n) = {{probs[n][0], probs[n][1], probs[n][2], probs[n][3]}};
    }
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      First::shared().factors[First::thread()][half] = factor[half];
    }
  }

  OF_DEVICE static void take_over(Probs& probs, float (&factor)[2]) {
    First::meet(kHanded);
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
      First::announce(kHanded);
    } else {
      take_over(unused, factor);
    }
    if (!is_split) {
      return blockwise::store_rows<kSpec, Results>(problem.out, problem.value_dim, task, row,
                                                   output, factor, kHalf * kHalfColumns);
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
