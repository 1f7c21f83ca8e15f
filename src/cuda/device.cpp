#include "cuda/device.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/error.h"
#include "plan/pose.h"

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

constexpr const char* kReadingProperties = "reading a device's properties";

int handle_of(int ordinal) {
  int handle = 0;
  check(driver().cuDeviceGet(&handle, ordinal), kReadingProperties);
  return handle;
}

plan::Chip read_chip(int handle) {
  const auto attribute = [&](int which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, handle), kReadingProperties);
    return value;
  };
  char name[256] = {};
  check(driver().cuDeviceGetName(name, sizeof name - 1, handle), kReadingProperties);
  const plan::ChipProperties real{
      name,
      10 * attribute(kAttributeMajor) + attribute(kAttributeMinor),
      attribute(kAttributeMultiprocessors),
      attribute(kAttributeSharedBytesOptIn),
      attribute(kAttributeL2Bytes),
      {attribute(kAttributeMultiprocessorSharedBytes), attribute(kAttributeReservedSharedBytes),
       attribute(kAttributeMultiprocessorThreads), attribute(kAttributeMultiprocessorBlocks)}};
  const char* pose = std::getenv("ONEFLASH_POSE_AS");
  if (pose == nullptr || *pose == '\0') return {real, plan::manifest().kernels};
  return {plan::posed_as(pose, real), plan::manifest().kernels, real};
}

}  // namespace

ContextKernels::ContextKernels(const plan::Chip& chip, ContextId id)
    : chip_(chip), id_(id), slots_(plan::manifest().kernels.size()) {
  // Loading waits for all of the context's running work. CUDA's own variable moves that up front.
  const char* loading = std::getenv("CUDA_MODULE_LOADING");
  if (loading == nullptr || std::string_view(loading) != "EAGER") return;
  for (const plan::Kernel& kernel : plan::manifest().kernels) {
    if (std::ranges::count(chip.kernels(kernel.family), &kernel) != 0) loaded(kernel);
  }
}

LoadedKernel ContextKernels::load(const plan::Kernel& kernel) const {
  constexpr int kLeastDriverForPdl = 12030;  // older ones cannot capture such a launch
  const Driver& api = driver();
  const RelaxedCapture relaxed;
  const std::string what = concat("loading ", kernel.name, " on ", chip_.name());
  Module module = nullptr;
  Function function = nullptr;
  check(api.cuModuleLoadData(&module, kernel.image), what.c_str());
  check(api.cuModuleGetFunction(&function, module, kernel.name), what.c_str());
  const int shared_bytes = chip_.shared_bytes_to_launch(kernel);
  check(api.cuFuncSetAttribute(function, kFunctionMaxDynamicShared, shared_bytes), what.c_str());
  // Only the driver knows which of the image's codes it took: even a new chip may get the PTX of
  // sm_80, which has no wait.
  int architecture = 0;
  check(api.cuFuncGetAttribute(&architecture, kFunctionPtxArchitecture, function), what.c_str());
  return {function, shared_bytes, architecture >= 90 && api.version >= kLeastDriverForPdl};
}

LoadedKernel ContextKernels::loaded(const plan::Kernel& kernel) {
  Slot& slot = slots_[&kernel - plan::manifest().kernels.data()];
  if (slot.filled.load(std::memory_order_acquire)) return slot.kernel;
  const std::lock_guard lock(loading_);
  if (!slot.filled.load()) {
    slot.kernel = load(kernel);
    slot.filled.store(true, std::memory_order_release);
  }
  return slot.kernel;
}

int Device::count() { return static_cast<int>(all_devices().size()); }

Device& Device::get(int ordinal) {
  if (ordinal < 0 || ordinal >= count()) {
    fail(ONEFLASH_INVALID_ARGUMENT, "device.index is ", ordinal, ", but the driver sees ", count(),
         " GPUs, numbered from 0");
  }
  return all_devices()[ordinal];
}

Device::Device(int ordinal) : handle_(handle_of(ordinal)), chip_(read_chip(handle_)) {}

uint64_t Device::memory_bytes() const {
  size_t bytes = 0;
  check(driver().cuDeviceTotalMem_v2(&bytes, handle_), kReadingProperties);
  return bytes;
}

Context Device::primary_context() {
  if (Context known = primary_.load(std::memory_order_acquire)) return known;
  const std::lock_guard lock(mutex_);
  if (primary_.load() == nullptr) {
    Context retained = nullptr;
    check(driver().cuDevicePrimaryCtxRetain(&retained, handle_), "opening the device");
    primary_.store(retained, std::memory_order_release);
  }
  return primary_.load();
}

ContextKernels& Device::kernels_in(Context context) {
  // cudaDeviceReset unloads every module. The context keeps its handle, but gets another id.
  ContextId id = 0;
  check(driver().cuCtxGetId(context, &id), "identifying the context");
  ContextKernels* latest = latest_.load(std::memory_order_acquire);
  if (latest != nullptr && latest->id() == id) return *latest;
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(contexts_, id, &ContextKernels::id);
  latest = found != contexts_.end() ? &*found : &contexts_.emplace_back(chip_, id);
  latest_.store(latest, std::memory_order_release);
  return *latest;
}

ContextScope::ContextScope(Device& device, Stream stream) {
  check(driver().cuCtxGetCurrent(&previous_), "reading the current context");
  current_ = previous_;
  try {
    // In the primary context the driver also takes the streams of green ones.
    Context primary = device.primary_context();
    if (current_ != primary) {
      Context own = nullptr;
      int handle = -1;
      if (driver().cuStreamGetCtx(stream, &own) == kSuccess && own != primary) {
        bind(own);
        driver().cuCtxGetDevice(&handle);
      }
      if (handle != device.handle()) bind(primary);
    }
    kernels_ = &device.kernels_in(current_);
  } catch (...) {
    driver().cuCtxSetCurrent(previous_);
    throw;
  }
}

ContextScope::~ContextScope() {
  if (current_ != previous_) driver().cuCtxSetCurrent(previous_);
}

void ContextScope::bind(Context context) {
  if (context != current_) check(driver().cuCtxSetCurrent(context), "binding the stream's context");
  current_ = context;
}

}  // namespace oneflash::cuda
