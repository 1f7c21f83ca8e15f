// Joins attention over disjoint sets of keys. A warp takes one head of one row.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Merge {
  using Layout = PlainLayout<kSpec>;
  using Params = MergeProblem;

  OF_DEVICE static void run(const MergeProblem& problem) {
    for (int64_t index = grid_thread() / 32; index < problem.rows * problem.heads;
         index += grid_threads() / 32) {
      merge_vector(problem, index / problem.heads, static_cast<int32_t>(index % problem.heads));
    }
  }

 private:
  OF_DEVICE static void merge_vector(const MergeProblem& problem, int64_t row, int32_t head) {
    const auto lse_of = [&](int32_t part) {
      const float lse = *problem.lses.at<const float>(part, row, head);
      return lse == kInfinity ? -kInfinity : lse;
    };
    float top = -kInfinity;
    for (int32_t part = 0; part < problem.parts; ++part) top = ptx::max(top, lse_of(part));
    const auto weight_of = [&](float lse) { return ptx::exp2((lse - top) * kLog2E); };
    float total = 0.0F;
    for (int32_t part = 0; part < problem.parts; ++part) {
      if (const float lse = lse_of(part); lse != -kInfinity) total += weight_of(lse);
    }
    for (int column = tile::lane(); column < problem.dim; column += 32) {
      float sum = 0.0F;
      for (int32_t part = 0; part < problem.parts; ++part) {
        const float lse = lse_of(part);
        if (lse == -kInfinity) continue;
        sum += weight_of(lse) *
               tile::load_element(problem.outs, problem.outs.offset(part, row, head, column));
      }
      tile::store_element(problem.out, problem.out.offset(0, row, head, column),
                          total == 0.0F ? 0.0F : sum / total);
    }
    if (problem.lse.present() && tile::lane() == 0) {
      *problem.lse.at<float>(0, row, head) =
          total == 0.0F ? problem.empty_lse : top + ptx::log2(total) * kLn2;
    }
  }
};

}  // namespace oneflash::common
