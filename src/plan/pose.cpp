#include "plan/pose.h"

#include "core/error.h"

namespace oneflash::plan {
namespace {

struct Pose {
  int architecture;
  Multiprocessor multiprocessor;
};

// From the CUDA programming guide's table of compute capabilities.
constexpr Pose kPoses[] = {{60, {64 << 10, 0, 2048, 32}},     {61, {96 << 10, 0, 2048, 32}},
                           {70, {96 << 10, 0, 2048, 32}},     {75, {64 << 10, 0, 1024, 16}},
                           {80, {164 << 10, 1024, 2048, 32}}, {86, {100 << 10, 1024, 1536, 16}}};

}  // namespace

ChipProperties posed_as(std::string_view architecture, const ChipProperties& real) {
  constexpr int kPascalBlockBytes = 48 << 10;
  for (const auto& [number, multiprocessor] : kPoses) {
    if (std::to_string(number) != architecture) continue;
    const int block_bytes = number < 70
                                ? kPascalBlockBytes
                                : multiprocessor.shared_bytes - multiprocessor.reserved_bytes;
    ChipProperties posed = real;
    posed.architecture = min_of(number, real.architecture);
    posed.shared_bytes = min_of(block_bytes, real.shared_bytes);
    if (number < real.architecture) posed.multiprocessor = multiprocessor;
    return posed;
  }
  fail(ONEFLASH_INVALID_ARGUMENT, "ONEFLASH_POSE_AS is '", architecture,
       "', but must be 60, 61, 70, 75, 80 or 86");
}

}  // namespace oneflash::plan
