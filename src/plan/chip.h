// All that planning knows of a GPU: a few numbers, and the kernels that it can run.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plan/manifest.h"

namespace oneflash::plan {

// What limits the thread blocks on one, but for its registers, which are the same on every chip.
struct Multiprocessor {
  int shared_bytes;
  int reserved_bytes;  // of those, that the system takes for each thread block
  int threads;
  int blocks;

  int resident_blocks(int block_threads, int block_shared_bytes) const;
};

struct ChipProperties {
  std::string name;
  int architecture;  // 90 for sm_90
  int multiprocessors;
  int shared_bytes;  // the most that a thread block may have
  int64_t l2_bytes;
  Multiprocessor multiprocessor;
};

class Chip {
 public:
  // Takes those of `kernels` that fit. A chip that poses as an older one has `real` properties too.
  Chip(ChipProperties properties, std::span<const Kernel> kernels,
       std::optional<ChipProperties> real = {});

  const std::string& name() const { return properties_.name; }
  int architecture() const { return properties_.architecture; }
  int multiprocessors() const { return properties_.multiprocessors; }
  int64_t l2_bytes() const { return properties_.l2_bytes; }
  // It runs mma.sync, but more slowly than FMA.
  bool lacks_tensor_cores() const { return lacks_tensor_cores_; }

  // The family's kernels, in the manifest's order.
  std::span<const Kernel* const> kernels(std::string_view family) const;

  // On one multiprocessor, as far as its registers allow.
  int resident_blocks(const Kernel& kernel) const {
    return properties_.multiprocessor.resident_blocks(kernel.threads, kernel.shared_bytes);
  }
  // A chip that poses asks for more than the kernel needs, so that no more blocks than that fit.
  int shared_bytes_to_launch(const Kernel& kernel) const;

  // Its row of tuning::kKernelTimes, or -1.
  int times_row(const Kernel& kernel) const { return times_rows_[&kernel - all_.data()]; }

 private:
  ChipProperties properties_;
  std::optional<ChipProperties> real_;
  bool lacks_tensor_cores_;
  std::map<std::string_view, std::vector<const Kernel*>> families_;
  std::span<const Kernel> all_;
  std::vector<int> times_rows_;
};

}  // namespace oneflash::plan
