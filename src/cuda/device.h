// A GPU, its contexts, and the kernels loaded into each.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <vector>

#include "cuda/driver.h"
#include "plan/chip.h"

namespace oneflash::cuda {

struct LoadedKernel {
  Function function;
  int shared_bytes;
  bool supports_pdl;  // its code here can wait for earlier kernels itself, in a graph too
};

// The kernels of one context, which must be current.
class ContextKernels {
 public:
  ContextKernels(const plan::Chip& chip, ContextId id);

  ContextId id() const { return id_; }
  // Loads the kernel on first use.
  LoadedKernel loaded(const plan::Kernel& kernel);

 private:
  struct Slot {
    std::atomic<bool> filled;
    LoadedKernel kernel;
  };

  LoadedKernel load(const plan::Kernel& kernel) const;

  const plan::Chip& chip_;
  ContextId id_;
  std::mutex loading_;
  std::vector<Slot> slots_;  // by place in the manifest
};

class Device {
 public:
  static int count();
  // Lives as long as the process. Throws if there is no such device.
  static Device& get(int ordinal);

  explicit Device(int ordinal);

  int handle() const { return handle_; }
  const plan::Chip& chip() const { return chip_; }
  uint64_t memory_bytes() const;

  Context primary_context();
  // `context` is current.
  ContextKernels& kernels_in(Context context);

 private:
  int handle_;
  plan::Chip chip_;
  std::mutex mutex_;
  std::atomic<Context> primary_{};
  std::deque<ContextKernels> contexts_;
  std::atomic<ContextKernels*> latest_{};
};

// Makes current the context that a stream of the device belongs to, and puts back the thread's own
// afterwards. As for the CUDA runtime, a default stream is that of the thread's context. Where that
// is of another device, or there is none as on autograd's threads, it is the primary context's.
class ContextScope {
 public:
  ContextScope(Device& device, Stream stream);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  ContextKernels& kernels() const { return *kernels_; }

 private:
  void bind(Context context);

  Context previous_ = nullptr;
  Context current_ = nullptr;
  ContextKernels* kernels_ = nullptr;
};

}  // namespace oneflash::cuda
