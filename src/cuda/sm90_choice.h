// Which Hopper kernel serves a call, by a model of their costs.
#pragma once

#include "cuda/device.h"

namespace oneflash::cuda {

enum class Sm90Job { kForward, kDq, kDk, kDv, kAllGradients };

// The quickest kernel for the job. Null if there is none or, for kAllGradients, if the separate
// kernels would be quicker.
const Kernel* choose_sm90_kernel(const Device& device, const Problem& problem, Sm90Job job);

// The kernel's Schedule::row_step.
int32_t sm90_row_step(const KernelSpec& spec);

}  // namespace oneflash::cuda
