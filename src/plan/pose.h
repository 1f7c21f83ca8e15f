// For testing, a GPU can pose as an older one: it then takes that chip's kernels, at that chip's
// occupancy.
#pragma once

#include <string_view>

#include "plan/chip.h"

namespace oneflash::plan {

// `architecture` is the value of ONEFLASH_POSE_AS.
ChipProperties posed_as(std::string_view architecture, const ChipProperties& real);

}  // namespace oneflash::plan
