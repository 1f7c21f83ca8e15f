// A gradient that many thread blocks add to, at places that only the device knows.
//
// Float32 atomics give sums that depend on their order. Those of integers do not, so for a
// deterministic result a first launch finds each row's largest term, and a second adds the terms in
// fixed point. The unit leaves 32 bits for that term, and room for 2^30 of them.
#pragma once

#include "core/problem.h"

namespace oneflash::common {

struct Scatter {
  static constexpr int64_t kMostTerms = int64_t{1} << 30;

  Tensor sums;     // float32, or int64 in fixed point
  Tensor largest;  // in fixed point: float32, one for each row
  bool measures;   // this launch only raises `largest`

  OF_PORTABLE constexpr bool present() const { return sums.present(); }
};

}  // namespace oneflash::common
