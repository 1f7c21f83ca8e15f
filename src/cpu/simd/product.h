// What becomes of a product's sums, whichever unit has computed them. That unit hands each column
// of vectors to a finisher, from the top down.
#pragma once

#include "cpu/simd/vector.h"

namespace oneflash::cpu::ONEFLASH_ISA {

struct Product {
  Operand left;
  Operand right;
  float scale;
  const float* by_column;  // what is retained of the result, or subtracted from the powers
  float* column_sums;
  Matrix result;
  Lookahead* ahead;

  // Once for each block of the result: more at a time would stall the arithmetic.
  OF_PORTABLE void fetch_a_key() const {
    if (ahead->fetched == ahead->keys.count) return;
    const int32_t key = ahead->fetched++;
    const int32_t bytes = bytes_of(ahead->keys.dtype);
    prefetch(ahead->keys.starts[key], 0, ahead->keys.columns * bytes);
    prefetch(ahead->values.starts[key], 0, ahead->values.columns * bytes);
  }
};

class Accumulator {
 public:
  OF_PORTABLE Accumulator(const Product& product, int32_t row, int32_t column)
      : place_(product.result.row(row) + column),
        pitch_(product.result.pitch),
        scale_(product.scale),
        overwrites_(product.by_column == nullptr),
        retained_(overwrites_ ? Floats{} : load(product.by_column + column)) {}

  OF_PORTABLE void write(Floats sum) {
    const Floats term = sum * scale_;
    store(place_, overwrites_ ? term : term + retained_ * load(place_));
    place_ += pitch_;
  }

  OF_PORTABLE void end() const {}

 private:
  float* place_;
  int64_t pitch_;
  float scale_;
  bool overwrites_;
  Floats retained_;
};

class Weigher {
 public:
  OF_PORTABLE Weigher(const Product& product, int32_t row, int32_t column)
      : place_(product.result.row(row) + column),
        pitch_(product.result.pitch),
        scale_(product.scale),
        total_place_(product.column_sums + column),
        offset_(load(product.by_column + column)),
        total_(load(total_place_)) {}

  OF_PORTABLE void write(Floats sum) {
    const Floats weight = exp2_of_any(sum * scale_ - offset_);
    store(place_, weight);
    total_ += weight;
    place_ += pitch_;
  }

  OF_PORTABLE void end() const { store(total_place_, total_); }

 private:
  float* place_;
  int64_t pitch_;
  float scale_;
  float* total_place_;
  Floats offset_;
  Floats total_;
};

template <typename Products>
void multiply(const Operand& left, const Operand& right, float scale, const float* retained,
              const Matrix& result, Lookahead& ahead) {
  Products::template compute<Accumulator>({left, right, scale, retained, nullptr, result, &ahead});
}

template <typename Products>
bool multiply_and_weigh(const Operand& left, const Operand& right, float scale, Softmax& softmax,
                        const Matrix& weights, Lookahead& ahead) {
  constexpr float kLargestReference = 128;  // its change of base is rounded, and must not matter
  constexpr float kLargestSum = 4096;
  const int32_t lanes = round_up(weights.columns, kWidth);
  alignas(64) float offsets[kLanes];
  alignas(64) float sums[kLanes] = {};
  int32_t misfits = 0;
  for (int32_t lane = 0; lane < lanes; ++lane) {
    offsets[lane] = softmax.reference[lane] * kLog2E;
    misfits += __builtin_fabsf(softmax.reference[lane]) <= kLargestReference ? 0 : 1;
  }
  if (misfits != 0) return false;
  Products::template compute<Weigher>(
      {left, right, scale * kLog2E, offsets, sums, weights, &ahead});
  for (int32_t lane = 0; lane < lanes; ++lane) misfits += sums[lane] <= kLargestSum ? 0 : 1;
  if (misfits != 0) return false;
  for (int32_t lane = 0; lane < lanes; ++lane) {
    softmax.sum[lane] += sums[lane];
    softmax.retained[lane] = 1;
  }
  return true;
}

}  // namespace oneflash::cpu::ONEFLASH_ISA
