// Weights on their way into a sum, and sums on their way out.
#pragma once

#include "kernels/blockwise/task.cuh"

namespace oneflash::blockwise {

// A fragment of weights that stay float32.
template <int kSize>
struct FloatWeights {
  float value[kSize];

  OF_DEVICE void set_pair(int i, float first, float second) {
    value[i] = first;
    value[i + 1] = second;
  }
  OF_DEVICE void clear(int i) { value[i] = 0.0F; }
};

template <typename Weights, int kSize>
OF_DEVICE void set_weights(Weights& weights, const float (&fragment)[kSize]) {
  OF_UNROLL
  for (int i = 0; i < kSize; i += 2) weights.set_pair(i, fragment[i], fragment[i + 1]);
}

// Writes a lane's two rows of the task's slice of `tensor`, each times its factor.
template <KernelSpec kSpec, typename Products, int kSize>
OF_DEVICE void store_rows(const Tensor& tensor, int32_t columns, const Task& task, int32_t row,
                          const float (&sums)[kSize], const float (&factor)[2]) {
  const SequenceSpan& span = task.item.rows(kSpec.rows_are_keys());
  const int column = task.slice * kSpec.slice;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int32_t own_row = row + 8 * half;
    Products::store_row(tensor,
                        tensor.offset(span.entry, span.start + own_row, task.item.head, column),
                        own_row < span.length ? columns - column : 0, sums, half, factor[half]);
  }
}

}  // namespace oneflash::blockwise
