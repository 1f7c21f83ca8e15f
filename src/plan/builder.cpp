#include "plan/builder.h"

#include <cstring>

#include "core/error.h"
#include "plan/select.h"

namespace oneflash::plan {

void* Builder::allocate_bytes(uint64_t bytes) {
  const uintptr_t address = Regions::origin(Regions::kWorkspace) + plan_.workspace_bytes;
  plan_.workspace_bytes += round_up(bytes, Plan::kWorkspaceAlignment);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Builder::add_bytes(Launch launch, const void* params, size_t bytes) {
  if (launch.blocks > INT32_MAX) {
    fail(ONEFLASH_INTERNAL_ERROR, launch.kernel->name, " got ", launch.blocks, " blocks");
  }
  if (plan_.launches.empty()) {  // room for most plans
    plan_.launches.reserve(8);
    plan_.parameters.reserve(4 * kMaxParamsBytes / sizeof(Plan::Chunk));
  }
  launch.parameters = plan_.parameters.size() * sizeof(Plan::Chunk);
  plan_.parameters.resize(plan_.parameters.size() + ceil_div(bytes, sizeof(Plan::Chunk)));
  std::memcpy(plan_.at(launch.parameters), params, bytes);
  plan_.launches.push_back(launch);
}

size_t Builder::Fixups::place_of(const void* field) const {
  return plan.launches.back().parameters +
         (static_cast<const std::byte*>(field) - static_cast<const std::byte*>(params));
}

void Builder::Fixups::address(const void* field) const {
  uintptr_t value = 0;
  std::memcpy(&value, field, sizeof value);
  if (const auto found = Regions::find(value)) plan.pointers.push_back({place_of(field), *found});
}

void Builder::Fixups::map(const TensorMap& field) const {
  TensorMapRequest request{};
  std::memcpy(&request, &field, sizeof request);
  if (const auto found = Regions::find(reinterpret_cast<uintptr_t>(request.base))) {
    plan.tensor_maps.push_back({{place_of(&field), *found}, request, std::nullopt});
  }
}

const Kernel& Builder::helper(std::string_view family, DType dtype) const {
  return require(chip_, {.family = family, .dtype = dtype});
}

int64_t Builder::strided_grid(int64_t items, int64_t per_block) const {
  constexpr int64_t kBlocksPerMultiprocessor = 32;
  return min_of(ceil_div(items, per_block), kBlocksPerMultiprocessor * chip_.multiprocessors());
}

}  // namespace oneflash::plan
