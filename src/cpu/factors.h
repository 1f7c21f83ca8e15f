// Prepares matrices as factors of products, in whichever format the multiplier takes.
#pragma once

#include <array>

#include "cpu/rows.h"

namespace oneflash::cpu {

// As `retained`, it makes a product add to its result.
alignas(64) inline constexpr auto kRetainAll = [] {
  std::array<float, kMaxHeadDim> ones{};
  for (float& one : ones) one = 1;
  return ones;
}();

// Every result may point into the matrix that it was made from, or into the given buffer. A matrix
// must be padded with zeros to kGranule along the axis that is summed over.
class Factors {
 public:
  Factors(const Kernels& kernels, bool bfloat16)
      : kernels_(kernels), multiplier_(bfloat16 ? kernels.bfloat16 : kernels.float32) {
    if (multiplier_.enter != nullptr) multiplier_.enter();
  }
  Factors(const Factors&) = delete;
  Factors& operator=(const Factors&) = delete;
  ~Factors() {
    if (multiplier_.leave != nullptr) multiplier_.leave();
  }

  Operand left(const Matrix& matrix, const Matrix& buffer) const {
    return multiplier_.pack_across(matrix, buffer);
  }

  Operand right(const Matrix& matrix, const Matrix& buffer) const {
    return multiplier_.pack_down(matrix, buffer);
  }

  Operand left_transposed(const Matrix& matrix, const Matrix& buffer) const {
    return multiplier_.pack_transposed(matrix, buffer);
  }

  // Always lies in `buffer`. `spare` is the size of `matrix`.
  Operand right_transposed(const Matrix& matrix, const Matrix& buffer, const Matrix& spare) const {
    const Operand across = multiplier_.pack_across(matrix, spare);
    kernels_.transpose({const_cast<float*>(across.data), across.pitch, matrix.rows, across.depth},
                       buffer);
    return {buffer.data, 1, buffer.pitch, across.depth};
  }

  // A left factor from its row `first` on.
  static Operand rows_from(Operand left, int32_t first) {
    left.data += int64_t{first} * left.pitch;
    return left;
  }

  // `count` of the terms that are summed over, from `first`.
  Operand terms(Operand factor, int32_t first, int32_t count) const {
    factor.data += int64_t{first / multiplier_.values_in_word} * factor.depth_pitch;
    factor.depth = count / multiplier_.values_in_word;
    return factor;
  }

  void multiply(const Operand& left, const Operand& right, float scale, const float* retained,
                const Matrix& result) {
    multiplier_.multiply(left, right, scale, retained, result, ahead_);
  }

  bool multiply_and_weigh(const Operand& left, const Operand& right, float scale, Softmax& softmax,
                          const Matrix& weights) {
    return multiplier_.multiply_and_weigh(left, right, scale, softmax, weights, ahead_);
  }

  // The products that follow bring these keys and their values into the cache.
  void look_ahead(const Problem& problem, const Unit& unit, Range keys) {
    const Range seen = unit.keys_seen();
    ahead_ = {key_list_.of_keys(problem, problem.k, problem.head_dim, unit, keys, seen),
              value_list_.of_keys(problem, problem.v, problem.value_dim, unit, keys, seen), 0};
  }

 private:
  const Kernels& kernels_;
  const Multiplier& multiplier_;
  Lookahead ahead_{};
  RowList key_list_;
  RowList value_list_;
};

}  // namespace oneflash::cpu
