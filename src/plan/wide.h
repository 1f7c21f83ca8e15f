// The launch of Hopper's persistent kernels for wide heads; see kernels/wgmma/layout.h.
#pragma once

#include "kernels/blockwise/layout.h"
#include "plan/builder.h"

namespace oneflash::plan {

inline bool is_wide(const Kernel& kernel) { return kernel.family.starts_with("wgmma_wide"); }

// `params` are complete for any other blockwise kernel.
void launch_wide(Builder& builder, const Kernel& kernel, int64_t items, blockwise::Params& params);

}  // namespace oneflash::plan
