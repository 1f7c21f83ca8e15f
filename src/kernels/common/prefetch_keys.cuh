// Asks L2 for each sequence's last keys and values, where its tiles start. Memory would otherwise
// stand idle while the splits are chosen.
#pragma once

#include "kernels/common/grid.cuh"
#include "kernels/ptx/copy.cuh"

namespace oneflash::common {

// Warps take the sequences in turn, and a lane takes one head of one key. Elements have 16 bits.
OF_DEVICE void prefetch_keys(const Problem& problem, const KeyPrefetch& plan, int32_t block) {
  constexpr int32_t kLineColumns = 64;
  const int32_t warp = (block * kThreads + ptx::thread_index()) / 32;
  const int32_t index = warp % problem.batch;
  const int32_t sharing = ceil_div(plan.blocks * (kThreads / 32) - index, problem.batch);
  const SequenceSpan keys = locate_keys(problem, index);
  const int32_t rows = min_of(keys.length, plan.keys) * problem.kv_heads;
  OF_NO_UNROLL
  for (int32_t row = warp / problem.batch * 32 + tile::lane(); row < rows; row += 32 * sharing) {
    const KeySlot slot = locate_key(problem, keys, keys.length - 1 - plan.heads.quotient(row));
    if (!slot.valid) continue;
    const auto prefetch = [&](const Tensor& tensor, int32_t columns) {
      const auto* first =
          tensor.at<const uint16_t>(slot.entry, slot.row, plan.heads.remainder(row));
      OF_NO_UNROLL
      for (int32_t column = 0; column < columns; column += kLineColumns) {
        ptx::prefetch_line(first + column);
      }
    };
    prefetch(problem.k, problem.head_dim);
    prefetch(problem.v, problem.value_dim);
  }
}

}  // namespace oneflash::common
