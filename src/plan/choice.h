// One way to serve a call: what a back end offers, the cost model times, and the winner builds.
#pragma once

#include "plan/manifest.h"

namespace oneflash::plan {

enum class Path { kDecode, kWgmma, kSm90, kMma, kSimtDecode, kSimt };

struct Choice {
  Path path;
  const Kernel* kernel;        // the forward, the fused backward, or the kernel of dq
  const Kernel* dk = nullptr;  // where `kernel` does not make it
  const Kernel* dv = nullptr;  // likewise for both

  // The forward; see core/schedule.h.
  int32_t packed_heads = 1;
  int32_t splits = 1;
  uint32_t split_tiles = 0;
  bool splits_on_device = false;  // the two above are then only what the estimate expects

  // The backward.
  int32_t gqa_splits = 1;    // see plan/gqa_split.h
  int32_t query_splits = 1;  // likewise
  bool makes_delta = false;  // in the kernel of dq

  bool is_decode() const { return path == Path::kDecode || path == Path::kSimtDecode; }
};

}  // namespace oneflash::plan
