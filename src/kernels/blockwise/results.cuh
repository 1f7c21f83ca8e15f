// P or dS on its way into a GEMM, and the epilogue.
#pragma once

#include "kernels/blockwise/task.cuh"

namespace oneflash::blockwise {

// A fragment that stays float32.
template <int kSize>
struct FloatProbs {
  float value[kSize];

  OF_DEVICE void set_pair(int i, float first, float second) {
    value[i] = first;
    value[i + 1] = second;
  }
  OF_DEVICE void clear(int i) { value[i] = 0.0F; }
};

template <typename Probs, int kSize>
OF_DEVICE void set_probs(Probs& probs, const float (&fragment)[kSize]) {
  OF_UNROLL
  for (int i = 0; i < kSize; i += 2) probs.set_pair(i, fragment[i], fragment[i + 1]);
}

// Writes a lane's two rows, from row `row` of the tile, to the task's slice of `tensor`, each times
// its factor.
template <KernelSpec kSpec, typename Products, int kSize>
OF_DEVICE void store_rows(const Tensor& tensor, int32_t columns, const Task& task, int32_t row,
                          const float (&sums)[kSize], const float (&factor)[2]) {
  const SequenceSpan& span = task.item.rows(kSpec.rows_are_keys());
  const int column = task.slice * kSpec.slice;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const GqaPacking::Row own = task.row_at<kSpec>(row + 8 * half);
    Products::store_row(tensor, tensor.offset(span.entry, span.start + own.token, own.head, column),
                        own.exists ? columns - column : 0, sums, half, factor[half]);
  }
}

}  // namespace oneflash::blockwise
