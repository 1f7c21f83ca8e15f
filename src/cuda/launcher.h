// What a back end enqueues its work through. Each call is walked twice: first as a rehearsal, which
// only adds up the workspace and finds refusals, and then for real. So sizing the workspace and
// using it are the same code.
#pragma once

#include <cstdint>
#include <string_view>

#include "cuda/device.h"

namespace oneflash::cuda {

class Launcher {
 public:
  static constexpr uint64_t kAlignment = 256;

  // A rehearsal.
  explicit Launcher(Device& device) : device_(device) {}
  // The device's context must be current.
  Launcher(Device& device, void* stream, void* workspace)
      : device_(device),
        stream_(static_cast<Stream>(stream)),
        workspace_(reinterpret_cast<uintptr_t>(workspace)),
        rehearsal_(false) {}

  const Device& device() const { return device_; }
  bool rehearsal() const { return rehearsal_; }
  uint64_t workspace_bytes() const { return used_; }

  // A piece of the workspace, with any contents. In a rehearsal it is aligned and not null.
  template <typename T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(static_cast<uint64_t>(count) * sizeof(T)));
  }

  void zero_words(void* destination, int64_t words);

  // Does nothing for 0 blocks.
  template <typename Params>
  void launch(const Kernel& kernel, int64_t blocks, const Params& params) {
    launch_untyped(kernel, blocks, &params, false);
  }

  // The same for a kernel that starts with ptx::await_earlier_kernels, and so may be set going
  // before they end.
  template <typename Params>
  void launch_early(const Kernel& kernel, int64_t blocks, const Params& params) {
    launch_untyped(kernel, blocks, &params, true);
  }

  // A family's first kernel, or its first of a type.
  const Kernel& only_kernel(std::string_view family, DType dtype = DType::kAbsent) const;

  // A grid for a kernel that strides over `items` with `per_block` to a block at a time.
  int64_t strided_grid(int64_t items, int64_t per_block) const;

 private:
  void* allocate_bytes(uint64_t bytes);
  void launch_untyped(const Kernel& kernel, int64_t blocks, const void* params, bool early);

  Device& device_;
  Stream stream_ = nullptr;
  uintptr_t workspace_ = kAlignment;
  uint64_t used_ = 0;
  bool rehearsal_ = true;
};

}  // namespace oneflash::cuda
