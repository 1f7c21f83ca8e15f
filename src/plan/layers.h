// One launch for each pass of a layer of core/layers.h.
#pragma once

#include "core/layers.h"
#include "plan/chip.h"
#include "plan/plan.h"

namespace oneflash::plan {

Plan make_plan(const Chip& chip, const RotaryProblem& problem);
Plan make_plan(const Chip& chip, const CrossEntropyProblem& problem);
Plan make_plan(const Chip& chip, const NormProblem& problem);

}  // namespace oneflash::plan
