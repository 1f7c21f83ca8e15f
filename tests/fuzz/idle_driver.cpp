// Takes the place of src/cuda/driver.cpp: one GPU of each kind, on which every call does nothing.
#include <array>

#include "core/error.h"
#include "cuda/driver.h"

namespace oneflash::cuda {
namespace {

struct Chip {
  int architecture;
  int shared_kilobytes;
};

constexpr std::array kChips{Chip{90, 227}, Chip{80, 163}, Chip{86, 99}, Chip{75, 64}, Chip{61, 48}};

int attribute(int which, const Chip& chip) {
  if (which == kAttributeMajor) return chip.architecture / 10;
  if (which == kAttributeMinor) return chip.architecture % 10;
  if (which == kAttributeSharedBytesOptIn) return chip.shared_kilobytes << 10;
  if (which == kAttributeMultiprocessorSharedBytes) return (chip.shared_kilobytes + 1) << 10;
  if (which == kAttributeReservedSharedBytes) return 1024;
  if (which == kAttributeMultiprocessorThreads) return 2048;
  if (which == kAttributeMultiprocessorBlocks) return 32;
  return which == kAttributeL2Bytes ? 50 << 20 : 132;
}

Driver idle_driver() {
  Driver api{.version = 13000};
#define OF_SUCCEED(name, parameters) api.name = [](auto...) { return kSuccess; };
  OF_DRIVER_FUNCTIONS(OF_SUCCEED)
#undef OF_SUCCEED
  api.cuDeviceGetCount = [](int* count) {
    *count = kChips.size();
    return kSuccess;
  };
  api.cuDeviceGet = [](int* device, int ordinal) {
    *device = ordinal;
    return kSuccess;
  };
  api.cuDeviceGetAttribute = [](int* value, int which, int device) {
    *value = attribute(which, kChips.at(device));
    return kSuccess;
  };
  api.cuLaunchKernelEx = [](const LaunchConfig* config, auto...) {
    return 1 <= config->grid[0] && config->grid[0] <= INT32_MAX ? kSuccess : 1;
  };
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver instance = idle_driver();
  return instance;
}

void check(Result result, const char* what) {
  if (result != kSuccess) fail(ONEFLASH_DRIVER_ERROR, "the driver refused ", what);
}

}  // namespace oneflash::cuda
