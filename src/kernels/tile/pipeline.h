// A circular pipeline of stages in shared memory. The producer waits for `empty` and arrives on
// `full`; the consumers do the reverse.
#pragma once

#include "core/portable.h"

namespace oneflash::tile {

// A place in a pipeline. Each side keeps its own, and both advance alike.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0;
  uint32_t lap = 0;  // 0 or 1

  // The place of the `count`th use.
  OF_PORTABLE static constexpr PipelineState at(uint32_t count) {
    return {count % kStages, count / kStages % 2};
  }

  OF_PORTABLE constexpr void advance() {
    const bool wraps = stage + 1 == kStages;
    lap ^= wraps ? 1 : 0;
    stage = wraps ? 0 : stage + 1;
  }

  // The parities to wait for. In the first lap a stage counts as empty already.
  OF_PORTABLE constexpr uint32_t full_parity() const { return lap; }
  OF_PORTABLE constexpr uint32_t empty_parity() const { return lap ^ 1; }
};

template <int kStages>
struct PipelineBarriers {
  uint64_t full[kStages];
  uint64_t empty[kStages];
};

}  // namespace oneflash::tile
