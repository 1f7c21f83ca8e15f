// The CUDA driver's functions, as far as src/cuda/driver.h declares them. Work is done before the
// call that enqueues it returns. See docs/emulator.md for the settings.
#include "driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <utility>

#include "cuda/driver.h"
#include "machine/block.h"
#include "machine/memory.h"
#include "machine/tma.h"

using namespace oneflash;            // NOLINT(google-build-using-namespace)
using namespace oneflash::cuda;      // NOLINT(google-build-using-namespace)
using namespace oneflash::emulator;  // NOLINT(google-build-using-namespace)

// The driver's opaque types. A device has its primary context, and any that a test makes.
// NOLINTBEGIN(readability-identifier-naming)
struct oneflash::cuda::CUctx_st {
  int architecture;
  int shared_bytes;
  int multiprocessors = 3;      // so few that persistent blocks take several tiles
  ContextId id = 0;             // 0 until it is asked for
  CUctx_st* primary = nullptr;  // if it is not one itself
};

struct oneflash::cuda::CUmod_st {
  Context context;
  void* library;
};

struct oneflash::cuda::CUfunc_st {
  Context context;
  std::string name;
  const Entry* entry;  // null once its context has been reset
  int shared_bytes;
  int ptx_architecture;
};
// NOLINTEND(readability-identifier-naming)

namespace {

constexpr Result kInvalidValue = 1;
constexpr Result kNotInitialized = 3;
constexpr Result kInvalidDevice = 101;
constexpr Result kInvalidImage = 200;
constexpr Result kInvalidContext = 201;
constexpr Result kNoBinaryForGpu = 209;
constexpr Result kInvalidHandle = 400;
constexpr Result kNotFound = 500;
constexpr Result kLaunchFailed = 719;
constexpr Result kNotSupported = 801;

const std::map<Result, const char*> kErrorNames = {
    {kSuccess, "CUDA_SUCCESS"},
    {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
    {kErrorOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
    {kNotInitialized, "CUDA_ERROR_NOT_INITIALIZED"},
    {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
    {kInvalidImage, "CUDA_ERROR_INVALID_IMAGE"},
    {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
    {kNoBinaryForGpu, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
    {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
    {kNotFound, "CUDA_ERROR_NOT_FOUND"},
    {kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"},
    {kNotSupported, "CUDA_ERROR_NOT_SUPPORTED"},
};

constexpr int kKiB = 1024;
constexpr int kDefaultSharedBytes = 48 * kKiB;
constexpr int kReleasePtx = 80;  // the architecture of the PTX in a release

// The device ordinals count these. The last is too old for any kernel.
CUctx_st chips[] = {{90, 227 * kKiB}, {61, 48 * kKiB}, {70, 96 * kKiB},      {75, 64 * kKiB},
                    {80, 163 * kKiB}, {86, 99 * kKiB}, {120, 99 * kKiB, 48}, {52, 48 * kKiB}};

bool initialised = false;
std::deque<CUctx_st> other_contexts;
ContextId context_count = 0;
Context last_launch_context = nullptr;
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;
std::map<std::string, Result> injected;
std::map<std::string, int> launches;  // by kernel
std::map<std::string, const Entry*> replacements;
uint64_t launch_count = 0;
int pdl_launches = 0;

thread_local Context current = nullptr;
thread_local int capture_mode = 0;
// Of the last failure. A string would be destroyed before an exit handler could call.
thread_local std::array<char, 4096> explanation{};

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoull(text, nullptr, 10) : otherwise;
}

// Of the launches that the plan in hand has left. Without a plan, one that starts early is kPdl.
std::deque<plan::Dependency> planned;

plan::Dependency next_dependency(bool starts_early) {
  plan::Dependency dependency = plan::Dependency::kPdl;
  if (!planned.empty()) {
    dependency = planned.front();
    planned.pop_front();
  }
  return starts_early ? dependency : plan::Dependency::kSerial;
}

bool next_runs_beside() {
  return !planned.empty() && (planned.front() == plan::Dependency::kEarlyItems ||
                              planned.front() == plan::Dependency::kIndependent);
}

struct Refusal {
  Result result;
};

template <typename... Parts>
void require(bool condition, Result result, const Parts&... reason) {
  if (condition) return;
  std::snprintf(explanation.data(), explanation.size(), "%s", concat(reason...).c_str());
  throw Refusal{result};
}

// Runs the body of a driver function.
template <typename Body>
Result serve(const char* function, Body body) {
  const std::lock_guard lock(machine_lock());
  try {
    const auto fault = injected.extract(function);
    require(fault.empty(), fault.empty() ? kSuccess : fault.mapped(), "injected");
    require(initialised, kNotInitialized, "cuInit has not been called");
    body();
    return kSuccess;
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
}

CUctx_st& chip(int device) {
  require(device >= 0 && device < std::ssize(chips), kInvalidDevice, "there is no device ", device);
  return chips[device];
}

void require_context() { require(current != nullptr, kInvalidContext, "no context is current"); }

void* device_memory(DevicePointer address, size_t bytes, Access access) {
  require_context();
  void* pointer = reinterpret_cast<void*>(address);
  require(is_declared(pointer, bytes, access), kInvalidValue, "not the call's memory");
  return pointer;
}

}  // namespace

std::recursive_mutex& oneflash::emulator::machine_lock() {
  static std::recursive_mutex lock;
  return lock;
}

void oneflash::emulator::expect_launches(std::string_view plan) {
  constexpr std::string_view kKey = R"("dependency": ")";
  planned.clear();
  for (size_t at = plan.find(kKey); at != std::string_view::npos; at = plan.find(kKey, at)) {
    at += kKey.size();
    const std::string_view name = plan.substr(at, plan.find('"', at) - at);
    planned.push_back(static_cast<plan::Dependency>(
        std::ranges::find(plan::kDependencyNames, name) - plan::kDependencyNames));
  }
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

// Holds the definitions below to the host's declarations.
#define OF_DECLARE(name, parameters) OF_EXPORTED Result name parameters;
OF_DRIVER_FUNCTIONS(OF_DECLARE)
#undef OF_DECLARE

// Makes the next call of the driver function `name` fail with `result`.
OF_EXPORTED void oneflash_emulator_inject(const char* name, Result result) {
  const std::lock_guard lock(machine_lock());
  injected[name] = result;
}

OF_EXPORTED int oneflash_emulator_launches(const char* kernel) {
  const std::lock_guard lock(machine_lock());
  return launches[kernel];
}

OF_EXPORTED void oneflash_emulator_last_context(Context* context) {
  const std::lock_guard lock(machine_lock());
  *context = last_launch_context;
}

OF_EXPORTED int oneflash_emulator_pdl_launches() {
  const std::lock_guard lock(machine_lock());
  return pdl_launches;
}

OF_EXPORTED void oneflash_emulator_write_late(void* begin, void* stale, size_t bytes) {
  const std::lock_guard lock(machine_lock());
  set_late_bytes(begin, stale, bytes);
}

// Runs `kernel` from another module, or with null from its own again.
OF_EXPORTED Result oneflash_emulator_replace(const char* kernel, const char* path) {
  return serve(__func__, [&] {
    replacements.erase(kernel);
    if (path == nullptr) return;
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    require(library != nullptr && dlsym(library, kernel) != nullptr, kInvalidImage, path);
    replacements[kernel] = static_cast<const Entry*>(dlsym(library, kernel));
  });
}

Result cuInit(unsigned flags) {
  initialised = true;
  return serve(__func__, [&] { require(flags == 0, kInvalidValue, "flags must be 0"); });
}

Result cuDriverGetVersion(int* version) {
  *version = static_cast<int>(setting("ONEFLASH_EMULATOR_DRIVER_VERSION", 12090));
  return kSuccess;
}

Result cuGetErrorName(Result error, const char** name) {
  *name = kErrorNames.contains(error) ? kErrorNames.at(error) : nullptr;
  return *name != nullptr ? kSuccess : kInvalidValue;
}

Result cuGetErrorString(Result /*error*/, const char** text) {
  *text = explanation.data();
  return kSuccess;
}

Result cuDeviceGetCount(int* count) {
  return serve(__func__, [&] { *count = std::ssize(chips); });
}

Result cuDeviceGet(int* device, int ordinal) {
  return serve(__func__, [&] { *device = static_cast<int>(&chip(ordinal) - chips); });
}

Result cuDeviceGetName(char* name, int length, int device) {
  return serve(__func__, [&] {
    const char* model = std::getenv("ONEFLASH_EMULATOR_MODEL");
    std::snprintf(name, length, "%s sm_%d", model != nullptr ? model : "Emulated",
                  chip(device).architecture);
  });
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  return serve(__func__, [&] {
    const int architecture = chip(device).architecture;
    const int reserved = architecture >= 80 ? kKiB : 0;
    const std::map<int, int> values = {
        {kAttributeMultiprocessors, chip(device).multiprocessors},
        {kAttributeL2Bytes, 512 * kKiB},
        {kAttributeMajor, architecture / 10},
        {kAttributeMinor, architecture % 10},
        {kAttributeSharedBytesOptIn, chip(device).shared_bytes},
        {kAttributeMultiprocessorSharedBytes,
         architecture == 61 ? 96 * kKiB : chip(device).shared_bytes + reserved},
        {kAttributeReservedSharedBytes, reserved},
        {kAttributeMultiprocessorThreads, 2048},
        {kAttributeMultiprocessorBlocks, 32}};
    require(values.contains(attribute), kInvalidValue, "attribute ", attribute, " is not emulated");
    *value = values.at(attribute);
  });
}

Result cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return serve(__func__, [&] {
    chip(device);
    *bytes = size_t{1} << 32;
  });
}

Result cuDevicePrimaryCtxRetain(Context* context, int device) {
  return serve(__func__, [&] { *context = &chip(device); });
}

// The library never calls this one, but its users may.
OF_EXPORTED Result cuDevicePrimaryCtxReset_v2(int device) {
  return serve(__func__, [&] {
    chip(device).id = 0;
    for (CUfunc_st& function : functions) {
      if (function.context == &chip(device)) function.entry = nullptr;
    }
  });
}

Result cuCtxGetId(Context context, ContextId* id) {
  return serve(__func__, [&] {
    if (context->id == 0) context->id = ++context_count;
    *id = context->id;
  });
}

// Nor this one. It stands for a green context too.
OF_EXPORTED Result cuCtxCreate_v2(Context* context, unsigned /*flags*/, int device) {
  return serve(__func__, [&] {
    current = *context = &other_contexts.emplace_back(chip(device));
    current->id = 0;
    current->primary = &chip(device);
  });
}

Result cuCtxGetDevice(int* device) {
  return serve(__func__, [&] {
    require_context();
    *device = static_cast<int>((current->primary != nullptr ? current->primary : current) - chips);
  });
}

// A stream's handle is that of its context.
Result cuStreamGetCtx(Stream stream, Context* context) {
  return serve(__func__, [&] {
    if (stream == nullptr) require_context();
    *context = stream != nullptr ? reinterpret_cast<Context>(stream) : current;
  });
}

Result cuCtxGetCurrent(Context* context) {
  return serve(__func__, [&] { *context = current; });
}

Result cuCtxSetCurrent(Context context) {
  return serve(__func__, [&] { current = context; });
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  return serve(__func__, [&] { std::swap(*mode, capture_mode); });
}

// An image is the path of a module.
Result cuModuleLoadData(Module* module, const void* image) {
  return serve(__func__, [&] {
    require_context();
    void* library = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
    require(library != nullptr, kInvalidImage, library != nullptr ? "" : dlerror());
    *module = &modules.emplace_back(CUmod_st{current, library});
  });
}

Result cuModuleGetFunction(Function* function, Module module, const char* name) {
  return serve(__func__, [&] {
    const auto* entry = static_cast<const Entry*>(dlsym(module->library, name));
    require(entry != nullptr, kNotFound, "the module has no ", name);
    const int architecture = module->context->architecture;
    require(
        entry->least_architecture <= architecture && architecture <= entry->greatest_architecture,
        kNoBinaryForGpu, name, " is not built for sm_", architecture);
    require(entry->params_bytes <= kMaxParamsBytes, kInvalidImage, "too many parameters");
    const int ptx_architecture =
        setting("CUDA_FORCE_PTX_JIT", 0) != 0 ? std::min(architecture, kReleasePtx) : architecture;
    *function = &functions.emplace_back(
        CUfunc_st{module->context, name, entry, kDefaultSharedBytes, ptx_architecture});
  });
}

Result cuFuncGetAttribute(int* value, int attribute, Function function) {
  return serve(__func__, [&] {
    require(attribute == kFunctionPtxArchitecture, kInvalidValue, "not emulated");
    *value = function->ptx_architecture;
  });
}

Result cuFuncSetAttribute(Function function, int attribute, int value) {
  return serve(__func__, [&] {
    require(attribute == kFunctionMaxDynamicShared, kInvalidValue, "not emulated");
    require(value >= 0 && value <= function->context->shared_bytes, kInvalidValue, value,
            " bytes of shared memory are more than the chip has");
    function->shared_bytes = value;
  });
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function function, void** parameters,
                        void** extra) {
  return serve(__func__, [&] {
    const auto [grid_x, grid_y, grid_z] = config->grid;
    const auto [block_x, block_y, block_z] = config->block;
    const unsigned shared_bytes = config->shared_bytes;
    require_context();
    require(function->context == current, kInvalidHandle, "the kernel is of another context");
    require(function->entry != nullptr, kInvalidHandle, "the kernel's context was reset");
    bool starts_early = false;
    uint32_t cluster_blocks = 1;
    for (const LaunchAttribute& attribute :
         std::span(config->attributes, config->attribute_count)) {
      if (attribute.id == kLaunchCluster) {
        cluster_blocks = attribute.value[0];
        require(current->architecture >= 90 && grid_x % cluster_blocks == 0, kInvalidValue,
                "a grid of ", grid_x, " blocks in clusters of ", cluster_blocks);
        require(cluster_blocks <= kMaxClusterBlocks && cluster_blocks * block_x <= kMaxThreads,
                kNotSupported, "so large a cluster is not emulated");
        continue;
      }
      require(attribute.id == kLaunchPdl, kNotSupported, "attribute ", attribute.id);
      if (attribute.value[0] == 0) continue;
      // A real driver would let it race.
      require(function->ptx_architecture >= 90, kLaunchFailed, function->name,
              " starts early, but its code cannot wait");
      starts_early = true;
      ++pdl_launches;
    }
    const auto replaced = replacements.find(function->name);
    const Entry& entry = replaced != replacements.end() ? *replaced->second : *function->entry;
    require(grid_x >= 1 && grid_x <= INT32_MAX, kInvalidValue, "a grid of ", grid_x, " blocks");
    require(block_x >= 1 && std::cmp_less_equal(block_x, std::min(entry.threads, kMaxThreads)),
            kInvalidValue, "a block of ", block_x, " threads");
    require(std::cmp_less_equal(shared_bytes, function->shared_bytes), kInvalidValue, shared_bytes,
            " bytes of shared memory are more than the kernel may have");
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && block_x % kLanes == 0 &&
                extra == nullptr,
            kNotSupported, "only whole warps in one dimension are emulated");

    // With room after it, so that an overrun reaches nothing else.
    alignas(TensorMap) static std::byte params[2 * kMaxParamsBytes];
    std::memcpy(params, parameters[0], entry.params_bytes);
    const uint64_t seed = setting("ONEFLASH_EMULATOR_SEED", ++launch_count);
    ++launches[function->name];
    last_launch_context = current;
    const plan::Dependency dependency = next_dependency(starts_early);
    const Launch launch{&entry,
                        params,
                        grid_x,
                        cluster_blocks,
                        static_cast<int>(block_x),
                        shared_bytes,
                        current->architecture,
                        seed,
                        dependency,
                        next_runs_beside()};
    note_launch(launch);
    const std::string failure = run_launch(launch);
    require(failure.empty(), kLaunchFailed, "with seed ", seed, ", ", failure);
  });
}

Result cuMemsetD32Async(DevicePointer destination, unsigned value, size_t count,
                        Stream /*stream*/) {
  return serve(__func__, [&] {
    next_dependency(false);
    require(destination % 4 == 0, kInvalidValue, "misaligned");
    std::fill_n(static_cast<unsigned*>(device_memory(destination, 4 * count, Access::kWrite)),
                count, value);
  });
}

Result cuMemcpyDtoHAsync_v2(void* destination, DevicePointer source, size_t bytes,
                            Stream /*stream*/) {
  return serve(__func__, [&] {
    if (bytes != 0) std::memcpy(destination, device_memory(source, bytes, Access::kRead), bytes);
  });
}

Result cuStreamSynchronize(Stream /*stream*/) { return serve(__func__, require_context); }

Result cuStreamIsCapturing(Stream /*stream*/, int* status) {
  return serve(__func__, [&] {
    require_context();
    *status = 0;
  });
}

Result cuTensorMapEncodeTiled(TensorMap* map, int type, uint32_t rank, void* base,
                              const uint64_t* extents, const uint64_t* stride_bytes,
                              const uint32_t* box, const uint32_t* element_strides, int interleave,
                              int swizzle, int l2_promotion, int fill) {
  return serve(__func__, [&] {
    require_context();
    require(current->architecture >= 90, kNotSupported, "the chip has no TMA");
    require((type == kMapUint8 || type == kMapUint16) && interleave == kMapNoInterleave &&
                fill == kMapFillZeros,
            kNotSupported, "this type, interleave or fill is not emulated");
    require(rank >= 1 && rank <= MapContents::kRank, kInvalidValue, "rank ", rank);
    require(swizzle >= 0 && swizzle <= kMapSwizzle128, kInvalidValue, "swizzle ", swizzle);
    require(l2_promotion >= 0 && l2_promotion <= 3, kInvalidValue, "promotion ", l2_promotion);
    const auto address = reinterpret_cast<uintptr_t>(base);
    require(address != 0 && address % 16 == 0, kInvalidValue, "the base is null or misaligned");
    MapContents contents{MapContents::kSignature, rank, 1U << type, 16U << swizzle, address};
    for (uint32_t axis = 0; axis < rank; ++axis) {
      const uint64_t stride = axis == 0 ? 0 : stride_bytes[axis - 1];
      require(extents[axis] >= 1 && extents[axis] <= uint64_t{1} << 32, kInvalidValue, "axis ",
              axis, " has extent ", extents[axis]);
      require(stride % 16 == 0 && stride < uint64_t{1} << 40, kInvalidValue, "axis ", axis,
              " has stride ", stride);
      require(box[axis] >= 1 && box[axis] <= 256, kInvalidValue, "axis ", axis, " has box ",
              box[axis]);
      require(element_strides[axis] == 1, kNotSupported, "element strides are not emulated");
      contents.extents[axis] = extents[axis];
      contents.stride_bytes[axis] = stride;
      contents.box[axis] = box[axis];
    }
    const uint32_t row_bytes = box[0] * contents.element_bytes;
    require(row_bytes % 16 == 0 && (swizzle == 0 || row_bytes <= contents.swizzle_bytes),
            kInvalidValue, "a box row of ", row_bytes, " bytes");
    std::memcpy(map, &contents, sizeof contents);
  });
}
}
// NOLINTEND(readability-identifier-naming)
