// The producer warp that clears the fused backward's sums ahead of the tiles, and rounds them into
// dq behind them, while the consumers compute.
//
// Thread blocks wait for each other here, but only for work that a running block has claimed. So
// nothing assumes that the whole grid is on the GPU at once.
#pragma once

#include "kernels/attention/mean_key.cuh"
#include "kernels/sm90/planner.cuh"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
class Sweeper {
 public:
  using Shared = typename Layout<kSpec>::Shared;

  // The whole warp runs it. A thread block rounds every grid_size()th block of sums.
  OF_DEVICE static void run(const Params& params, Shared& shared) {
    clear_sums(params);
    const auto consumers_are_free = [&] { return ptx::barrier_test(shared.tiles_ended, 0); };
    const uint32_t rest =
        round_sums<1>(params, ptx::block_index(), ptx::grid_size(), consumers_are_free);
    if (!ptx::elect_one()) return;
    shared.first_unswept = rest;
    ptx::barrier_arrive(shared.sweeper_ended);
  }

  // Each consumer warp calls this after its last tile. They have the registers to go much faster.
  OF_DEVICE static void take_over(const Params& params, Shared& shared, uint32_t warp) {
    ptx::barrier_wait(shared.sweeper_ended, 0);
    round_sums<16>(params, ptx::shuffle(shared.first_unswept + warp * ptx::grid_size(), 0),
                   kWarps * ptx::grid_size(), [] { return false; });
  }

 private:
  static constexpr int kWarps = 4 * Layout<kSpec>::kWarpgroups;  // of the consumers

  // A lane's part of a square.
  struct SquarePart {
    tile::Floats4 left;
    tile::Floats4 right;

    OF_DEVICE tile::Words2 row(int half, float scale) const {
      const auto pack = [&](const tile::Floats4& four) {
        return tile::pack_pair<kSpec.dtype>(four.value[2 * half] * scale,
                                            four.value[2 * half + 1] * scale);
      };
      return {{pack(left), pack(right)}};
    }
  };

  OF_DEVICE static float* sums_of(const Params& params, const WorkItem& item) {
    const Problem& problem = params.problem;
    const int64_t first =
        first_block(problem.queries, item.sequence.queries, item.batch, kSpec.columns);
    return params.dq.data + DqSums::offset(problem, first + item.row / kSpec.columns, item.head);
  }

  OF_DEVICE static DqProgress<kSpec> progress_of(const Params& params, const WorkItem& item) {
    return {params, item, item.head / params.problem.group};
  }

  OF_DEVICE static void clear_sums(const Params& params) {
    const Schedule& blocks = params.dq.blocks;
    for (uint32_t index = claim(blocks); ptx::any(index < blocks.items()); index = claim(blocks)) {
      const WorkItem item = params.dq.dense_order.item(params.problem, blocks, index);
      if (!ptx::any(item.has_work(false))) continue;
      auto* const sums = reinterpret_cast<tile::Floats4*>(sums_of(params, item)) + tile::lane();
      OF_NO_UNROLL
      for (int first = 0; first < DqSums::kDsSumsAt / 4; first += 8 * 32) {
        OF_UNROLL
        for (int n = 0; n < 8; ++n) sums[first + 32 * n] = {};
      }
      sums[DqSums::kDsSumsAt / 4] = {};
      ptx::fence_async_global();  // TMA will add to them
      ptx::sync_warp();
      if (ptx::elect_one()) progress_of(params, item).advance();
    }
  }

  // Goes on until the blocks end or `should_stop()`, and returns the first index that it left.
  template <int kSquaresAtOnce, typename ShouldStop>
  OF_DEVICE static uint32_t round_sums(const Params& params, uint32_t index, uint32_t step,
                                       ShouldStop should_stop) {
    const Schedule& blocks = params.dq.blocks;
    for (; ptx::any(index < blocks.items()); index += step) {
      const WorkItem item = params.dq.dense_order.item(params.problem, blocks, index);
      if (!ptx::any(item.has_work(false))) continue;
      float* sums = sums_of(params, item);
      const int32_t kv_head = item.head / (params.problem.group * params.gqa_splits);
      const bool has_mean_key = kSpec.has(Feature::kMeanKey) &&
                                attention::has_mean_key(params.problem, item.batch, kv_head);
      const DqProgress<kSpec> progress = progress_of(params, item);
      for (;; ptx::pause()) {
        if (ptx::any(should_stop())) return index;
        if (!ptx::any(!progress.is_summed())) break;
      }
      if (ptx::elect_one()) ptx::prefetch_bytes(sums, DqSums::kBlockFloats * sizeof(float));
      if (has_mean_key) {
        subtract_mean_key(sums, attention::mean_key_of(params.problem, item.batch, kv_head),
                          params.problem.head_dim);
      }
      // Rounding can be done over again, but subtracting cannot.
      const auto gives_up = [&] { return !has_mean_key && ptx::any(should_stop()); };
      if (!round_block<kSquaresAtOnce>(params.problem, item, sums, gives_up)) break;
    }
    return index;
  }

  // In place, for want of registers in which to do it while rounding. A lane has a consumer's
  // values.
  OF_DEVICE static void subtract_mean_key(float* sums, const uint16_t* mean, int32_t columns) {
    const int lane = ptx::fresh_lane();
    ptx::prefetch_to_l1(ptx::shared_address(ptx::shared_memory<Shared>().discarded),
                        sums + DqSums::kDsSumsAt + 4 * lane);
    OF_NO_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      const float* ds_sums = sums + DqSums::kDsSumsAt + 16 * warp % kSpec.columns + lane / 4;
      const float factors[2] = {-ds_sums[0], -ds_sums[8]};
      int column = 16 * warp / kSpec.columns * 64 + lane % 4 * 2;
      OF_NO_UNROLL
      for (int n = 0; n < 8 && column < columns; ++n, column += 8) {
        const uint32_t pair = *reinterpret_cast<const uint32_t*>(mean + column);
        const float means[2] = {tile::unpack_pair<kSpec.dtype>(pair, 0),
                                tile::unpack_pair<kSpec.dtype>(pair, 1)};
        ptx::add_four_to_global(sums + DqSums::place(32 * warp + lane, n), factors[0] * means[0],
                                factors[0] * means[1], factors[1] * means[0],
                                factors[1] * means[1]);
      }
    }
    ptx::sync_warp();
  }

  // Takes each consumer warp's 16 rows by 64 columns in turn, as four squares. A lane reads what
  // two neighbours held, which is four columns of two rows. Returns false if it gave up.
  template <int kSquaresAtOnce, typename GivesUp>
  OF_DEVICE static bool round_block(const Problem& problem, const WorkItem& item, const float* sums,
                                    GivesUp gives_up) {
    static_assert(kSquaresAtOnce == 1 || kSquaresAtOnce == 2 * kWarps, "a square or a piece");
    const SequenceSpan& span = item.sequence.queries;
    const Tensor& dq = problem.grad.dq;
    const int lane = ptx::fresh_lane();
    const SquarePart* source = reinterpret_cast<const SquarePart*>(sums) + lane;
    const int32_t first_row = item.row + lane / 2 % 8;
    const int32_t first_column = lane / 16 * 8 + lane % 2 * 4;
    uint16_t* target = dq.at<uint16_t>(span.entry, span.start + first_row, item.head, first_column);
    int32_t rows_left = span.length - first_row;
    int32_t columns_left = problem.head_dim - first_column;
    OF_NO_UNROLL
    for (int square = 0; square < 4 * kWarps;) {
      if (gives_up()) return false;
      SquarePart parts[kSquaresAtOnce];
      OF_UNROLL
      for (int n = 0; n < kSquaresAtOnce; ++n) parts[n] = source[32 * n];
      OF_UNROLL
      for (int i = 0; i < 2 * kSquaresAtOnce; ++i) {
        const int row = i / 8 * 16 + i % 2 * 8;
        const int column = i / 2 % 4 * 16;
        const tile::Words2 words = parts[i / 2].row(i % 2, problem.scale);
        if (row < rows_left && column < columns_left) {
          *reinterpret_cast<tile::Words2*>(target + row * dq.row_stride + column) = words;
        }
      }
      square += kSquaresAtOnce;
      source += 32 * kSquaresAtOnce;
      const bool turns = kSpec.columns == 64 && square == 2 * kWarps;  // to the second piece
      int32_t down = turns ? 0 : 64;
      int32_t across = turns ? 64 : 0;
      if constexpr (kSquaresAtOnce == 1) {
        down = turns ? -48 : square % 4 == 0 ? 16 : 0;
        across = down > 0 ? -48 : 16;
      }
      target += down * dq.row_stride + across;
      rows_left -= down;
      columns_left -= across;
    }
    return true;
  }
};

}  // namespace oneflash::sm90
