// What the C ABI asks of the CPU back end. The values in a problem's index arrays must have been
// checked. `most_threads` is 0 for the default.
#pragma once

#include <string>

#include "core/problem.h"
#include "cpu/interrupt.h"

namespace oneflash::cpu {

void forward(const Problem& problem, int32_t most_threads, Interrupt& interrupt);
void backward(const Problem& problem, int32_t most_threads, Interrupt& interrupt);
void merge(const MergeProblem& problem, int32_t most_threads);
void dropout_mask(const DropoutMaskProblem& problem, int32_t most_threads);

// A JSON object: {"instruction_set": "avx2", "instruction_sets": ["baseline", "avx2"], "threads":
// 8}
std::string describe();

}  // namespace oneflash::cpu
