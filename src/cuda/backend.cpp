#include "cuda/backend.h"

#include "core/error.h"
#include "plan/planner.h"

namespace oneflash::cuda {
namespace {

using plan::manifest;

std::string joined_targets(const char* quote) {
  std::string text;
  for (const plan::Target& target : manifest().targets) {
    text += concat(text.empty() ? "" : ", ", quote, target.name(), quote);
  }
  return text;
}

std::string describe_device(int ordinal) {
  const Device& device = Device::get(ordinal);
  const plan::Chip& chip = device.chip();
  std::string backend = "null";
  std::string error = "null";
  try {
    usable_device({ONEFLASH_CUDA, ordinal});
    backend = json_string(plan::kBackendNames[plan::best_backend(chip)]);
  } catch (const Error& failure) {
    error = json_string(failure.what());
  }
  return concat(R"({"index": )", ordinal, R"(, "name": )", json_string(chip.name()),
                R"(, "architecture": "sm_)", chip.architecture(), R"(", "multiprocessors": )",
                chip.multiprocessors(), R"(, "memory_bytes": )", device.memory_bytes(),
                R"(, "backend": )", backend, R"(, "error": )", error, "}");
}

std::string describe_driver() {
  std::string version = "null";
  std::string error = "null";
  std::string devices;
  try {
    version = json_string(concat(driver().version / 1000, ".", driver().version % 1000 / 10));
    for (int ordinal = 0; ordinal < Device::count(); ++ordinal) {
      devices += concat(ordinal == 0 ? "" : ", ", describe_device(ordinal));
    }
  } catch (const Error& failure) {
    error = json_string(failure.what());
  }
  return concat(R"(, "driver": )", version, R"(, "error": )", error, R"(, "devices": [)", devices,
                "]");
}

}  // namespace

Device& usable_device(const oneflash_device& device) {
  if (manifest().kernels.empty()) {
    fail(ONEFLASH_UNSUPPORTED,
         "this build of oneflash has no GPU code, because nvcc was missing or no architecture was "
         "chosen when it was built: install a release wheel, or put nvcc on PATH and reinstall");
  }
  Device& gpu = Device::get(device.index);
  if (plan::best_backend(gpu.chip()) != ONEFLASH_BACKEND_AUTO) return gpu;
  const int version = driver().version;
  fail(ONEFLASH_UNSUPPORTED, gpu.chip().name(), " is sm_", gpu.chip().architecture(),
       " (driver for CUDA ", version / 1000, ".", version % 1000 / 10,
       "), but this build of oneflash has code for ", joined_targets(""),
       " only. oneflash needs sm_60 or later and driver 525 or later; for such "
       "a GPU, install a release wheel or rebuild with ONEFLASH_CUDA_ARCHITECTURES=native");
}

bool is_capturing(const oneflash_device& device) {
  const ContextScope scope(usable_device(device), static_cast<Stream>(device.stream));
  int status = 0;
  check(driver().cuStreamIsCapturing(static_cast<Stream>(device.stream), &status),
        "asking whether the stream is capturing");
  return status != 0;
}

void read_back(void* destination, const void* source, size_t bytes, const oneflash_device& device) {
  const ContextScope scope(usable_device(device), static_cast<Stream>(device.stream));
  const RelaxedCapture relaxed;
  auto* const stream = static_cast<Stream>(device.stream);
  const char* what = "reading an index tensor back";
  check(driver().cuMemcpyDtoHAsync_v2(destination, reinterpret_cast<uintptr_t>(source), bytes,
                                      stream),
        what);
  check(driver().cuStreamSynchronize(stream), what);
}

std::string describe(bool probe) {
  const plan::Manifest& built = manifest();
  return concat(R"({"nvcc": )",
                built.nvcc_version.empty() ? "null" : json_string(built.nvcc_version),
                R"(, "architectures": [)", joined_targets("\""), R"(], "kernels": )",
                built.kernels.size(), probe ? describe_driver() : "", "}");
}

}  // namespace oneflash::cuda
