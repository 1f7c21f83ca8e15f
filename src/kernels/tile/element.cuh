// Elements of the floating-point types, one at a time or in packed pairs.
#pragma once

#include "core/problem.h"
#include "kernels/ptx/math.cuh"

namespace oneflash::tile {

// Sixteen bytes, moved by one instruction.
struct alignas(16) Words4 {
  uint32_t word[4];
};
struct alignas(8) Words2 {
  uint32_t word[2];
};
struct alignas(16) Floats4 {
  float value[4];
};

template <DType kType>
OF_DEVICE uint32_t pack_pair(float first, float second) {
  static_assert(kType == DType::kF16 || kType == DType::kBF16);
  return kType == DType::kF16 ? ptx::pack_f16(first, second) : ptx::pack_bf16(first, second);
}

// `half` is 0 for the first value of the pair and 1 for the second.
template <DType kType>
OF_DEVICE float unpack_pair(uint32_t pair, int half) {
  static_assert(kType == DType::kF16 || kType == DType::kBF16);
  if constexpr (kType == DType::kF16) {
    return ptx::unpack_f16(static_cast<uint16_t>(pair >> 16 * half));
  }
  return ptx::float_of(half == 0 ? pair << 16 : pair & 0xFFFF0000U);
}

template <DType kType>
OF_DEVICE uint32_t add_pairs(uint32_t left, uint32_t right) {
  static_assert(kType == DType::kF16 || kType == DType::kBF16);
  return kType == DType::kF16 ? ptx::add_f16(left, right) : ptx::add_bf16(left, right);
}

// An e4m3 value is a float16 with one exponent bit fewer, and a bias lower by 8.
OF_DEVICE float unpack_e4m3(uint32_t bits) {
  if ((bits & 0x7F) == 0x7F) return kNaN;
  return 256.0F * ptx::unpack_f16(static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

// Rounds to nearest even, and saturates.
OF_DEVICE uint8_t round_to_e4m3(float value) {
  if (value != value) return 0x7F;
  const uint32_t sign = ptx::bits_of(value) >> 24 & 0x80;
  const float size = ptx::min(ptx::abs(value), 448.0F);
  // Adding 2^14 leaves a subnormal's multiple of 2^-9 in the lowest bits.
  if (size < 0.015625F) return static_cast<uint8_t>(sign | (ptx::bits_of(size + 16384.0F) & 0xF));
  const uint32_t bits = ptx::bits_of(size);
  return static_cast<uint8_t>(sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)));
}

// For a type known only at run time. `offset` counts elements.
OF_DEVICE float load_element(const Tensor& tensor, int64_t offset) {
  if (tensor.dtype == DType::kF32) return static_cast<const float*>(tensor.data)[offset];
  if (tensor.dtype == DType::kE4M3) {
    return unpack_e4m3(static_cast<const uint8_t*>(tensor.data)[offset]);
  }
  const uint16_t bits = static_cast<const uint16_t*>(tensor.data)[offset];
  return tensor.dtype == DType::kF16 ? ptx::unpack_f16(bits) : unpack_pair<DType::kBF16>(bits, 0);
}

// The same in two steps and without FP8, so that several loads can be under way at once.
OF_DEVICE uint32_t load_bits(const Tensor& tensor, int64_t offset) {
  return tensor.dtype == DType::kF32 ? static_cast<const uint32_t*>(tensor.data)[offset]
                                     : static_cast<const uint16_t*>(tensor.data)[offset];
}
OF_DEVICE float value_of_bits(uint32_t bits, DType dtype) {
  return dtype == DType::kF16 ? ptx::unpack_f16(static_cast<uint16_t>(bits))
                              : ptx::float_of(dtype == DType::kF32 ? bits : bits << 16);
}

OF_DEVICE void store_element(const Tensor& tensor, int64_t offset, float value) {
  if (tensor.dtype == DType::kF32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else if (tensor.dtype == DType::kE4M3) {
    static_cast<uint8_t*>(tensor.data)[offset] = round_to_e4m3(value);
  } else {
    static_cast<uint16_t*>(tensor.data)[offset] = static_cast<uint16_t>(
        tensor.dtype == DType::kF16 ? ptx::pack_f16(value, 0.0F) : ptx::pack_bf16(value, 0.0F));
  }
}

// A descale, which is 1 where none is given.
OF_DEVICE float descale_of(const Tensor& descale, int32_t batch, int32_t kv_head) {
  return descale.present() ? *descale.at<const float>(batch, 0, kv_head) : 1.0F;
}

}  // namespace oneflash::tile
