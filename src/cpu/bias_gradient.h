// Sums the gradients of the scores into dbias, in float32.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "cpu/rows.h"

namespace oneflash::cpu {

class BiasGradient {
 public:
  // Does nothing unless the problem has a dbias.
  BiasGradient(const Problem& problem, const Kernels& kernels);

  // Whether several tasks add to one element, in an order that the threads decide.
  bool is_shared() const;

  // `gradient` has a row for each lane, and a column for each of `keys`.
  void add(const Unit& unit, const Lanes& lanes, Range keys, const Matrix& gradient);

  void finish() const;

 private:
  template <typename Body>
  void for_each_run(const Body& body) const;

  const Problem& problem_;
  const Kernels& kernels_;
  Tensor sums_;  // dbias itself, if that is float32
  std::vector<float> storage_;
  std::array<std::mutex, 61> locks_;
};

}  // namespace oneflash::cpu
