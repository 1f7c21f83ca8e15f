#include <cmath>

#include "cpu/backend.h"
#include "cpu/rows.h"
#include "cpu/thread_count.h"

namespace oneflash::cpu {
namespace {

void merge_row(const MergeProblem& problem, const Kernels& kernels, int64_t row, int32_t head) {
  const auto lse_of = [&](int32_t part) { return *problem.lses.at<const float>(part, row, head); };
  float maximum = -kInfinity;
  for (int32_t part = 0; part < problem.parts; ++part) {
    if (!std::isinf(lse_of(part))) maximum = max_of(maximum, lse_of(part));
  }
  FloatRow merged;
  FloatRow values;
  std::fill_n(merged.values, round_up(problem.dim, kLine), 0.0F);
  float sum = 0;
  for (int32_t part = 0; part < problem.parts; ++part) {
    if (std::isinf(lse_of(part))) continue;
    const float weight = std::exp(lse_of(part) - maximum);
    sum += weight;
    read_row(kernels, problem.outs, address(problem.outs, part, row, head), problem.dim,
             values.values);
    add_scaled(values.values, weight, problem.dim, merged.values);
  }
  const float factor = sum == 0 ? 0 : 1 / sum;
  kernels.scale_rows({merged.values, 0, 1, problem.dim}, &factor);
  write_row(kernels, problem.out, address(problem.out, 0, row, head), problem.dim, merged.values);
  if (problem.lse.present()) {
    *problem.lse.at<float>(0, row, head) = sum == 0 ? problem.empty_lse : maximum + std::log(sum);
  }
}

}  // namespace

void merge(const MergeProblem& problem, int32_t most_threads) {
  constexpr int64_t kRowsATask = 16;
  const Kernels& kernels = choose_kernels();
  const double elements =
      static_cast<double>(problem.rows) * problem.parts * problem.heads * problem.dim;
  const int32_t threads = threads_for(elements * kWorkOfACopy, most_threads);
  parallel_for(ceil_div(problem.rows, kRowsATask), threads, [&](int64_t task) {
    const int64_t end = min_of((task + 1) * kRowsATask, problem.rows);
    for (int64_t row = task * kRowsATask; row < end; ++row) {
      for (int32_t head = 0; head < problem.heads; ++head) merge_row(problem, kernels, row, head);
    }
  });
}

}  // namespace oneflash::cpu
