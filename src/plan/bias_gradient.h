// Gets dbias ready for a kernel to write. Hidden scores are never visited, so it starts as zeros;
// and where scores share an element, they are added up in float32.
#pragma once

#include "plan/shared_steps.h"

namespace oneflash::plan {

class BiasGradient {
 public:
  // May point `problem.grad.dbias` at the workspace. Does nothing if there is no dbias.
  BiasGradient(Builder& builder, Problem& problem);

  void finish() const;

 private:
  Builder& builder_;
  Extents extents_;
  Tensor wanted_;
  Tensor written_;
};

}  // namespace oneflash::plan
