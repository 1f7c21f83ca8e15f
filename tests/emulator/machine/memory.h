// The memory that a kernel may touch. Kernels are compiled with ThreadSanitizer's instrumentation
// but without its library, so that each load and store calls a check of ours.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace oneflash::emulator {

enum class Access { kRead, kWrite };

// Global memory is host memory that has been declared. Regions may overlap.
void declare_region(const char* name, const void* begin, size_t bytes, Access access);
void forget_regions();

struct Launch;
// Call before a launch runs.
void note_launch(const Launch& launch);

// As if an earlier kernel wrote these bytes: until its wait, a block finds `stale` there.
void set_late_bytes(void* begin, void* stale, size_t bytes);
bool is_declared(const void* begin, size_t bytes, Access access);

// Each of these faults unless the running thread may make the access.
void check_global(const void* begin, size_t bytes, Access access, size_t alignment);
std::byte* read_shared(uint32_t address, uint32_t bytes, uint32_t alignment);
std::byte* write_shared(uint32_t address, uint32_t bytes, uint32_t alignment);
// For wgmma and TMA, which see an ordinary store only once its thread has passed a proxy fence.
std::byte* read_shared_async(uint32_t address, uint32_t bytes, uint32_t alignment);
std::byte* write_shared_async(uint32_t address, uint32_t bytes, uint32_t alignment);

// A shared address has its block's rank from this bit on, as on an H100.
inline constexpr int kRankShift = 24;

// A byte that makes a NaN of every floating-point type.
inline constexpr int kPoison = 0xFF;

// Where a byte lands under a swizzle of `width` bytes: 16 (none), 32, 64 or 128.
inline uint32_t swizzled(uint32_t address, uint32_t width) {
  return address ^ (address >> 3 & (width - 16));
}

}  // namespace oneflash::emulator
