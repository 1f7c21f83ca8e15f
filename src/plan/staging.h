// Tensor-core kernels move rows in aligned pieces of 16 bytes. A tensor that does not allow it, by
// its strides, its address or its head size, goes through a dense, zero-padded copy.
#pragma once

#include "plan/shared_steps.h"

namespace oneflash::plan {

// What the head sizes are rounded up to a multiple of.
inline int32_t head_size_multiple(const Problem& problem) {
  return max_of(8, 16 / bytes_of(problem.k.dtype));
}

class Staging {
 public:
  // Copies in the inputs that need it.
  Staging(Builder& builder, const Problem& problem);

  // The same problem, with every operand and result aligned.
  const Problem& problem() const { return staged_; }

  // Copies the staged results to where the caller wants them.
  void finish();

 private:
  template <typename Visit>
  void for_each_tensor(Visit visit);

  Builder& builder_;
  const Problem& original_;
  Problem staged_;
};

}  // namespace oneflash::plan
