#include "cuda/driver.h"

#include <cstdlib>
#include <string>

#include "core/error.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace oneflash::cuda {
namespace {

#ifdef _WIN32
constexpr const char* kDriverFile = "nvcuda.dll";
void* open_library(const char* file) { return LoadLibraryA(file); }
void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}
#else
constexpr const char* kDriverFile = "libcuda.so.1";
void* open_library(const char* file) { return dlopen(file, RTLD_NOW | RTLD_LOCAL); }
void* find_symbol(void* library, const char* name) { return dlsym(library, name); }
#endif

[[noreturn]] void report(const Driver& api, Result result, const char* what) {
  const char* name = nullptr;
  const char* text = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &text);
  fail(result == kErrorOutOfMemory ? ONEFLASH_OUT_OF_MEMORY : ONEFLASH_DRIVER_ERROR,
       "the CUDA driver reported error ", result, " (", name != nullptr ? name : "unknown", ": ",
       text != nullptr ? text : "no description", ") while ", what);
}

Driver open_driver() {
  const char* chosen = std::getenv("ONEFLASH_CUDA_DRIVER");
  const char* file = chosen != nullptr && *chosen != '\0' ? chosen : kDriverFile;
  void* library = open_library(file);
  if (library == nullptr) {
    fail(ONEFLASH_DRIVER_ERROR, "no NVIDIA driver was found (", file,
         " did not load): install driver 525 or later, or use CPU arrays");
  }
  Driver api{};
  const char* missing = nullptr;
#define OF_BIND(name, parameters)                                               \
  api.name = reinterpret_cast<decltype(api.name)>(find_symbol(library, #name)); \
  if (api.name == nullptr) missing = #name;
  OF_DRIVER_FUNCTIONS(OF_BIND)
#undef OF_BIND
  if (api.cuDriverGetVersion != nullptr) api.cuDriverGetVersion(&api.version);
  if (api.version < Driver::kLeastVersion) {
    fail(ONEFLASH_DRIVER_ERROR, "the NVIDIA driver supports CUDA ", api.version / 1000, ".",
         api.version % 1000 / 10, ", but oneflash needs CUDA 12.0: install driver 525 or later");
  }
  if (missing != nullptr) {
    fail(ONEFLASH_DRIVER_ERROR, file, " lacks ", missing, ": reinstall the NVIDIA driver");
  }
  if (const Result result = api.cuInit(0); result != kSuccess) report(api, result, "starting");
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver instance = open_driver();  // tried again after a failure
  return instance;
}

void check(Result result, const char* what) {
  if (result != kSuccess) report(driver(), result, what);
}

}  // namespace oneflash::cuda
