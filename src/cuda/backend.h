// What the C ABI asks of the driver's side. Every function throws oneflash::Error on failure.
#pragma once

#include <cstddef>
#include <string>

#include "cuda/device.h"
#include "oneflash.h"

namespace oneflash::cuda {

// The device, if this build has kernels for it.
Device& usable_device(const oneflash_device& device);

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
