// Arrays for tests of the C ABI. They decode and round by the formats' definitions, and share no
// code with the library.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "oneflash.h"

namespace oneflash::testing {

inline size_t bytes_in(int32_t dtype) {
  constexpr size_t kBytes[] = {0, 4, 2, 2, 1, 4, 8, 1};
  return kBytes[dtype];
}

// For the three types that are narrower than float32.
inline double decode(int32_t dtype, uint32_t code) {
  const int mantissa_bits = dtype == ONEFLASH_FLOAT16 ? 10 : dtype == ONEFLASH_BFLOAT16 ? 7 : 3;
  const int exponent_bits = static_cast<int>(8 * bytes_in(dtype)) - 1 - mantissa_bits;
  const int mantissa = static_cast<int>(code) % (1 << mantissa_bits);
  const int exponent = static_cast<int>(code >> mantissa_bits) % (1 << exponent_bits);
  const double sign = code >> (mantissa_bits + exponent_bits) != 0 ? -1 : 1;
  if (exponent == (1 << exponent_bits) - 1) {
    if (dtype != ONEFLASH_FLOAT8_E4M3) return mantissa == 0 ? sign * INFINITY : NAN;
    if (mantissa == 7) return NAN;
  }
  const int bias = (1 << (exponent_bits - 1)) - 1;
  return sign * std::ldexp(mantissa + (exponent == 0 ? 0 : 1 << mantissa_bits),
                           std::max(exponent, 1) - bias - mantissa_bits);
}

inline std::byte* element(const oneflash_tensor& tensor, std::initializer_list<int64_t> index) {
  int64_t offset = 0;
  int axis = 0;
  for (const int64_t each : index) offset += each * tensor.stride[axis++];
  return static_cast<std::byte*>(tensor.data) +
         offset * static_cast<int64_t>(bytes_in(tensor.dtype));
}

inline double get(const oneflash_tensor& tensor, std::initializer_list<int64_t> index) {
  uint32_t code = 0;
  std::memcpy(&code, element(tensor, index), bytes_in(tensor.dtype));
  if (tensor.dtype == ONEFLASH_BOOL) return code;
  return tensor.dtype == ONEFLASH_FLOAT32 ? std::bit_cast<float>(code) : decode(tensor.dtype, code);
}

// Owns the memory of the tensors that it makes.
class Arrays {
 public:
  // Contiguous, and all bits set, which is NaN in every floating-point type.
  oneflash_tensor blank(int32_t dtype, std::vector<int64_t> shape) {
    oneflash_tensor tensor{nullptr, dtype, static_cast<int32_t>(shape.size())};
    int64_t elements = 1;
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
      tensor.shape[axis] = shape[axis];
      tensor.stride[axis] = elements;
      elements *= shape[axis];
    }
    tensor.data = memory_.emplace_back(elements * bytes_in(dtype), std::byte{0xFF}).data();
    return tensor;
  }

  // Magnitudes from 1/8 to 2; for bool, three in four are true.
  oneflash_tensor random(int32_t dtype, std::vector<int64_t> shape) {
    constexpr uint32_t kEighth[] = {0, 0x3E000000, 0x3000, 0x3E00, 0x20};
    constexpr uint32_t kTwo[] = {0, 0x40000000, 0x4000, 0x4000, 0x40};
    const oneflash_tensor tensor = blank(dtype, std::move(shape));
    const size_t bytes = bytes_in(dtype);
    std::vector<std::byte>& memory = memory_.back();
    for (size_t offset = 0; offset < memory.size(); offset += bytes) {
      uint32_t code = engine_() % 4;
      if (dtype != ONEFLASH_BOOL) {
        code = (code % 2) << (8 * bytes - 1) |
               (kEighth[dtype] + engine_() % (kTwo[dtype] - kEighth[dtype]));
      }
      std::memcpy(&memory[offset], &code, bytes);
    }
    return tensor;
  }

  template <typename T = int32_t>
  oneflash_tensor ints(const std::vector<T>& values, std::vector<int64_t> shape = {}) {
    if (shape.empty()) shape = {std::ssize(values)};
    const oneflash_tensor tensor = blank(sizeof(T) == 4 ? ONEFLASH_INT32 : ONEFLASH_INT64, shape);
    std::copy(values.begin(), values.end(), static_cast<T*>(tensor.data));
    return tensor;
  }

 private:
  std::deque<std::vector<std::byte>> memory_;
  std::mt19937 engine_{1};
};

struct Shape {
  int64_t batch = 2;
  int64_t queries = 3;
  int64_t keys = 8;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t dim = 16;
  int64_t value_dim = 8;
};

// Valid for both passes.
inline oneflash_attention dense_call(Arrays& arrays, Shape shape = {},
                                     int32_t dtype = ONEFLASH_FLOAT32) {
  const auto [batch, queries, keys, heads, kv_heads, dim, value_dim] = shape;
  const int32_t result = dtype == ONEFLASH_FLOAT8_E4M3 ? ONEFLASH_BFLOAT16 : dtype;
  return {.struct_size = sizeof(oneflash_attention),
          .q = arrays.random(dtype, {batch, queries, heads, dim}),
          .k = arrays.random(dtype, {batch, keys, kv_heads, dim}),
          .v = arrays.random(dtype, {batch, keys, kv_heads, value_dim}),
          .out = arrays.blank(result, {batch, queries, heads, value_dim}),
          .lse = arrays.blank(ONEFLASH_FLOAT32, {batch, heads, queries}),
          .dout = arrays.random(dtype, {batch, queries, heads, value_dim}),
          .dq = arrays.blank(dtype, {batch, queries, heads, dim}),
          .dk = arrays.blank(dtype, {batch, keys, kv_heads, dim}),
          .dv = arrays.blank(dtype, {batch, keys, kv_heads, value_dim})};
}

// Sets an environment variable for a scope.
class Setting {
 public:
  Setting(const char* name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    assign(value);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { assign(before_); }

 private:
  void assign(const std::string& value) const {
#ifdef _WIN32
    _putenv_s(name_, value.c_str());
#else
    setenv(name_, value.c_str(), 1);
#endif
  }

  const char* name_;
  std::string before_;
};

// The names in oneflash_describe's "instruction_sets".
inline std::vector<std::string> instruction_sets() {
  const std::string text = oneflash_describe(0);
  const size_t begin = text.find('[', text.find("instruction_sets"));
  std::vector<std::string> names;
  for (size_t open = text.find('"', begin); open < text.find(']', begin);) {
    const size_t close = text.find('"', open + 1);
    names.push_back(text.substr(open + 1, close - open - 1));
    open = text.find('"', close + 1);
  }
  return names;
}

// A fixture whose tests run once for each of them.
class OnEachInstructionSet : public ::testing::TestWithParam<std::string> {
  Setting setting_{"ONEFLASH_CPU_ISA", GetParam()};
};

#define ON_EACH_INSTRUCTION_SET(Suite)                                          \
  using Suite = OnEachInstructionSet; /* NOLINT(*-macro-parentheses): a name */ \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::ValuesIn(instruction_sets()), \
                           [](const auto& each) { return each.param; })

}  // namespace oneflash::testing
