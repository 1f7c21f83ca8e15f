// Division by a number that the host knows: three instructions, where a GPU's own takes twenty.
#pragma once

#include "core/portable.h"

namespace oneflash {

class Divisor {
 public:
  constexpr Divisor() = default;

  // `value` is positive.
  constexpr explicit Divisor(int32_t value) : value_(value) {
    while (int64_t{1} << shift_ < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((uint64_t{1} << (32 + shift_)) / value + 1);
  }

  OF_PORTABLE constexpr int32_t value() const { return value_; }

  // `number` is not negative. The multiplier's bit 32 is the addition.
  OF_PORTABLE constexpr int32_t quotient(int32_t number) const {
    const auto low = static_cast<uint32_t>(number);
    const auto high = static_cast<uint32_t>(uint64_t{low} * multiplier_ >> 32);
    return static_cast<int32_t>((high + low) >> shift_);
  }

  OF_PORTABLE constexpr int32_t remainder(int32_t number) const {
    return number - quotient(number) * value_;
  }

 private:
  int32_t value_ = 1;
  uint32_t multiplier_ = 1;
  int32_t shift_ = 0;
};

}  // namespace oneflash
