// Gradients that are scattered: those of listed keys, and those of wide heads on Hopper.
#pragma once

#include "kernels/blockwise/layout.h"
#include "plan/choice.h"
#include "plan/shared_steps.h"

namespace oneflash::plan {

// The sums behind one gradient; see kernels/common/scatter.h. They start as zeros.
class ScatteredSums {
 public:
  // If `interleaved_columns` is not 0, a row of the sums has so many; see RoundSumsParams.
  ScatteredSums(Builder& builder, const Tensor& gradient, const Extents& extents,
                bool in_fixed_point, int32_t interleaved_columns = 0);

  common::Scatter scatter(bool measures = false) const {
    return {params_.scatter.sums, params_.scatter.largest, measures};
  }

  // Rounds them into the gradient.
  void finish() const;

 private:
  Builder& builder_;
  common::RoundSumsParams params_;
};

// Runs the kernel that adds to dk and dv, and then fills their rows of invalid sequences.
void scatter_key_gradients(Builder& builder, const Kernel& kernel, const Problem& given);

// The whole backward with indices, by a kernel for dq and one for dk and dv. Returns delta.
Tensor backward_with_indices(Builder& builder, Problem problem, const Choice& choice);

}  // namespace oneflash::plan
