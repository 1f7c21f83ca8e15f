// Checks one tensor argument of the C ABI, and sorts its strides by meaning.
#pragma once

#include <initializer_list>

#include "core/error.h"
#include "core/problem.h"
#include "oneflash.h"

namespace oneflash::api {

inline constexpr int64_t kMaxSpan = int64_t{1} << 40;

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(ONEFLASH_INVALID_ARGUMENT, parts...);
}

class DTypes {
 public:
  constexpr DTypes(std::initializer_list<DType> members) {
    for (const DType member : members) bits_ |= 1U << static_cast<uint32_t>(member);
  }

  constexpr bool contains(int32_t dtype) const {
    return 0 <= dtype && dtype < 32 && (bits_ >> dtype & 1U) != 0;
  }

 private:
  uint32_t bits_ = 0;
};

inline constexpr DTypes kFloat32{DType::kF32};
inline constexpr DTypes kFloats{DType::kF32, DType::kF16, DType::kBF16};
inline constexpr DTypes kIntegers{DType::kI32, DType::kI64};

// One axis of an argument: what it means, and the extents that it may have.
struct Axis {
  const char* name;
  int64_t Tensor::*stride;
  int64_t least;
  int64_t most;
  bool broadcasts = false;  // an extent of 1 will do as well

  constexpr Axis exactly(int64_t extent) const { return {name, stride, extent, extent}; }
  constexpr Axis or_one() const { return {name, stride, least, most, true}; }
};

enum class Access { kRead, kWrite };

constexpr bool given(const oneflash_tensor& tensor) { return tensor.dtype != ONEFLASH_ABSENT; }

// Throws unless the argument has one of `dtypes`, these axes, and memory that can be addressed.
Tensor take(const char* name, const oneflash_tensor& argument, DTypes dtypes,
            std::initializer_list<Axis> axes, Access access = Access::kRead);

inline Tensor take_if_given(const char* name, const oneflash_tensor& argument, DTypes dtypes,
                            std::initializer_list<Axis> axes, Access access = Access::kRead) {
  return given(argument) ? take(name, argument, dtypes, axes, access) : Tensor{};
}

// For a tensor whose axes were taken as batch and column.
constexpr IndexArray as_indices(const Tensor& tensor) {
  return {tensor.data, tensor.batch_stride, tensor.column_stride, tensor.dtype};
}

}  // namespace oneflash::api
