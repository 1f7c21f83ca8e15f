// A model makes the same call in every layer, and weighing the candidates is most of planning.
#pragma once

#include "plan/planner.h"

namespace oneflash::plan {

// `choose`, unless this thread has lately asked the same of `chip`, which must never be destroyed.
Verdict choose_or_recall(const Chip& chip, const Problem& problem, oneflash_backend forced);

}  // namespace oneflash::plan
