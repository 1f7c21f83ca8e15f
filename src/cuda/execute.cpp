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

void encode_map(std::byte* place) {
  const auto request = read_at<plan::TensorMapRequest>(place);
  const uint32_t steps[5] = {1, 1, 1, 1, 1};
  check(driver().cuTensorMapEncodeTiled(reinterpret_cast<TensorMap*>(place),
                                        request.element_bytes == 1 ? kMapUint8 : kMapUint16, 5,
                                        request.base, request.extents, request.stride_bytes,
                                        request.box, steps, kMapNoInterleave, kMapSwizzle128,
                                        kMapPromote128, kMapFillZeros),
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

}  // namespace

void execute(plan::Plan plan, Device& device, void* stream, void* workspace) {
  const ContextScope scope(device, static_cast<Stream>(stream));
  for (const size_t place : plan.workspace_addresses) {
    const uintptr_t address = read_at<uintptr_t>(plan.at(place)) - plan::Plan::kWorkspaceOrigin +
                              reinterpret_cast<uintptr_t>(workspace);
    std::memcpy(plan.at(place), &address, sizeof address);
  }
  for (const size_t place : plan.tensor_maps) encode_map(plan.at(place));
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
