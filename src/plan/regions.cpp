#include "plan/regions.h"

namespace oneflash::plan {

Regions move_to_regions(Problem& problem) {
  constexpr uintptr_t kAlignment = 16;  // the most that any kernel asks of an array
  const bool is_shared = problem.k.data == problem.v.data;
  Regions regions;
  uint32_t region = Regions::kWorkspace;
  for_each_pointer(problem, [&]<typename T>(T*& pointer) {
    uintptr_t& start = regions.starts.at(++region);
    if (pointer == nullptr) return;
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    start = address - address % kAlignment;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    pointer = reinterpret_cast<T*>(Regions::origin(region) + address % kAlignment);
  });
  if (is_shared) problem.v.data = problem.k.data;
  return regions;
}

}  // namespace oneflash::plan
