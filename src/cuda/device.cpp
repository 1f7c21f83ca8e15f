#include "cuda/device.h"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <memory>

#include "core/error.h"

namespace oneflash::cuda {
namespace {

std::deque<Device>& all_devices() {
  // Never destroyed: other threads may still call while the process exits.
  static auto& devices = *[] {
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "counting the devices");
    auto found = std::make_unique<std::deque<Device>>();
    for (int ordinal = 0; ordinal < count; ++ordinal) found->emplace_back(ordinal);
    return found.release();
  }();
  return devices;
}

struct Chip {
  int architecture;
  int shared_bytes;
};

// For testing, ONEFLASH_POSE_AS makes a GPU choose kernels as an older one would.
Chip posed(const Chip& real) {
  const char* wanted = std::getenv("ONEFLASH_POSE_AS");
  if (wanted == nullptr || *wanted == '\0') return real;
  constexpr Chip kPoses[] = {
      {61, 48 << 10}, {70, 96 << 10}, {75, 64 << 10}, {80, 163 << 10}, {86, 99 << 10}};
  for (const Chip& pose : kPoses) {
    if (std::to_string(pose.architecture) != wanted) continue;
    return {min_of(pose.architecture, real.architecture),
            min_of(pose.shared_bytes, real.shared_bytes)};
  }
  fail(ONEFLASH_INVALID_ARGUMENT, "ONEFLASH_POSE_AS is '", wanted,
       "', but must be 61, 70, 75, 80 or 86");
}

}  // namespace

int Device::count() { return static_cast<int>(all_devices().size()); }

Device& Device::get(int ordinal) {
  if (ordinal < 0 || ordinal >= count()) {
    fail(ONEFLASH_INVALID_ARGUMENT, "device.index is ", ordinal, ", but the driver sees ", count(),
         " GPUs, numbered from 0");
  }
  return all_devices()[ordinal];
}

Device::Device(int ordinal) : slots_(manifest().kernels.size()) {
  const Driver& api = driver();
  const char* what = "reading a device's properties";
  check(api.cuDeviceGet(&handle_, ordinal), what);
  const auto attribute = [&](int which) {
    int value = 0;
    check(api.cuDeviceGetAttribute(&value, which, handle_), what);
    return value;
  };
  char name[256] = {};
  check(api.cuDeviceGetName(name, sizeof name - 1, handle_), what);
  name_ = name;
  size_t memory_bytes = 0;
  check(api.cuDeviceTotalMem_v2(&memory_bytes, handle_), what);
  memory_bytes_ = memory_bytes;
  const Chip real{10 * attribute(kAttributeMajor) + attribute(kAttributeMinor),
                  attribute(kAttributeSharedBytesOptIn)};
  const auto [architecture, shared_bytes] = posed(real);
  architecture_ = architecture;
  shared_bytes_ = shared_bytes;
  multiprocessors_ = attribute(kAttributeMultiprocessors);
  l2_bytes_ = attribute(kAttributeL2Bytes);

  for (const Kernel& kernel : manifest().kernels) {
    const bool compiled = std::ranges::any_of(kernel.targets, [&](const Target& target) {
      return target.runs_on(architecture_) && target.runs_on(real.architecture);
    });
    if (compiled && kernel.shared_bytes <= shared_bytes) {
      families_[kernel.family].push_back(&kernel);
    }
  }
}

std::span<const Kernel* const> Device::kernels(std::string_view family) const {
  const auto found = families_.find(family);
  if (found == families_.end()) return {};
  return found->second;
}

Context Device::retained_context() {
  if (Context known = context_.load(std::memory_order_acquire)) return known;
  const std::lock_guard lock(loading_);
  if (context_.load() == nullptr) {
    Context retained = nullptr;
    check(driver().cuDevicePrimaryCtxRetain(&retained, handle_), "opening the device");
    context_.store(retained, std::memory_order_release);
  }
  return context_.load();
}

Context Device::context() {
  // cudaDeviceReset unloads every module. The context keeps its handle, but gets another id.
  Context primary = retained_context();
  ContextId id = 0;
  if (driver().cuCtxGetId(primary, &id) != kSuccess) return primary;  // its first use will say why
  if (context_id_.load(std::memory_order_acquire) == id) return primary;
  const std::lock_guard lock(loading_);
  if (context_id_.load() != id) {
    for (Slot& slot : slots_) slot.filled.store(false);
    context_id_.store(id, std::memory_order_release);
  }
  return primary;
}

LoadedKernel Device::load(const Kernel& kernel) const {
  constexpr int kLeastDriverToStartEarly = 12030;  // older ones cannot capture such a launch
  const Driver& api = driver();
  const RelaxedCapture relaxed;
  const std::string what = concat("loading ", kernel.name, " on ", name_);
  Module module = nullptr;
  Function function = nullptr;
  check(api.cuModuleLoadData(&module, kernel.image), what.c_str());
  check(api.cuModuleGetFunction(&function, module, kernel.name), what.c_str());
  check(api.cuFuncSetAttribute(function, kFunctionMaxDynamicShared, kernel.shared_bytes),
        what.c_str());
  // Only the driver knows which of the image's codes it took: even a new chip may get the PTX of
  // sm_80, which has no wait.
  int architecture = 0;
  check(api.cuFuncGetAttribute(&architecture, kFunctionPtxArchitecture, function), what.c_str());
  return {function, architecture >= 90 && api.version >= kLeastDriverToStartEarly};
}

LoadedKernel Device::loaded(const Kernel& kernel) {
  Slot& slot = slots_[&kernel - manifest().kernels.data()];
  if (slot.filled.load(std::memory_order_acquire)) return slot.kernel;
  const std::lock_guard lock(loading_);
  if (!slot.filled.load()) {
    slot.kernel = load(kernel);
    slot.filled.store(true, std::memory_order_release);
  }
  return slot.kernel;
}

ContextScope::ContextScope(Device& device) {
  Context wanted = device.context();
  check(driver().cuCtxGetCurrent(&previous_), "reading the current context");
  switched_ = previous_ != wanted;
  if (switched_) check(driver().cuCtxSetCurrent(wanted), "binding the device's context");
}

ContextScope::~ContextScope() {
  if (switched_) driver().cuCtxSetCurrent(previous_);
}

}  // namespace oneflash::cuda
