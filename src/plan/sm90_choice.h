// Which Hopper kernel serves a call, by a model of their costs.
#pragma once

#include "core/schedule.h"
#include "plan/chip.h"
#include "plan/preliminary.h"
#include "plan/select.h"

namespace oneflash::plan {

Request sm90_request(const Problem& problem, Job job);

// The quickest kernel for the job. Null if there is none or, for kAllGradients, if the separate
// kernels would be quicker.
const Kernel* choose_sm90_kernel(const Chip& chip, const Problem& problem, Job job);

// The kernel's Schedule::row_step.
int32_t sm90_row_step(const KernelSpec& spec);

// Whether the call's bias goes to the kernels that load it by TMA, and so must be aligned.
bool streams_bias(const Problem& problem);

// Whether this kernel of dq should compute delta itself, in place of a preliminary kernel.
bool making_delta_pays(const Chip& chip, const Problem& problem, const KernelSpec& dq);

// How the pass's preliminary kernel should run beside the kernel with this schedule.
Overlap choose_overlap(const Chip& chip, const Problem& problem, const Schedule& reader);

// See GqaSplit.
int32_t choose_gqa_splits(const Chip& chip, const Problem& problem);

}  // namespace oneflash::plan
