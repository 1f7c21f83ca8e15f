// With indices, sums dk or dv in float32: any unit may add to any key of its sequence.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "cpu/rows.h"

namespace oneflash::cpu {

class KeyGradient {
 public:
  // Does nothing unless the problem has indices.
  KeyGradient(const Problem& problem, const Tensor& gradient, int32_t columns);

  // `terms` has a row for each of these positions in the unit's list.
  void add(const Unit& unit, Range positions, const Matrix& terms);

  void finish(const Kernels& kernels) const;

 private:
  const Problem& problem_;
  const Tensor& gradient_;
  int32_t columns_;
  std::vector<float> sums_;
  std::array<std::mutex, 61> locks_;
};

}  // namespace oneflash::cpu
