// What a back end writes its plan through.
#pragma once

#include <cstdint>
#include <string_view>

#include "plan/addresses.h"
#include "plan/chip.h"
#include "plan/plan.h"

namespace oneflash::plan {

class Builder {
 public:
  Builder(const Chip& chip, Plan& plan) : chip_(chip), plan_(plan) {}

  const Chip& chip() const { return chip_; }

  // A piece of the workspace, with any contents. Only kernels may follow the pointer.
  template <typename T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(static_cast<uint64_t>(count) * sizeof(T)));
  }

  void zero_words(void* destination, int64_t words) {
    if (words != 0) add({nullptr, 0, 1, Dependency::kSerial}, Clear{destination, words});
  }

  // Does nothing for 0 blocks.
  template <typename Params>
  void launch(const Kernel& kernel, int64_t blocks, const Params& params,
              Dependency dependency = Dependency::kSerial) {
    static_assert(sizeof(Params) <= kMaxParamsBytes);
    if (blocks != 0) add({&kernel, blocks, kernel.cluster_blocks, dependency}, params);
  }

  // The small kernel of that name, which must exist.
  const Kernel& helper(std::string_view family, DType dtype = DType::kAbsent) const;

  // A grid for a kernel that strides over `items` with `per_block` to a block at a time.
  int64_t strided_grid(int64_t items, int64_t per_block) const;

 private:
  // Notes the places of the newest launch's parameters that `execute` must fill in.
  struct Fixups {
    Plan& plan;
    const void* params;

    size_t place_of(const void* field) const;
    void address(const void* field) const;
    void map(const TensorMap& field) const;
  };

  template <typename Params>
  void add(const Launch& launch, const Params& params) {
    add_bytes(launch, &params, sizeof params);
    Fixups fixups{plan_, &params};
    AddressWalk{fixups}(params);
  }

  void* allocate_bytes(uint64_t bytes);
  void add_bytes(Launch launch, const void* params, size_t bytes);

  const Chip& chip_;
  Plan& plan_;
};

}  // namespace oneflash::plan
