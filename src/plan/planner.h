// From a problem to its plan. Every function throws oneflash::Error if nothing can serve the call.
#pragma once

#include "core/problem.h"
#include "plan/chip.h"
#include "plan/plan.h"

namespace oneflash::plan {

// `forced` is ONEFLASH_BACKEND_AUTO or a GPU back end that must be used.
Plan make_plan(const Chip& chip, const Problem& problem, oneflash_backend forced);

Plan make_plan(const Chip& chip, const MergeProblem& problem);
Plan make_plan(const Chip& chip, const DropoutMaskProblem& problem);

// The back end of the chip's usual calls, or ONEFLASH_BACKEND_AUTO if it can run no kernel.
oneflash_backend best_backend(const Chip& chip);

}  // namespace oneflash::plan
