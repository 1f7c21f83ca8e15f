// All that planning knows of a GPU: a few numbers, and the kernels that it can run.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plan/manifest.h"

namespace oneflash::plan {

struct ChipProperties {
  std::string name;
  int architecture;  // 90 for sm_90
  int multiprocessors;
  int shared_bytes;  // the most that a thread block may have
  int64_t l2_bytes;
};

class Chip {
 public:
  // Takes those of `kernels` that fit. A chip that poses as an older one has a `real_architecture`.
  Chip(ChipProperties properties, std::span<const Kernel> kernels, int real_architecture = 0);

  const std::string& name() const { return properties_.name; }
  int architecture() const { return properties_.architecture; }
  int multiprocessors() const { return properties_.multiprocessors; }
  int shared_bytes() const { return properties_.shared_bytes; }
  int64_t l2_bytes() const { return properties_.l2_bytes; }

  // The family's kernels, in the manifest's order.
  std::span<const Kernel* const> kernels(std::string_view family) const;

  // Its row of tuning::kKernelTimes, or -1.
  int times_row(const Kernel& kernel) const { return times_rows_[&kernel - all_.data()]; }

 private:
  ChipProperties properties_;
  std::map<std::string_view, std::vector<const Kernel*>> families_;
  std::span<const Kernel> all_;
  std::vector<int> times_rows_;
};

}  // namespace oneflash::plan
