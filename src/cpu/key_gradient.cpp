#include "cpu/key_gradient.h"

#include <algorithm>

namespace oneflash::cpu {

KeyGradient::KeyGradient(const Problem& problem, const Tensor& gradient, int32_t columns)
    : problem_(problem), gradient_(gradient), columns_(columns) {
  if (!problem.indices.present()) return;
  sums_.resize(int64_t{problem.keys.entries} * problem.keys.rows * problem.kv_heads * columns);
}

void KeyGradient::add(const Unit& unit, Range positions, const Matrix& terms) {
  const SequenceSpan& span = unit.sequence.keys;
  for (int32_t n = 0; n < positions.size(); ++n) {
    const int32_t key = unit.key_at(positions.begin + n);
    if (key == KeyList::kSkipped) continue;
    const int64_t row =
        (int64_t{span.entry} * problem_.keys.rows + span.start + key) * problem_.kv_heads +
        unit.kv_head;
    const std::lock_guard lock(locks_[row % locks_.size()]);
    add_scaled(terms.row(n), 1, columns_, &sums_[row * columns_]);
  }
}

void KeyGradient::finish(const Kernels& kernels) const {
  FloatRow values{};
  for (int64_t row = 0; row * columns_ < std::ssize(sums_); ++row) {
    const int64_t token = row / problem_.kv_heads;
    std::copy_n(&sums_[row * columns_], columns_, values.values);
    write_row(kernels, gradient_,
              address(gradient_, token / problem_.keys.rows, token % problem_.keys.rows,
                      row % problem_.kv_heads),
              columns_, values.values);
  }
}

}  // namespace oneflash::cpu
