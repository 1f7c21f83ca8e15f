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

// Whether the call's bias goes to the kernels that load it by TMA, and so must be aligned.
bool streams_bias(const Problem& problem);

// See GroupParts.
int32_t choose_group_parts(const Device& device, const Problem& problem);

}  // namespace oneflash::cuda
