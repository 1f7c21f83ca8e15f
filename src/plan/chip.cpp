#include "plan/chip.h"

#include <algorithm>
#include <utility>

#include "plan/tuning.h"

namespace oneflash::plan {
namespace {

int find_times_row(const Kernel& kernel) {
  std::string name = kernel.name;
  for (const std::string_view type : {"_bf16", "_f16"}) {
    if (const size_t at = name.find(type); at != std::string::npos) name.erase(at, type.size());
  }
  const auto* found = std::ranges::find(tuning::kKernelTimes, name, &tuning::KernelTimes::name);
  return found == std::end(tuning::kKernelTimes) ? -1
                                                 : static_cast<int>(found - tuning::kKernelTimes);
}

}  // namespace

Chip::Chip(ChipProperties properties, std::span<const Kernel> kernels, int real_architecture)
    : properties_(std::move(properties)), all_(kernels) {
  for (const Kernel& kernel : kernels) {
    times_rows_.push_back(find_times_row(kernel));
    const bool compiled = std::ranges::any_of(kernel.targets, [&](const Target& target) {
      return target.runs_on(architecture()) &&
             (real_architecture == 0 || target.runs_on(real_architecture));
    });
    if (compiled && kernel.shared_bytes <= shared_bytes()) {
      families_[kernel.family].push_back(&kernel);
    }
  }
}

std::span<const Kernel* const> Chip::kernels(std::string_view family) const {
  const auto found = families_.find(family);
  if (found == families_.end()) return {};
  return found->second;
}

}  // namespace oneflash::plan
