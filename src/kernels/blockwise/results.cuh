// P or dS on its way into a GEMM, and the epilogue.
#pragma once

#include "kernels/attention/mean_key.cuh"
#include "kernels/attention/partial_row.cuh"
#include "kernels/blockwise/scales.cuh"
#include "kernels/common/scatter.cuh"

namespace oneflash::blockwise {

// What a back end's `Products` have unless they say otherwise: each warp multiplies by itself, and
// a product is complete when its function returns.
struct SynchronousProducts {
  static constexpr bool kNeedsAllWarps = false;

  // After a thread's loads have arrived, before the barrier.
  OF_DEVICE static void publish() {}
  // Round a series of products, with the registers that they use.
  OF_DEVICE static void begin(auto&... /*registers*/) {}
  OF_DEVICE static void finish(auto&... /*registers*/) {}
};

// A fragment that stays float32.
template <int kSize>
struct FloatProbs {
  float value[kSize];

  OF_DEVICE void set_pair(int i, float first, float second) {
    value[i] = first;
    value[i + 1] = second;
  }
  OF_DEVICE void clear(int i) { value[i] = 0.0F; }
  OF_DEVICE float rounded(int i) const { return value[i]; }
};

template <typename Probs, int kSize>
OF_DEVICE void set_probs(Probs& probs, const float (&fragment)[kSize]) {
  OF_UNROLL
  for (int i = 0; i < kSize; i += 2) probs.set_pair(i, fragment[i], fragment[i + 1]);
}

// Writes a lane's two rows, from row `row` of the tile, each times its factor. They start at
// `column` of the task's slice of `tensor`.
template <KernelSpec kSpec, typename Products, int kSize>
OF_DEVICE void store_rows(const Tensor& tensor, int32_t columns, const Task& task, int32_t row,
                          const float (&sums)[kSize], const float (&factor)[2], int column = 0) {
  const SequenceSpan& span = task.item.rows(kSpec.rows_are_keys());
  column += task.slice * kSpec.slice;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const GqaPacking::Row own = task.row_at<kSpec>(row + 8 * half);
    Products::store_row(tensor, tensor.offset(span.entry, span.start + own.token, own.head, column),
                        own.exists ? columns - column : 0, sums, half, factor[half]);
  }
}

// For sums of dq that start at `column`.
template <typename Products, int kSize>
OF_DEVICE void subtract_mean_key(const Problem& problem, const Task& task, float (&dq)[kSize],
                                 const float (&ds_sums)[2], int column) {
  const uint16_t* mean =
      attention::mean_key_of(problem, task.item.batch, task.item.head / problem.group);
  attention::subtract_mean_key(dq, ds_sums, mean + column, problem.k.dtype,
                               problem.head_dim - column,
                               [](int n) { return Products::column_of_sum(n); });
}

// As `scatter_rows`, to float32 sums on Hopper. Neighbouring lanes trade values, and add four each.
template <int kSize>
OF_DEVICE void scatter_fours(const Tensor& target, int32_t columns, const Task& task, int32_t row,
                             const float (&sums)[kSize], float factor) {
  const SequenceSpan& span = task.item.sequence.keys;
  const int first = tile::lane() % 2 * 8 + tile::lane() % 4 / 2 * 4;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int32_t key = task.list.key_at(task.first_position + row + 8 * half);
    OF_UNROLL
    for (int i = 2 * half; i < kSize; i += 8) {
      uint32_t terms[4];
      OF_UNROLL
      for (int n = 0; n < 2; ++n) {
        terms[n] = ptx::bits_of(sums[i + n] * factor);
        terms[n + 2] = ptx::bits_of(sums[i + 4 + n] * factor);
        tile::transpose_pair(terms[n], terms[n + 2], 1);
      }
      const int column = first + tile::column_of(i);
      if (key == KeyList::kSkipped || column >= columns) continue;
      ptx::add_four_to_global(static_cast<float*>(target.data) +
                                  target.offset(span.entry, span.start + key, task.item.head) +
                                  column,
                              ptx::float_of(terms[0]), ptx::float_of(terms[1]),
                              ptx::float_of(terms[2]), ptx::float_of(terms[3]));
    }
  }
}

// As `store_rows`, for keys from a list, whose gradients many tiles add to. L2 adds a sector of 32
// bytes at a time. So two neighbouring quads trade values, and both add to one row, then the other.
template <KernelSpec kSpec, typename Products, int kSize>
OF_DEVICE void scatter_rows(const common::Scatter& scatter, int32_t columns, const Task& task,
                            int32_t row, const float (&sums)[kSize], float factor) {
  if constexpr (ptx::kArchitecture == 90 && kSpec.slice == 0) {
    if (!scatter.largest.present()) {
      return scatter_fours(scatter.sums, columns, task, row, sums, factor);
    }
  }
  const SequenceSpan& span = task.item.sequence.keys;
  const int odd = row % 2;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t terms[2][kSize / 4];
    OF_UNROLL
    for (int n = 0; n < kSize / 4; ++n) {
      terms[0][n] = ptx::bits_of(sums[tile::index_of(half, 2 * n)] * factor);
      terms[1][n] = ptx::bits_of(sums[tile::index_of(half, 2 * n + 1)] * factor);
      tile::transpose_pair(terms[0][n], terms[1][n], 4);
    }
    OF_UNROLL
    for (int own = 0; own < 2; ++own) {
      const int32_t key = task.list.key_at(task.first_position + row - odd + own + 8 * half);
      if (key == KeyList::kSkipped) continue;
      common::ScatterRow(scatter, span.entry, span.start + key, task.item.head).add([&](auto add) {
        OF_UNROLL
        for (int n = 0; n < kSize / 4; ++n) {
          const int column = task.slice * kSpec.slice + Products::column_of_sum(2 * n) + odd;
          if (column < columns) add(column, ptx::float_of(terms[own][n]));
        }
      });
    }
  }
}

// Writes the lse of a lane's two rows, and finds what their output must be multiplied by.
template <KernelSpec kSpec, typename Softmax>
OF_DEVICE void finish_rows(const Problem& problem, const Task& task, int32_t row,
                           const Softmax& softmax, float (&factor)[2]) {
  const SequenceSpan& span = task.item.sequence.queries;
  const bool writes_lse = problem.lse.present() && task.slice == 0 && tile::lane_column() == 0;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const GqaPacking::Row own = task.row_at<kSpec>(row + 8 * half);
    const attention::RowResult result =
        attention::finish_row(problem, own.head, softmax.running_max(half), softmax.row_sum(half));
    factor[half] = result.factor * descale<kSpec>(problem.v_descale, problem, task);
    if (writes_lse && own.exists) {
      *problem.lse.at<float>(span.entry, span.start + own.token, own.head) = result.lse;
    }
  }
}

// In the place of those two, where the task is a split. Calls `store(target, exists, half)`.
template <KernelSpec kSpec, typename Store>
OF_DEVICE void for_each_partial_row(const SplitKv& split_kv, const Task& task, int32_t row,
                                    Store store) {
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    store(attention::partial_row<kSpec>(split_kv, task.split.partial(), row + 8 * half),
          task.row_at<kSpec>(row + 8 * half).exists, half);
  }
}

}  // namespace oneflash::blockwise
