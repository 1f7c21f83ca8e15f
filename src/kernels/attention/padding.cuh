// Padding that is given as a bias.
#pragma once

#include "core/portable.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::attention {

// A key gets none if its bias is -inf, or so far below that of another key that its query sees that
// no score could make up for it.
OF_DEVICE bool may_get_weight(float bias, float other) {
  constexpr float kHopelessGap = 0x1p96F;
  return bias != -kInfinity && !(other - bias > kHopelessGap);
}

}  // namespace oneflash::attention
