// The backward pass for wide heads: one source for the kernels that own 64 rows of dq, of dk and of
// dv. Where rows are keys, read the products transposed.
//
// The first warpgroup computes S (64, columns) = Q K^T and the second dP = dO V^T. They swap those,
// and both find dS. Each then adds dS K to its half of dQ, or dS^T Q to its half of dK. dV needs no
// dP, so there each computes S over half of the features. Listed keys belong to no tile: dq's
// kernel scatters their gradients.
#pragma once

#include "kernels/wgmma/wide_scatter.cuh"

namespace oneflash::wgmma {

template <KernelSpec kSpec>
struct WideBackward {
  using Layout = WideLayout<kSpec>;
  using Params = blockwise::Params;
  static constexpr int kRegisters[2] = {216, Layout::kHasTail ? 232 : 216};

  OF_DEVICE static void run(const Params& params) { run_wide<kSpec, WideBackward>(params); }

  template <int kHalf>
  OF_DEVICE static void consume(const Params& params, const Task& task,
                                WideConsumer<kSpec, kHalf>& consumer) {
    constexpr bool kHasTail = Layout::kHasTail && kHalf == 1 && kWantsDs;
    const Problem& problem = params.problem;
    auto& shared = consumer.shared();
    const int row = consumer.lane_row();
    auto reader = stats_reader(params, task, row);
    const attention::RowReach reach = task.reach_of<kSpec>(row);
    blockwise::Progress<kSpec> progress(problem, task);
    float sums[kHalfColumns / 2] = {};
    float tail_sums[kHasTail ? kTailColumns / 2 : 1] = {};
    float ds_sums[2] = {};
    const bool has_mean_key =
        kSpec.has(Feature::kMeanKey) &&
        attention::has_mean_key(problem, task.item.batch, task.item.head / problem.group);
    for (bool more = progress.advance(problem, task); more; ++consumer.cursor.step) {
      const Block block = progress.current();
      Scores both[2];
      multiply_and_swap(consumer, both);
      const Slot slot = kWantsDs ? consumer.cursor.keys(kHalf) : consumer.cursor.values(kHalf);
      if (kHalf == 1 || !kWantsDs) consumer.await(slot);
      if constexpr (kByKeys) reader.slot = slot.index;
      auto place = task.place_of<kSpec>(problem, row, block);
      const attention::GradientBlock<kByKeys, decltype(place)> work{place, reach, block.mask_state,
                                                                    reader.huge(), false};
      Probs p;
      Probs ds;
      attention::softmax_backward<kSpec.features, kWantsDs>(
          both[0], both[1], problem, work, reader.stats(), [&](int i) {
            tile::pack_into_operand<kSpec.dtype>(p, i, both[0][i], both[0][i + 1]);
            tile::pack_into_operand<kSpec.dtype>(ds, i, both[1][i], both[1][i + 1]);
          });
      if constexpr (Layout::kIndexed) Scatter::template store_operand<kHalf>(kHalf == 0 ? ds : p);

      Probs& weights = kWantsDs ? ds : p;
      tile::begin_gemms(sums, tail_sums, weights);
      consumer.add_sum(sums, weights, shared.columns[slot.index]);
      if constexpr (kHasTail) consumer.add_sum(tail_sums, weights, shared.tails[slot.index / 2]);
      ptx::wgmma_commit();
      more = progress.advance(problem, task);  // while the product runs
      if (has_mean_key) attention::add_to_row_sums(ds_sums, both[1]);
      const auto finish_sums = [&] {
        tile::await_gemms<0>(sums, tail_sums, weights);
        consumer.release(slot);
      };
      if constexpr (Layout::kIndexed) {
        Scatter::add(params, task, block, consumer, finish_sums);
      } else {
        finish_sums();
      }
    }
    consumer.release_rows();
    const auto finish = [&](auto& part, int column) {
      if (has_mean_key) {
        blockwise::subtract_mean_key<Products<kSpec.dtype>>(problem, task, part, ds_sums, column);
      }
      store(problem, task, part, column);
    };
    finish(sums, kHalf * kHalfColumns);
    if constexpr (kHasTail) finish(tail_sums, kMainColumns);
  }

 private:
  using First = WideConsumer<kSpec, 0>;
  using Scatter = WideScatter<kSpec>;
  using Scores = typename First::Scores;
  using Probs = typename First::Probs;
  static constexpr bool kByKeys = Layout::kByKeys;
  static constexpr bool kWantsDs = !kSpec.dv;
  static_assert(kSpec.columns == 32 || (kSpec.dv && kSpec.columns == 64));

  // Where columns are queries, a warpgroup's stats come with the half that it sums.
  struct SlotStatsReader {
    int slot;

    OF_DEVICE attention::ColumnStats stats() const {
      return {First::shared().stats[slot].lses, First::shared().stats[slot].deltas};
    }
    OF_DEVICE bool huge() const {
      const float* lses = stats().lses + tile::lane();
      return ptx::any(attention::is_huge(lses[0]) | attention::is_huge(lses[kSpec.columns - 32]));
    }
  };

  OF_DEVICE static auto stats_reader(const Params& params, const Task& task, int row) {
    if constexpr (kByKeys) {
      return SlotStatsReader{};
    } else {
      return blockwise::RowStatsReader::of<kSpec>(params, task, row);
    }
  }

  // Gives both warpgroups S, and dP if it is wanted.
  template <int kHalf>
  OF_DEVICE static void multiply_and_swap(const WideConsumer<kSpec, kHalf>& consumer,
                                          Scores (&both)[2]) {
    if constexpr (kWantsDs) {
      consumer.template gemm_scores<kHalf>(both[kHalf]);
    } else {
      consumer.template gemm_half<0>(both[kHalf], kHalf, true);
    }
    tile::await_gemms<0>(both[kHalf]);
    if (!kWantsDs) {
      consumer.release(consumer.cursor.keys(kHalf));
    } else if (kHalf == 1 && !consumer.cursor.values_are_in_keys) {
      consumer.release(consumer.cursor.values(0));
      consumer.release(consumer.cursor.values(1));
    }
    consumer.meet(kTaken);  // the other has done with its last operand
    OF_UNROLL
    for (int n = 0; n < First::kHandedPieces; ++n) {
      const float* four = both[kHalf] + 4 * n;
      consumer.handed(kHalf, n) = {{ptx::bits_of(four[0]), ptx::bits_of(four[1]),
                                    ptx::bits_of(four[2]), ptx::bits_of(four[3])}};
    }
    consumer.meet(kHanded);
    OF_UNROLL
    for (int n = 0; n < First::kHandedPieces; ++n) {
      const tile::Words4 piece = consumer.handed(1 - kHalf, n);
      OF_UNROLL
      for (int i = 0; i < 4; ++i) both[1 - kHalf][4 * n + i] = ptx::float_of(piece.word[i]);
    }
    OF_UNROLL
    for (int i = 0; i < (kWantsDs ? 0 : kSpec.columns / 2); ++i) both[0][i] += both[1][i];
  }

  // The sum over a part of a group stays float32; see plan/gqa_split.h.
  template <int kSize>
  OF_DEVICE static void store(const Problem& problem, const Task& task, const float (&sums)[kSize],
                              int column) {
    const Tensor& result = kSpec.dq   ? problem.grad.dq
                           : kSpec.dk ? problem.grad.dk
                                      : problem.grad.dv;
    const int32_t columns = kWantsDs ? problem.head_dim : problem.value_dim;
    const float factor = kWantsDs ? problem.scale : 1.0F;
    if (kByKeys && result.dtype == DType::kF32) {
      blockwise::store_rows<kSpec, Unrounded>(result, columns, task, First::lane_row(), sums,
                                              {factor, factor}, column);
    } else {
      blockwise::store_rows<kSpec, Products<kSpec.dtype>>(result, columns, task, First::lane_row(),
                                                          sums, {factor, factor}, column);
    }
  }

  struct Unrounded {
    template <int kSize>
    OF_DEVICE static void store_row(const Tensor& tensor, int64_t offset, int columns,
                                    const float (&sums)[kSize], int half, float factor) {
      tile::store_row_unrounded(static_cast<float*>(tensor.data) + offset, true, columns, sums,
                                half, factor);
    }
  };
};

}  // namespace oneflash::wgmma
