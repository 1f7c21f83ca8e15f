// See CrossEntropyProblem. A thread block takes a row, and reads it once in each pass.
#pragma once

#include "kernels/attention/log2_units.cuh"
#include "kernels/common/grid.cuh"
#include "kernels/layers/eight.cuh"
#include "kernels/layers/layout.h"

namespace oneflash::layers {

// Calls `visit(column, present, logits)` for the thread's eights of a row. They are aligned, so the
// first may start below column 0.
template <typename Visit>
OF_DEVICE void for_each_eight(const CrossEntropyProblem& problem, int32_t row, Visit visit) {
  constexpr int kInFlight = 3;
  constexpr int kStep = 8 * common::kThreads;
  const Tensor& logits = problem.logits;
  const int64_t start = row * logits.row_stride;
  OF_NO_UNROLL
  for (int32_t first = 8 * ptx::thread_index() - Eight::misalignment(logits, start);
       first < problem.classes; first += kInFlight * kStep) {
    Eight loaded[kInFlight];
    OF_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      const int32_t column = first + n * kStep;
      loaded[n] = Eight::load(logits, start + column, within_row(column, problem.classes));
    }
    OF_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      const int32_t column = first + n * kStep;
      Values values;
      loaded[n].unpack(logits.dtype, values);
      visit(column, within_row(column, problem.classes), values);
    }
  }
}

// The row's label as a column, or -1 if it is another rank's or no class at all.
OF_DEVICE int32_t column_of_label(const CrossEntropyProblem& problem, int32_t row) {
  const int64_t label = problem.labels(row);
  const bool own = label >= problem.first_class && label < problem.first_class + problem.classes;
  return own ? static_cast<int32_t>(label - problem.first_class) : -1;
}

OF_DEVICE float exponential(float x) { return ptx::exp2(x * kLog2E); }

template <KernelSpec kSpec>
struct CrossEntropy {
  using Layout = CrossEntropyLayout<kSpec>;
  using Params = CrossEntropyProblem;

  OF_DEVICE static void run(const Params& problem) {
    const auto row = static_cast<int32_t>(ptx::block_index());
    float top = -attention::kLargestFloat;
    float exponentials = 0.0F;
    float sum = 0.0F;
    for_each_eight(problem, row, [&](int32_t /*column*/, Range present, Values& z) {
      for (float& each : z) sum += each *= problem.scale;
      if (OF_RARELY(present.begin > 0 || present.end < 8)) {
        OF_UNROLL
        for (int i = 0; i < 8; ++i) z[i] = present.contains(i) ? z[i] : -kInfinity;
      }
      const float before = top;
      for (const float each : z) top = ptx::max(top, each);
      exponentials *= exponential(before - top);
      for (const float each : z) exponentials += exponential(each - top);
    });

    auto& shared = ptx::shared_memory<typename Layout::Shared>();
    const int warp = ptx::thread_index() / 32;
    float warp_top = top;
    for (int distance = 16; distance > 0; distance /= 2) {
      warp_top = ptx::max(warp_top, ptx::shuffle_xor(warp_top, distance));
    }
    exponentials = common::sum_lanes(exponentials * exponential(top - warp_top));
    sum = common::sum_lanes(sum);
    if (tile::lane() == 0) {
      shared.tops[warp] = warp_top;
      shared.sums[warp][0] = exponentials;
      shared.sums[warp][1] = sum;
    }
    ptx::sync_block();
    if (ptx::thread_index() == 0) finish_row(problem, row, shared);
  }

 private:
  OF_DEVICE static void finish_row(const Params& problem, int32_t row,
                                   const typename Layout::Shared& shared) {
    float top = -attention::kLargestFloat;
    for (const float each : shared.tops) top = ptx::max(top, each);
    float exponentials = 0.0F;
    float sum = 0.0F;
    for (int warp = 0; warp < Layout::kThreads / 32; ++warp) {
      exponentials += shared.sums[warp][0] * exponential(shared.tops[warp] - top);
      sum += shared.sums[warp][1];
    }
    float target = problem.smoothing != 0.0F ? problem.smoothing_of_class * sum : 0.0F;
    if (const int32_t column = column_of_label(problem, row); column >= 0) {
      target += (1.0F - problem.smoothing) * problem.scale *
                tile::load_element(problem.logits, row * problem.logits.row_stride + column);
    }
    *problem.lse.at<float>(0, row, 0) = top + ptx::log2(exponentials) * kLn2;
    *problem.target.at<float>(0, row, 0) = target;
  }
};

template <KernelSpec kSpec>
struct CrossEntropyBackward {
  using Layout = CrossEntropyLayout<kSpec>;
  using Params = CrossEntropyProblem;

  OF_DEVICE static void run(const Params& problem) {
    const auto row = static_cast<int32_t>(ptx::block_index());
    const int64_t start = row * problem.dlogits.row_stride;
    if (problem.labels(row) == problem.ignore_index) {
      for (int32_t column = 8 * ptx::thread_index() - Eight::misalignment(problem.dlogits, start);
           column < problem.classes; column += 8 * Layout::kThreads) {
        Eight::write(problem.dlogits, start + column, within_row(column, problem.classes), {});
      }
      return;
    }
    const float lse = *problem.lse.at<const float>(0, row, 0);
    const float weight = problem.scale * *problem.dlosses.at<const float>(0, row, 0);
    const float of_softmax = weight * (1.0F + 2.0F * problem.z_weight * lse);
    const float of_all = -weight * problem.smoothing_of_class;
    const int32_t label = column_of_label(problem, row);
    for_each_eight(problem, row, [&](int32_t column, Range present, Values& values) {
      for (float& each : values) {
        each = ptx::fma(exponential(ptx::fma(each, problem.scale, -lse)), of_softmax, of_all);
      }
      if (OF_RARELY(label >= column && label < column + 8)) {
        OF_UNROLL
        for (int i = 0; i < 8; ++i) {
          values[i] -= label == column + i ? weight * (1.0F - problem.smoothing) : 0.0F;
        }
      }
      Eight::write(problem.dlogits, start + column, present, values);
    });
  }
};

}  // namespace oneflash::layers
