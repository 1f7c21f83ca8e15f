// Reads the structs of a program that was built against any release.
#pragma once

#include <cstring>

#include "oneflash.h"

namespace oneflash::api {

// How many bytes a caller's struct, of any release, has in common with ours.
uint32_t common_size(const char* name, const void* theirs, uint32_t our_size);

void check_device(const oneflash_device& device);

// The caller's struct, with zeros for the fields that it predates.
template <typename Call>
Call read_call(const Call* theirs) {
  const uint32_t size = common_size("call", theirs, sizeof(Call));
  Call call;
  std::memcpy(&call, theirs, size);
  std::memset(reinterpret_cast<char*>(&call) + size, 0, sizeof call - size);
  check_device(call.device);
  return call;
}

}  // namespace oneflash::api
