// The backward pass for wide heads, on dense or listed keys: five products for each block.
//
// A thread block owns 64 rows of dq, and adds to float32 sums of dk and dv with atomics. The first
// warpgroup computes S (64, 32) = Q K^T and the second dP = dO V^T. They swap those, and both find
// P and dS. Each then adds dS K to its half of dQ. Last, the first makes dK^T = Q^T dS and the
// second dV^T = dO^T P, 64 features at a time. The atomics are the limit, so where only the sum of
// those two is wanted, each warpgroup makes that for half of the features.
#pragma once

#include "kernels/blockwise/stats.cuh"
#include "kernels/wgmma/wide.cuh"

namespace oneflash::wgmma {

template <KernelSpec kSpec>
struct WideBackward {
  using Layout = WideLayout<kSpec>;
  using Params = blockwise::Params;
  static constexpr int kRegisters[2] = {216, 232};

  OF_DEVICE static void run(const Params& params) { run_wide<kSpec, WideBackward>(params); }

  template <int kHalf>
  OF_DEVICE static void consume(const Params& params, const Task& task) {
    constexpr bool kHasTail = Layout::kHasTail && kHalf == 1;
    const Problem& problem = params.problem;
    WideConsumer<kSpec, kHalf> consumer(params, task);
    auto& shared = consumer.shared();
    const int row = consumer.lane_row();
    const auto reader = blockwise::RowStatsReader::of<kSpec>(params, task, row);
    blockwise::Progress<kSpec> progress(problem, task);
    float dq[kHalfColumns / 2] = {};
    float dq_tail[kHasTail ? kTailColumns / 2 : 1] = {};
    for (; progress.advance(problem, task); ++consumer.cursor.step) {
      const Block& block = progress.current();
      Scores both[2];
      multiply_and_swap(consumer, both);
      auto place = task.place_of<kSpec>(problem, row, block);
      const attention::GradientBlock<false, decltype(place)> work{
          place, task.reach_of<kSpec>(row), block.mask_state, reader.huge(), false};
      Probs p;
      Probs ds;
      attention::softmax_backward<kSpec.features, true>(
          both[0], both[1], problem, work, reader.stats(), [&](int i) {
            tile::pack_into_operand<kSpec.dtype>(p, i, both[0][i], both[0][i + 1]);
            tile::pack_into_operand<kSpec.dtype>(ds, i, both[1][i], both[1][i + 1]);
          });
      store_operand<kHalf>(kHalf == 0 ? ds : p);

      const int slot = consumer.cursor.keys(kHalf);
      consumer.await(slot);
      tile::begin_gemms(dq, dq_tail, ds);
      consumer.add_sum(dq, ds, shared.columns[slot]);
      if constexpr (kHasTail) consumer.add_sum(dq_tail, ds, shared.tails[slot / 2]);
      ptx::wgmma_commit();
      int32_t key_rows[kKeysOfLane];
      find_key_rows(problem, task, block, key_rows);
      const bool sums_both = !params.scatters[1].present();
      sums_both ? consumer.meet(consumer.kLoaded) : consumer.meet_own_warps();
      tile::await_gemms<0>(dq, dq_tail, ds);
      consumer.release(slot);
      sums_both ? scatter_sum(params, consumer, key_rows) : scatter(params, consumer, key_rows);
    }
    const auto store = [&](const auto& sums, int column) {
      blockwise::store_rows<kSpec, Products<kSpec.dtype>>(problem.grad.dq, problem.head_dim, task,
                                                          row, sums, {problem.scale, problem.scale},
                                                          column);
    };
    store(dq, kHalf * kHalfColumns);
    if constexpr (kHasTail) store(dq_tail, kMainColumns);
  }

 private:
  using First = WideConsumer<kSpec, 0>;
  using Scores = typename First::Scores;
  using Probs = typename First::Probs;
  using Operand = typename Layout::RowsTail;  // P or dS, in the first half of each row
  static constexpr int kMainPanels = kMainColumns / 64;
  static constexpr int kKeysOfLane = kSpec.columns / 4;
  static_assert(kSpec.columns == 32);

  // Gives both warpgroups S and dP.
  template <int kHalf>
  OF_DEVICE static void multiply_and_swap(const WideConsumer<kSpec, kHalf>& consumer,
                                          Scores (&both)[2]) {
    consumer.template gemm_scores<kHalf>(both[kHalf]);
    tile::await_gemms<0>(both[kHalf]);
    if (kHalf == 1 && !consumer.cursor.values_are_in_keys) {
      consumer.release(consumer.cursor.values(0));
      consumer.release(consumer.cursor.values(1));
    }
    consumer.meet(consumer.kTaken);  // the other has done with its last operand
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      const float* four = both[kHalf] + 4 * n;
      consumer.handed(kHalf, n) = {{ptx::bits_of(four[0]), ptx::bits_of(four[1]),
                                    ptx::bits_of(four[2]), ptx::bits_of(four[3])}};
    }
    consumer.meet(consumer.kHanded);
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      const tile::Words4 piece = consumer.handed(1 - kHalf, n);
      OF_UNROLL
      for (int i = 0; i < 4; ++i) both[1 - kHalf][4 * n + i] = ptx::float_of(piece.word[i]);
    }
  }

  // Over what the warp has just been handed.
  template <int kHalf>
  OF_DEVICE static void store_operand(const Probs& probs) {
    const uint32_t address = ptx::shared_address(&First::shared().handed[1 - kHalf]);
    const int row = First::thread() / 32 * 16 + tile::lane() % 16;
    ptx::sync_warp();
    OF_UNROLL
    for (int step = 0; step < kSpec.columns / 16; ++step) {
      ptx::store_matrices(address + Operand::offset(row, 32 * step + tile::lane() / 16 * 16),
                          probs[step]);
    }
    ptx::fence_async_shared();
  }

  // The rows of the sums, which are dense, for the lane's keys; negative where it has none.
  OF_DEVICE static void find_key_rows(const Problem& problem, const Task& task, const Block& block,
                                      int32_t (&rows)[kKeysOfLane]) {
    const SequenceSpan& span = task.item.sequence.keys;
    const int32_t position = block.column + tile::lane();
    const int32_t key = Layout::kIndexed ? task.list.key_at(position) : position;
    const int32_t own =
        Range{0, span.length}.contains(key)
            ? (span.entry * problem.keys.rows + span.start + key) * problem.kv_heads +
                  task.item.head / problem.group
            : -1;
    OF_UNROLL
    for (int n = 0; n < kKeysOfLane; ++n) {
      rows[n] = ptx::shuffle(own, tile::lane_column() + n / 2 * 8 + n % 2);
    }
  }

  // Adds 64 features of dK^T, or for `kWhich` 1 of dV^T, to `result`. With `fresh` it overwrites.
  template <int kWhich>
  OF_DEVICE static void gemm_panel(const auto& consumer, Scores& result, int panel, bool fresh) {
    auto& shared = consumer.shared();
    const uint32_t rows =
        panel < kMainPanels ? consumer.address_of(shared.rows[2 * kWhich]) + panel * Operand::kBytes
                            : consumer.address_of(shared.rows_tail);
    if (!fresh) tile::pin_all(result);
    ptx::wgmma_fence();
    OF_UNROLL
    for (int step = 0; step < kSpec.rows / 16; ++step) {
      ptx::Wgmma<kSpec.columns>::template run<kSpec.dtype, true, true>(
          result, Operand::down_columns(rows, step),
          Operand::down_columns(consumer.address_of(shared.handed[1 - kWhich]), step),
          step != 0 || !fresh);
    }
    ptx::wgmma_commit();
    tile::await_gemms<0>(result);
  }

  // A lane has features 8 apart, which it adds as neighbours: see RoundSumsParams::interleaved.
  template <int kWhich>
  OF_DEVICE static void add_panel(const Params& params, const int32_t (&key_rows)[kKeysOfLane],
                                  int panel, const Scores& result, float factor) {
    constexpr int kColumns = kWhich == 0 ? kSpec.head_dim : kSpec.value_dim;
    float* sums = static_cast<float*>(params.scatters[kWhich].sums.data) +
                  First::thread() / 32 * 16 + ptx::fresh_lane() / 4 * 2;
    OF_UNROLL
    for (int n = 0; n < kKeysOfLane; ++n) {
      if (key_rows[n] < 0) continue;
      ptx::add_pair_to_global(sums + int64_t{key_rows[n]} * kColumns + 64 * panel,
                              result[tile::index_of(0, n)] * factor,
                              result[tile::index_of(1, n)] * factor);
    }
  }

  template <int kHalf>
  OF_DEVICE static void scatter(const Params& params, const WideConsumer<kSpec, kHalf>& consumer,
                                const int32_t (&key_rows)[kKeysOfLane]) {
    const float factor = kHalf == 0 ? params.problem.scale : 1.0F;
    OF_UNROLL
    for (int panel = 0; panel < (kHalf == 0 ? kSpec.head_dim : kSpec.value_dim) / 64; ++panel) {
      Scores result;
      gemm_panel<kHalf>(consumer, result, panel, true);
      add_panel<kHalf>(params, key_rows, panel, result, factor);
    }
  }

  // The first warpgroup takes the tail, since the second has that of dq.
  template <int kHalf>
  OF_DEVICE static void scatter_sum(const Params& params,
                                    const WideConsumer<kSpec, kHalf>& consumer,
                                    const int32_t (&key_rows)[kKeysOfLane]) {
    constexpr int kFirst = kHalf == 0 ? kMainPanels / 2 : 0;
    OF_UNROLL
    for (int panel = kFirst; panel < (kHalf == 0 ? kSpec.head_dim / 64 : kMainPanels / 2);
         ++panel) {
      Scores result;
      gemm_panel<0>(consumer, result, panel, true);
      attention::scale_scores(result, params.problem.scale);
      if (panel < kMainPanels) gemm_panel<1>(consumer, result, panel, false);
      add_panel<0>(params, key_rows, panel, result, 1.0F);
    }
  }
};

}  // namespace oneflash::wgmma
