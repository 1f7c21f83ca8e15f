#include "cuda/execute.h"

#include <cstring>

#include "core/error.h"

namespace oneflash::cuda {
namespace {

template <typename T>
T read_at(const std::byte* place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

void encode_map(std::byte* place, const plan::TensorMapRequest& request, uintptr_t base) {
  const uint32_t steps[5] = {1, 1, 1, 1, 1};
  check(driver().cuTensorMapEncodeTiled(
            reinterpret_cast<TensorMap*>(place),
            request.element_bytes == 1 ? kMapUint8 : kMapUint16, 5,
            reinterpret_cast<void*>(base),  // NOLINT(performance-no-int-to-ptr)
            request.extents, request.stride_bytes, request.box, steps, kMapNoInterleave,
            kMapSwizzle128, kMapPromote128, kMapFillZeros),
        "describing a tensor to the copy engine");
}

void launch_kernel(const plan::Launch& launch, const LoadedKernel& loaded, void* params,
                   Stream stream) {
  const plan::Kernel& kernel = *launch.kernel;
  LaunchAttribute attributes[2];
  LaunchConfig config{{static_cast<unsigned>(launch.blocks), 1, 1},
                      {static_cast<unsigned>(kernel.threads), 1, 1},
                      static_cast<unsigned>(loaded.shared_bytes),
                      stream,
                      attributes};
  if (launch.dependency != plan::Dependency::kSerial && loaded.supports_pdl) {
    attributes[config.attribute_count++] = {kLaunchPdl, {1}};
  }
  if (launch.cluster_blocks > 1) {
    attributes[config.attribute_count++] = {kLaunchCluster, {launch.cluster_blocks, 1, 1}};
  }
  const Result result = driver().cuLaunchKernelEx(&config, loaded.function, &params, nullptr);
  if (result != kSuccess) check(result, concat("launching ", kernel.name).c_str());
}

void relocate(plan::Plan& plan, const plan::Regions& regions) {
  for (const plan::Relocation& pointer : plan.pointers) {
    const uintptr_t address = regions.real(pointer.address);
    std::memcpy(plan.at(pointer.place), &address, sizeof address);
  }
  for (plan::MapRelocation& map : plan.tensor_maps) {
    const uintptr_t base = regions.real(map.address);
    if (map.encoded_for == base) continue;
    map.encoded_for.reset();  // in case that fails halfway
    encode_map(plan.at(map.place), map.request, base);
    map.encoded_for = base;
  }
}

}  // namespace

void execute(plan::Plan& plan, const plan::Regions& regions, Device& device, void* stream) {
  const ContextScope scope(device, static_cast<Stream>(stream));
  relocate(plan, regions);
  for (const plan::Launch& launch : plan.launches) {
    std::byte* params = plan.at(launch.parameters);
    if (launch.kernel != nullptr) {
      launch_kernel(launch, scope.kernels().loaded(*launch.kernel), params,
                    static_cast<Stream>(stream));
      continue;
    }
    const auto clear = read_at<plan::Clear>(params);
    check(driver().cuMemsetD32Async(reinterpret_cast<uintptr_t>(clear.address), 0,
                                    static_cast<size_t>(clear.words), static_cast<Stream>(stream)),
          "clearing the workspace");
  }
}

}  // namespace oneflash::cuda
