// How the wide backward adds a block of listed keys to the float32 sums of dk and dv.
//
// The first warpgroup makes dK^T = Q^T dS and the second dV^T = dO^T P, 64 features at a time. The
// atomics are the limit, so where only the sum of those two is wanted, each warpgroup makes that
// for half of the features.
#pragma once

#include "kernels/wgmma/wide.cuh"

namespace oneflash::wgmma {

template <KernelSpec kSpec>
class WideScatter {
  using First = WideConsumer<kSpec, 0>;
  using Scores = typename First::Scores;
  using Probs = typename First::Probs;
  using Operand = typename First::L::Handed;  // P or dS, in the first half of each row
  static constexpr int kMainPanels = kMainColumns / 64;
  static constexpr int kKeysOfLane = kSpec.columns / 4;

 public:
  // The first warpgroup stores dS and the second P, over what it has just been handed.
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

  // Calls `meanwhile()` before it starts products of its own.
  template <int kHalf, typename Meanwhile>
  OF_DEVICE static void add(const Params& params, const Task& task, const Block& block,
                            const WideConsumer<kSpec, kHalf>& consumer, Meanwhile meanwhile) {
    int32_t key_rows[kKeysOfLane];
    find_key_rows(params.problem, task, block, key_rows);
    const bool sums_both = !params.scatters[1].present();
    sums_both ? consumer.meet(kStored) : consumer.meet_own_warps();
    meanwhile();
    sums_both ? scatter_sum(params, consumer, key_rows) : scatter(params, consumer, key_rows);
  }

 private:
  // The rows of the sums, which are dense, for the lane's keys; negative where it has none.
  OF_DEVICE static void find_key_rows(const Problem& problem, const Task& task, const Block& block,
                                      int32_t (&rows)[kKeysOfLane]) {
    const SequenceSpan& span = task.item.sequence.keys;
    const int32_t key = task.list.key_at(block.column + tile::lane());
    const int32_t own =
        Range{0, span.length}.contains(key)
            ? (span.entry * problem.keys.rows + span.start + key) * problem.kv_heads +
                  task.item.head / problem.group
            : -1;
    OF_UNROLL
    for (int n = 0; n < kKeysOfLane; ++n) {
      rows[n] = ptx::shuffle(own, tile::column_in_row(n));
    }
  }

  // Adds 64 features of dK^T, or for `kWhich` 1 of dV^T, to `result`. With `fresh` it overwrites.
  template <int kWhich>
  OF_DEVICE static void gemm_panel(const auto& consumer, Scores& result, int panel, bool fresh) {
    auto& shared = consumer.shared();
    uint32_t rows = consumer.address_of(shared.rows[2 * kWhich]) + panel * Operand::kBytes;
    if constexpr (First::L::kHasTail) {
      if (panel == kMainPanels) rows = consumer.address_of(shared.rows_tail);
    }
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
