#include "api/arguments.h"

#include <array>
#include <vector>

namespace oneflash::api {
namespace {

constexpr std::array kDTypeNames{"absent",      "float32", "float16", "bfloat16",
                                 "float8_e4m3", "int32",   "int64",   "bool"};
constexpr auto kDTypeCount = static_cast<int32_t>(kDTypeNames.size());
// Zero strides let a tensor have more elements than it spans. A padded copy's size must fit int64.
constexpr double kMaxElements = 0x1p56;

std::string join(const std::vector<std::string>& items, const char* separator) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : separator) + item;
  return text;
}

std::string tuple_text(const int64_t* values, int32_t rank) {
  std::vector<std::string> items;
  items.reserve(rank);
  for (int32_t axis = 0; axis < rank; ++axis) items.push_back(concat(values[axis]));
  return concat("(", join(items, ", "), ")");
}

std::string extents_text(const Axis& axis) {
  const std::string range =
      axis.least == axis.most ? concat(axis.least) : concat("from ", axis.least, " to ", axis.most);
  return axis.broadcasts && (axis.least > 1 || axis.most < 1) ? "1 or " + range : range;
}

std::string axes_text(std::initializer_list<Axis> axes) {
  std::vector<std::string> names;
  for (const Axis& axis : axes) names.emplace_back(axis.name);
  return concat("(", join(names, ", "), ")");
}

[[noreturn]] void refuse_dtype(const char* name, int32_t dtype, DTypes dtypes) {
  std::vector<std::string> accepted;
  for (int32_t member = 0; member < kDTypeCount; ++member) {
    if (dtypes.contains(member)) accepted.emplace_back(kDTypeNames[member]);
  }
  const bool known = 0 <= dtype && dtype < kDTypeCount;
  fail(ONEFLASH_INVALID_DTYPE, name, " has dtype ", known ? kDTypeNames[dtype] : concat(dtype),
       "; it must be ", join(accepted, " or "));
}

void check_shape(const char* name, const oneflash_tensor& argument,
                 std::initializer_list<Axis> axes) {
  if (argument.rank != static_cast<int32_t>(axes.size())) {
    refuse(name, " has ", argument.rank, " axes; it must have ", axes.size(), ": ",
           axes_text(axes));
  }
  const int64_t* shape = argument.shape;
  for (const Axis& axis : axes) {
    const int64_t extent = *shape++;
    if ((extent < axis.least || extent > axis.most) && !(axis.broadcasts && extent == 1)) {
      refuse(name, " has shape ", tuple_text(argument.shape, argument.rank), " for ",
             axes_text(axes), "; ", axis.name, " is ", extent, " and must be ", extents_text(axis));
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
    return concat(name, " has shape ", tuple_text(argument.shape, argument.rank), " and strides ",
                  tuple_text(argument.stride, argument.rank));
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
  if (argument.data == nullptr) refuse(name, " has elements, but its data pointer is null");
  const auto bytes = static_cast<uintptr_t>(bytes_of(static_cast<DType>(argument.dtype)));
  const uintptr_t excess = reinterpret_cast<uintptr_t>(argument.data) & (bytes - 1);
  if (excess != 0) {
    refuse(name, " starts ", excess, " bytes past a multiple of ", bytes,
           "; it must be aligned to its element size");
  }
}

}  // namespace

Tensor take(const char* name, const oneflash_tensor& argument, DTypes dtypes,
            std::initializer_list<Axis> axes, Access access) {
  if (!given(argument)) refuse(name, " is missing; it must be a tensor of ", axes_text(axes));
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
