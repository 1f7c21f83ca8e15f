// ONEFLASH_CHECK: the index check for a call whose arrays are on a GPU.
#pragma once

#include "core/problem.h"
#include "oneflash.h"

namespace oneflash::api {

// Copies the index arrays to the host, and so waits for the stream.
void check_device_indices(const Problem& problem, const oneflash_device& device);

}  // namespace oneflash::api
