// Carries a plan out.
#pragma once

#include "cuda/device.h"
#include "plan/plan.h"

namespace oneflash::cuda {

// Enqueues the plan's launches. `workspace` has its workspace_bytes.
void execute(plan::Plan plan, Device& device, void* stream, void* workspace);

}  // namespace oneflash::cuda
