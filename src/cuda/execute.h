// Carries a plan out.
#pragma once

#include "cuda/device.h"
#include "plan/plan.h"

namespace oneflash::cuda {

// Writes the regions' real addresses into the plan, and enqueues its launches.
void execute(plan::Plan& plan, const plan::Regions& regions, Device& device, void* stream);

}  // namespace oneflash::cuda
