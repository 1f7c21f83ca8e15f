#include "plan/chip.h"

#include <algorithm>
#include <utility>

namespace oneflash::plan {

Chip::Chip(ChipProperties properties, std::span<const Kernel> kernels, int real_architecture)
    : properties_(std::move(properties)) {
  for (const Kernel& kernel : kernels) {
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
