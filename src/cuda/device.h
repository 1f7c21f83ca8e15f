// A GPU: its properties, its primary context and the kernels loaded into it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/driver.h"
#include "cuda/manifest.h"

namespace oneflash::cuda {

struct LoadedKernel {
  Function function;
  bool can_start_early;  // its code here can wait for earlier kernels itself, in a graph too
};

class Device {
 public:
  static int count();
  // Lives as long as the process. Throws if there is no such device.
  static Device& get(int ordinal);

  explicit Device(int ordinal);

  const std::string& name() const { return name_; }
  int architecture() const { return architecture_; }  // 90 for sm_90
  int multiprocessors() const { return multiprocessors_; }
  int shared_bytes() const { return shared_bytes_; }  // the most that a thread block may have
  int64_t l2_bytes() const { return l2_bytes_; }
  uint64_t memory_bytes() const { return memory_bytes_; }

  // The family's kernels that this chip can run, in the manifest's order.
  std::span<const Kernel* const> kernels(std::string_view family) const;

  // The primary context. If that was reset since the last call, its kernels will be loaded anew.
  Context context();
  // Loads the kernel on first use. The context must be current.
  LoadedKernel loaded(const Kernel& kernel);

 private:
  struct Slot {
    std::atomic<bool> filled;
    LoadedKernel kernel;
  };

  Context retained_context();
  LoadedKernel load(const Kernel& kernel) const;

  int handle_ = 0;
  std::string name_;
  int architecture_ = 0;
  int multiprocessors_ = 0;
  int shared_bytes_ = 0;
  int64_t l2_bytes_ = 0;
  uint64_t memory_bytes_ = 0;
  std::map<std::string_view, std::vector<const Kernel*>> families_;

  std::mutex loading_;
  std::atomic<Context> context_{};
  std::atomic<ContextId> context_id_{};  // of the context that the slots were filled in
  std::vector<Slot> slots_;              // by place in the manifest
};

// Makes a device's context current, and puts back the thread's own afterwards. Autograd's threads
// may have none.
class ContextScope {
 public:
  explicit ContextScope(Device& device);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  Context previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace oneflash::cuda
