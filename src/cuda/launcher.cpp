#include "cuda/launcher.h"

#include "core/error.h"

namespace oneflash::cuda {

void* Launcher::allocate_bytes(uint64_t bytes) {
  const uintptr_t address = workspace_ + used_;
  used_ += round_up(bytes, kAlignment);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Launcher::zero_words(void* destination, int64_t words) {
  if (rehearsal_ || words == 0) return;
  check(driver().cuMemsetD32Async(reinterpret_cast<uintptr_t>(destination), 0,
                                  static_cast<size_t>(words), stream_),
        "clearing the workspace");
}

void Launcher::launch_untyped(const Kernel& kernel, int64_t blocks, const void* params,
                              bool early) {
  if (blocks > INT32_MAX) fail(ONEFLASH_INTERNAL_ERROR, kernel.name, " got ", blocks, " blocks");
  if (rehearsal_ || blocks == 0) return;
  const LoadedKernel loaded = device_.loaded(kernel);
  void* parameters[] = {const_cast<void*>(params)};
  LaunchAttribute attribute{kLaunchStartsEarly, {1}};
  const LaunchConfig config{{static_cast<unsigned>(blocks), 1, 1},
                            {static_cast<unsigned>(kernel.threads), 1, 1},
                            static_cast<unsigned>(kernel.shared_bytes),
                            stream_,
                            &attribute,
                            early && loaded.can_start_early ? 1U : 0U};
  const Result result = driver().cuLaunchKernelEx(&config, loaded.function, parameters, nullptr);
  if (result != kSuccess) check(result, concat("launching ", kernel.name).c_str());
}

const Kernel& Launcher::only_kernel(std::string_view family, DType dtype) const {
  for (const Kernel* kernel : device_.kernels(family)) {
    if (dtype == DType::kAbsent || kernel->spec.dtype == dtype) return *kernel;
  }
  fail(ONEFLASH_UNSUPPORTED, "this build has no ", family, " kernel for ", device_.name(), " (sm_",
       device_.architecture(), ")");
}

int64_t Launcher::strided_grid(int64_t items, int64_t per_block) const {
  constexpr int64_t kBlocksPerMultiprocessor = 32;
  return min_of(ceil_div(items, per_block), kBlocksPerMultiprocessor * device_.multiprocessors());
}

}  // namespace oneflash::cuda
