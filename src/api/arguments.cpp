#include "api/arguments.h"

#include <vector>

namespace oneflash::api {
namespace {

constexpr auto kDTypeCount = static_cast<int32_t>(std::size(kDTypeNames));
// Zero strides let a tensor have more elements than it spans. A padded copy's size must fit int64.
constexpr double kMaxElements = 0x1p56;

PerAxis per_axis(const char* name, const int64_t* values, int32_t rank) {
  PerAxis listed{name};
  for (int32_t axis = 0; axis < rank; ++axis) listed.items.push_back(concat(values[axis]));
  return listed;
}

std::string extents_text(const Axis& axis) {
  const std::string range =
      axis.least == axis.most ? concat(axis.least) : concat("from ", axis.least, " to ", axis.most);
  return axis.broadcasts && (axis.least > 1 || axis.most < 1) ? "1 or " + range : range;
}

PerAxis axis_names(const char* name, std::initializer_list<Axis> axes) {
  PerAxis listed{name};
  for (const Axis& axis : axes) listed.items.emplace_back(axis.name);
  return listed;
}

[[noreturn]] void refuse_dtype(const char* name, int32_t dtype, DTypes dtypes) {
  std::vector<std::string> accepted;
  for (int32_t member = 0; member < kDTypeCount; ++member) {
    if (dtypes.contains(member)) accepted.emplace_back(kDTypeNames[member]);
  }
  const bool known = 0 <= dtype && dtype < kDTypeCount;
  fail(ONEFLASH_INVALID_DTYPE, Argument{name}, " has dtype ",
       known ? kDTypeNames[dtype] : concat(dtype), "; it must be ", join(accepted, " or "));
}

void check_shape(const char* name, const oneflash_tensor& argument,
                 std::initializer_list<Axis> axes) {
  if (argument.rank != static_cast<int32_t>(axes.size())) {
    refuse(Argument{name}, " has ", argument.rank, " axes; it must have ", axes.size(), ": ",
           axis_names(name, axes));
  }
  const int64_t* shape = argument.shape;
  for (const Axis& axis : axes) {
    const int64_t extent = *shape++;
    if ((extent < axis.least || extent > axis.most) && !(axis.broadcasts && extent == 1)) {
      refuse(Argument{name}, " has shape ", per_axis(name, argument.shape, argument.rank), " for ",
             axis_names(name, axes), "; ", axis.name, " is ", extent, " and must be ",
             extents_text(axis));
    }
  }
}

// For an argument that has elements.
void check_memory(const char* name, const oneflash_tensor& argument, Access access) {
  // Doubles cannot overflow here, and are exact up to well past the limit.
  double span = 1;
  double elements = 1;
  bool repeats = false;
  for (int32_t axis = 0; axis < argument.rank; ++axis) {
    const auto extent = static_cast<double>(argument.shape[axis]);
    span += (extent - 1) * __builtin_fabs(static_cast<double>(argument.stride[axis]));
    elements *= extent;
    repeats = repeats || (extent > 1 && argument.stride[axis] == 0);
  }
  const auto layout = [&] {
    return Message(Argument{name}, " has shape ", per_axis(name, argument.shape, argument.rank),
                   " and strides ", per_axis(name, argument.stride, argument.rank));
  };
  if (span > static_cast<double>(kMaxSpan)) {
    refuse(layout(), ", which span ", span, " elements; the limit is 2^40");
  }
  if (elements > kMaxElements) {
    refuse(layout(), ", which is ", elements, " elements; the limit is 2^56");
  }
  if (access == Access::kWrite && (repeats || elements > span)) {
    refuse(layout(), "; it is written to, so its elements must not overlap");
  }
  if (argument.data == nullptr) {
    refuse(Argument{name}, " has elements, but its data pointer is null");
  }
  const auto bytes = static_cast<uintptr_t>(bytes_of(static_cast<DType>(argument.dtype)));
  const uintptr_t excess = reinterpret_cast<uintptr_t>(argument.data) & (bytes - 1);
  if (excess != 0) {
    refuse(Argument{name}, " starts ", excess, " bytes past a multiple of ", bytes,
           "; it must be aligned to its element size");
  }
}

}  // namespace

Tensor take(const char* name, const oneflash_tensor& argument, DTypes dtypes,
            std::initializer_list<Axis> axes, Access access) {
  if (!given(argument)) {
    refuse(Argument{name}, " is missing; it must be a tensor of ", axis_names(name, axes));
  }
  if (!dtypes.contains(argument.dtype)) refuse_dtype(name, argument.dtype, dtypes);
  check_shape(name, argument, axes);

  Tensor tensor{.data = argument.data, .dtype = static_cast<DType>(argument.dtype)};
  for (int32_t axis = 0; axis < argument.rank; ++axis) {
    if (argument.shape[axis] == 0) return tensor;  // its strides and pointer may be anything
  }
  check_memory(name, argument, access);
  int32_t index = 0;
  for (const Axis& axis : axes) {
    if (argument.shape[index] > 1) tensor.*axis.stride = argument.stride[index];
    ++index;
  }
  return tensor;
}

}  // namespace oneflash::api
