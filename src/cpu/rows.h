// Finds rows of the caller's tensors, for the kernels to convert.
#pragma once

#include <array>
#include <cstddef>

#include "cpu/kernels.h"
#include "cpu/schedule.h"

namespace oneflash::cpu {

inline void* address(const Tensor& tensor, int64_t batch, int64_t row, int64_t head,
                     int64_t column = 0) {
  return static_cast<std::byte*>(tensor.data) +
         tensor.offset(batch, row, head, column) * bytes_of(tensor.dtype);
}

// Where a lane's row begins in q, or in a tensor that is laid out like q or lse.
inline void* lane_address(const Tensor& tensor, const Unit& unit, const Lanes& lanes,
                          int32_t lane) {
  const SequenceSpan& span = unit.sequence.queries;
  return address(tensor, span.entry, span.start + lanes.query[lane], lanes.head[lane]);
}

inline float& lane_value(const Tensor& tensor, const Unit& unit, const Lanes& lanes, int32_t lane) {
  return *static_cast<float*>(lane_address(tensor, unit, lanes, lane));
}

inline float descale(const Tensor& tensor, int32_t batch, int32_t kv_head) {
  return tensor.present() ? *tensor.at<const float>(batch, 0, kv_head) : 1.0F;
}

// Holds the addresses behind the Rows that it last returned.
class RowList {
 public:
  // `count` rows: those of the lanes, then zeros.
  Rows of_lanes(const Tensor& tensor, int32_t columns, const Unit& unit, const Lanes& lanes,
                int32_t count);
  // Keys of the unit in a tensor that is laid out like k. Those outside `readable` are zeros.
  Rows of_keys(const Problem& problem, const Tensor& tensor, int32_t columns, const Unit& unit,
               Range keys, Range readable);
  // The given keys of each lane, in a bias or a mask.
  Rows of_scores(const Tensor& tensor, const Unit& unit, const Lanes& lanes, Range keys);
  Rows of_matrix(const Matrix& matrix);

 private:
  std::array<const void*, kKeyBlock> starts_;
};

// A head's features as floats, with room for the kernels' padding.
struct alignas(64) FloatRow {
  float values[kMaxHeadDim];
};

// One row at a time, for work outside the inner loops. `start` is an address in `tensor`.
void read_row(const Kernels& kernels, const Tensor& tensor, const void* start, int32_t columns,
              float* values);
void write_row(const Kernels& kernels, const Tensor& tensor, void* start, int32_t columns,
               float* values);
float read_element(const Kernels& kernels, const Tensor& tensor, const void* start);
float read_sink(const Kernels& kernels, const Problem& problem, int32_t head);

void add_scaled(const float* terms, float factor, int32_t count, float* sums);
void clear(const Matrix& matrix);
void copy(const Matrix& matrix, const Matrix& result);

}  // namespace oneflash::cpu
