#include "cpu/rows.h"

#include <algorithm>

namespace oneflash::cpu {

Rows RowList::of_lanes(const Tensor& tensor, int32_t columns, const Unit& unit, const Lanes& lanes,
                       int32_t count) {
  for (int32_t lane = 0; lane < count; ++lane) {
    starts_[lane] = kZeroRow;
    if (lane < lanes.count) starts_[lane] = lane_address(tensor, unit, lanes, lane);
  }
  return {starts_.data(), count, columns, tensor.column_stride, tensor.dtype};
}

Rows RowList::of_keys(const Problem& problem, const Tensor& tensor, int32_t columns,
                      const Unit& unit, Range keys, Range readable) {
  const Range real = overlap(keys, readable);
  if (real.size() != keys.size()) starts_.fill(kZeroRow);
  const int64_t step = tensor.row_stride * bytes_of(tensor.dtype);
  for (int32_t position = real.begin; position < real.end;) {
    const int32_t key = unit.key_at(position);
    if (key == KeyList::kSkipped) {
      starts_[position++ - keys.begin] = kZeroRow;
      continue;
    }
    const KeySlot slot = locate_key(problem, unit.sequence.keys, key);
    const auto* first =
        static_cast<const std::byte*>(address(tensor, slot.entry, slot.row, unit.kv_head));
    const int32_t run =
        unit.list ? 1
                  : min_of(real.end - position, problem.keys.rows - slot.row);  // within its page
    for (int32_t row = 0; row < run; ++row) starts_[position++ - keys.begin] = first + row * step;
  }
  return {starts_.data(), keys.size(), columns, tensor.column_stride, tensor.dtype};
}

Rows RowList::of_scores(const Tensor& tensor, const Unit& unit, const Lanes& lanes, Range keys) {
  for (int32_t lane = 0; lane < lanes.count; ++lane) {
    starts_[lane] = address(tensor, unit.batch, lanes.query[lane], lanes.head[lane], keys.begin);
  }
  return {starts_.data(), lanes.count, keys.size(), tensor.column_stride, tensor.dtype};
}

Rows RowList::of_matrix(const Matrix& matrix) {
  for (int32_t row = 0; row < matrix.rows; ++row) starts_[row] = matrix.row(row);
  return {starts_.data(), matrix.rows, matrix.columns, 1, DType::kF32};
}

void read_row(const Kernels& kernels, const Tensor& tensor, const void* start, int32_t columns,
              float* values) {
  kernels.widen({&start, 1, columns, tensor.column_stride, tensor.dtype}, {values, 0, 1, columns});
}

void write_row(const Kernels& kernels, const Tensor& tensor, void* start, int32_t columns,
               float* values) {
  kernels.narrow({values, 0, 1, columns}, {&start, 1, columns, tensor.column_stride, tensor.dtype});
}

float read_element(const Kernels& kernels, const Tensor& tensor, const void* start) {
  alignas(64) float values[kGranule];
  read_row(kernels, tensor, start, 1, values);
  return values[0];
}

float read_sink(const Kernels& kernels, const Problem& problem, int32_t head) {
  return read_element(kernels, problem.sinks, address(problem.sinks, 0, 0, head));
}

void add_scaled(const float* terms, float factor, int32_t count, float* sums) {
  for (int32_t index = 0; index < count; ++index) sums[index] += factor * terms[index];
}

void clear(const Matrix& matrix) {
  std::fill_n(matrix.data, int64_t{matrix.rows} * matrix.pitch, 0.0F);
}

void copy(const Matrix& matrix, const Matrix& result) {
  for (int32_t row = 0; row < matrix.rows; ++row) {
    std::copy_n(matrix.row(row), round_up(matrix.columns, kLine), result.row(row));
  }
}

}  // namespace oneflash::cpu
