// The raising check of the values inside a call's offsets, lengths and tables. It refuses every
// call in which core/sequence.h would find an invalid sequence or page, and says why.
#pragma once

#include "core/problem.h"

namespace oneflash::api {

// For index arrays in host memory.
void check_indices(const Problem& problem);

}  // namespace oneflash::api
