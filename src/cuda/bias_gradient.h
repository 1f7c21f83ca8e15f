// Gets dbias ready for a kernel to write. Hidden scores are never visited, so it starts as zeros;
// and where scores share an element, they are added up in float32.
#pragma once

#include "cuda/shared_steps.h"

namespace oneflash::cuda {

class BiasGradient {
 public:
  // Whether the bias is broadcast, so that several scores add into one element.
  static bool is_shared(const Problem& problem);

  // May point `problem.grad.dbias` at the workspace. Does nothing if there is no dbias.
  BiasGradient(Launcher& launcher, Problem& problem);

  void finish() const;

 private:
  Launcher& launcher_;
  Extents extents_;
  Tensor wanted_;
  Tensor written_;
};

}  // namespace oneflash::cuda
