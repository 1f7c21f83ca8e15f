// What the C ABI asks of the GPU back ends. Every function throws oneflash::Error on failure.
#pragma once

#include <cstddef>
#include <string>

#include "core/problem.h"
#include "oneflash.h"

namespace oneflash::cuda {

struct Plan {
  oneflash_backend backend;
  uint64_t workspace_bytes;
};

// `backend` is ONEFLASH_BACKEND_AUTO or a GPU back end that must be used.
Plan plan(const Problem& problem, oneflash_pass pass, oneflash_backend backend,
          const oneflash_device& device);

// Enqueues the call, unless it needs more than `workspace_bytes`. Returns its plan either way.
Plan run(const Problem& problem, oneflash_pass pass, oneflash_backend backend,
         const oneflash_device& device, void* workspace, uint64_t workspace_bytes);

void merge(const MergeProblem& problem, const oneflash_device& device);
void dropout_mask(const DropoutMaskProblem& problem, const oneflash_device& device);

// For ONEFLASH_CHECK. `read_back` waits for the stream, which must not be capturing.
bool is_capturing(const oneflash_device& device);
void read_back(void* destination, const void* source, size_t bytes, const oneflash_device& device);

// A JSON object:
//   {"nvcc": "12.9" or null, "architectures": ["sm_90a", ...], "kernels": 12,
//    and if `probe`: "driver": "13.0" or null, "error": why there is no usable driver, or null,
//    "devices": [{"index", "name", "architecture": "sm_90", "multiprocessors", "memory_bytes",
//                 "backend": the best one or null, "error": why there is none, or null}]}
std::string describe(bool probe);

}  // namespace oneflash::cuda
