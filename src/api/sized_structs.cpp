#include "api/sized_structs.h"

#include <algorithm>

#include "api/arguments.h"

namespace oneflash::api {
namespace {

constexpr uint32_t kMinStructSize = 8;
constexpr uint32_t kMaxStructSize = 1 << 16;

}  // namespace

uint32_t common_size(const char* name, const void* theirs, uint32_t our_size) {
  if (theirs == nullptr) refuse(name, " is null; it must point to a struct");
  uint32_t size = 0;
  std::memcpy(&size, theirs, sizeof size);
  if (size < kMinStructSize || size > kMaxStructSize) {
    refuse(name, "->struct_size is ", size, "; it must be the struct's sizeof, here ", our_size);
  }
  const auto* bytes = static_cast<const unsigned char*>(theirs);
  for (uint32_t offset = our_size; offset < size; ++offset) {
    if (bytes[offset] != 0) {
      fail(ONEFLASH_UNSUPPORTED, name, "->struct_size is ", size, " and byte ", offset,
           " is set; oneflash " ONEFLASH_VERSION " knows only the first ", our_size);
    }
  }
  return std::min(size, our_size);
}

void check_device(const oneflash_device& device) {
  if (device.type != ONEFLASH_CPU && device.type != ONEFLASH_CUDA) {
    refuse("device.type is ", device.type, "; it must be 0 (CPU) or 1 (CUDA)");
  }
  if (device.index < 0) refuse("device.index is ", device.index, "; it must not be negative");
}

}  // namespace oneflash::api
