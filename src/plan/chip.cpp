#include "plan/chip.h"

#include <algorithm>
#include <utility>

#include "plan/tuning.h"

namespace oneflash::plan {
namespace {

constexpr int kSharedGranule = 128;

// The driver reports nothing but the name by which to tell these from the other Turing chips.
bool is_small_turing(const ChipProperties& chip) {
  constexpr const char* kNames[] = {"GTX 16", "MX450", "MX550", "T400",  "T500",    "T550",
                                    "T600",   "T1000", "T1200", "T2000", "CMP 30HX"};
  return chip.architecture == 75 && std::ranges::any_of(kNames, [&](const char* name) {
           return chip.name.find(name) != std::string::npos;
         });
}

int find_times_row(const Kernel& kernel) {
  std::string name = kernel.name;
  for (const std::string_view part : {"_bf16", "_f16", "_masks", "_key_bias", "_ragged"}) {
    if (const size_t at = name.find(part); at != std::string::npos) name.erase(at, part.size());
  }
  const auto* found = std::ranges::find(tuning::kKernelTimes, name, &tuning::KernelTimes::name);
  return found == std::end(tuning::kKernelTimes) ? -1
                                                 : static_cast<int>(found - tuning::kKernelTimes);
}

}  // namespace

int Multiprocessor::resident_blocks(int block_threads, int block_shared_bytes) const {
  const int taken = round_up(block_shared_bytes + reserved_bytes, kSharedGranule);
  return min_of(shared_bytes / max_of(taken, 1), min_of(threads / block_threads, blocks));
}

Chip::Chip(ChipProperties properties, std::span<const Kernel> kernels,
           std::optional<ChipProperties> real)
    : properties_(std::move(properties)),
      real_(std::move(real)),
      lacks_tensor_cores_(is_small_turing(properties_)),
      all_(kernels) {
  for (const Kernel& kernel : kernels) {
    times_rows_.push_back(find_times_row(kernel));
    const bool compiled = std::ranges::any_of(kernel.targets, [&](const Target& target) {
      return target.runs_on(architecture()) && (!real_ || target.runs_on(real_->architecture));
    });
    if (compiled && kernel.shared_bytes <= properties_.shared_bytes) {
      families_[kernel.family].push_back(&kernel);
    }
  }
}

std::span<const Kernel* const> Chip::kernels(std::string_view family) const {
  const auto found = families_.find(family);
  if (found == families_.end()) return {};
  return found->second;
}

// As much as that many blocks can take, which also leaves them as little L1 as the older chip has.
int Chip::shared_bytes_to_launch(const Kernel& kernel) const {
  if (!real_) return kernel.shared_bytes;
  const Multiprocessor& real = real_->multiprocessor;
  const int share = real.shared_bytes / resident_blocks(kernel) / kSharedGranule * kSharedGranule;
  return max_of(kernel.shared_bytes, min_of(share - real.reserved_bytes, real_->shared_bytes));
}

}  // namespace oneflash::plan
