// Forward mode: the output and its tangent in one pass. kernels/blockwise/tangent.cuh has the
// equations.
#pragma once

#include "core/problem.h"
#include "cpu/interrupt.h"

namespace oneflash::cpu {

// Leaves the rows of no sequence as they are.
void attend_with_tangents(const Problem& problem, int32_t most_threads, Interrupt& interrupt);

}  // namespace oneflash::cpu
