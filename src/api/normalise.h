// Validates a call and turns it into what the back ends work from. Reads no tensor's contents, and
// allocates only to throw.
#pragma once

#include "core/problem.h"
#include "oneflash.h"

namespace oneflash::api {

Problem normalise(const oneflash_attention& call, oneflash_pass pass);
MergeProblem normalise(const oneflash_merge_args& call);
DropoutMaskProblem normalise(const oneflash_dropout_args& call);

}  // namespace oneflash::api
