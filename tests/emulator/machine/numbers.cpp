#include "machine/numbers.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/ptx/math.cuh"
#include "machine/block.h"

namespace oneflash::emulator {
namespace {

struct Format {
  int exponent_bits;
  int fraction_bits;
  uint32_t largest;  // the code of the largest finite value
  bool has_infinity;

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  uint32_t sign_bit() const { return 1U << (exponent_bits + fraction_bits); }

  float decode(uint32_t bits) const {
    const uint32_t code = bits & (sign_bit() - 1);
    const int binade = std::max(static_cast<int>(code >> fraction_bits) - 1, 0);
    float magnitude = std::ldexp(static_cast<float>(code - (binade << fraction_bits)),
                                 binade + least_exponent() - fraction_bits);
    if (code > largest) magnitude = kNaN;
    if (has_infinity && code == largest + 1) magnitude = HUGE_VALF;
    return (bits & sign_bit()) != 0 ? -magnitude : magnitude;
  }

  // To nearest, ties to even. A format without an infinity saturates.
  uint32_t encode(float value) const {
    if (std::isnan(value)) return sign_bit() - 1;
    const auto bits = std::bit_cast<uint32_t>(value);
    const int exponent = std::max(static_cast<int>(bits >> 23 & 0xFF) - 127, least_exponent());
    const auto to_units = std::bit_cast<double>(int64_t{1023 + fraction_bits - exponent} << 52);
    const double code =
        std::rint(std::fabs(value) * to_units) + ((exponent - least_exponent()) << fraction_bits);
    const double limit = largest + (has_infinity ? 1 : 0);
    return static_cast<uint32_t>(std::min(code, limit)) | (bits >> 31 != 0 ? sign_bit() : 0);
  }

  std::vector<float> table() const {
    std::vector<float> values(size_t{2} * sign_bit());
    for (uint32_t bits = 0; bits < values.size(); ++bits) values[bits] = decode(bits);
    return values;
  }
};

constexpr Format kF16{5, 10, 0x7BFF, true};
constexpr Format kBF16{8, 7, 0x7F7F, true};
constexpr Format kE4M3{4, 3, 0x7E, false};

const std::vector<float> f16_values = kF16.table();
const std::vector<float> e4m3_values = kE4M3.table();

float flush(float value) { return std::fabs(value) < FLT_MIN ? std::copysign(0.0F, value) : value; }

}  // namespace

void decode_words(DType type, const uint32_t* words, int count, float* elements) {
  if (type == DType::kF32) {
    for (int i = 0; i < count; ++i) {
      elements[i] = truncate_fraction(std::bit_cast<float>(words[i]), 10);
    }
  } else if (type == DType::kBF16) {
    for (int i = 0; i < count; ++i) {
      elements[2 * i] = std::bit_cast<float>(words[i] << 16);
      elements[2 * i + 1] = std::bit_cast<float>(words[i] & 0xFFFF0000U);
    }
  } else if (type == DType::kF16) {
    for (int i = 0; i < count; ++i) {
      elements[2 * i] = f16_values[words[i] & 0xFFFF];
      elements[2 * i + 1] = f16_values[words[i] >> 16];
    }
  } else {
    for (int i = 0; i < 4 * count; ++i) elements[i] = e4m3_values[words[i / 4] >> i % 4 * 8 & 0xFF];
  }
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

using emulator::flush;

float exp2(float x) { return flush(std::exp2(x)); }
float log2(float x) { return std::log2(flush(x)); }
float reciprocal(float x) { return flush(1.0F / flush(x)); }
float tanh(float x) { return std::tanh(x); }

uint32_t add_f16(uint32_t left, uint32_t right) {
  const auto half = [&](int shift) {
    return emulator::kF16.decode(left >> shift & 0xFFFF) +
           emulator::kF16.decode(right >> shift & 0xFFFF);
  };
  return pack_f16(half(0), half(16));
}

uint32_t add_bf16(uint32_t left, uint32_t right) {
  const auto half = [&](int shift) {
    return float_of(left >> shift << 16) + float_of(right >> shift << 16);
  };
  return pack_bf16(half(0), half(16));
}

uint32_t pack_f16(float first, float second) {
  return emulator::kF16.encode(first) | emulator::kF16.encode(second) << 16;
}

uint32_t pack_bf16(float first, float second) {
  return emulator::kBF16.encode(first) | emulator::kBF16.encode(second) << 16;
}

float unpack_f16(uint16_t bits) { return emulator::f16_values[bits]; }

uint32_t widen_e4m3(uint16_t pair) {
  const uint32_t word = pair;
  float values[4];
  emulator::decode_words(DType::kE4M3, &word, 1, values);
  return pack_f16(values[0], values[1]);
}

uint16_t pack_e4m3(float first, float second) {
  emulator::require_architecture(89, INT32_MAX, "conversion to FP8");
  return emulator::kE4M3.encode(first) | emulator::kE4M3.encode(second) << 8;
}

}  // namespace oneflash::ptx
