// The forward between a block's two products: options, masks and the online softmax.
#pragma once

#include "kernels/blockwise/task.cuh"

namespace oneflash::blockwise {

// Whether a warp must hide part of a block, given the columns that all its rows see.
template <KernelSpec kSpec>
OF_DEVICE bool needs_mask(const Block& block, Range clear) {
  return Shape<kSpec>::kIndexed || block.column < clear.begin ||
         block.column + kSpec.columns > clear.end ||
         (kSpec.has(Feature::kBlockMask) && block.mask_state != TileMask::kVisible);
}

// Calls `drop(i)` for each score that dropout removes. `stream` is that of the task's head.
template <int kSize, typename Drop>
OF_DEVICE void for_each_dropped(const Dropout& dropout, const DropoutStream& stream,
                                const attention::ScorePlace<false>& place, Drop drop) {
  attention::for_each_dropout<kSize>(stream, dropout.threshold, place, [&](int i, bool kept) {
    if (!kept) drop(i);
  });
}

template <int kSize, typename Drop>
OF_DEVICE void for_each_dropped(const Dropout& dropout, const DropoutStream& /*stream*/,
                                const attention::IndexedPlace<false>& place, Drop drop) {
  const auto kept = attention::kept_bits<kSize>(dropout, place);
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    if (!kept.test(i)) drop(i);
  }
}

template <KernelSpec kSpec>
OF_DEVICE DropoutStream dropout_stream(const Problem& problem, const Task& task) {
  if (!kSpec.has(Feature::kDropout) || !problem.dropout.active()) return {};
  return DropoutStream::of(problem.dropout, task.item.batch, task.item.head);
}

}  // namespace oneflash::blockwise
