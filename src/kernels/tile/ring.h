// Buffers that a producer fills and consumers drain, in a circle.
#pragma once

#include "core/portable.h"

namespace oneflash::tile {

// A place in a ring. Each side keeps its own, and both advance alike.
template <int kStages>
struct RingCursor {
  uint32_t stage = 0;
  uint32_t lap = 0;  // 0 or 1

  // The place of the `count`th use.
  OF_PORTABLE static constexpr RingCursor at(uint32_t count) {
    return {count % kStages, count / kStages % 2};
  }

  OF_PORTABLE constexpr void advance() {
    const bool wraps = stage + 1 == kStages;
    lap ^= wraps ? 1 : 0;
    stage = wraps ? 0 : stage + 1;
  }

  // The parities to wait for. In the first lap a stage counts as drained already.
  OF_PORTABLE constexpr uint32_t filled_parity() const { return lap; }
  OF_PORTABLE constexpr uint32_t drained_parity() const { return lap ^ 1; }
};

template <int kStages>
struct RingBarriers {
  uint64_t filled[kStages];
  uint64_t drained[kStages];
};

}  // namespace oneflash::tile
