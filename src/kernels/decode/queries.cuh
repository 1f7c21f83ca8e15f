// A thread block's queries, on their way into shared memory.
#pragma once

#include "kernels/common/append.cuh"
#include "kernels/decode/rows.cuh"
#include "kernels/decode/stream.cuh"

namespace oneflash::decode {

template <KernelSpec kSpec, typename Products>
class QueryTile {
 public:
  using L = Layout<kSpec>;
  using Stream = KeyStream<kSpec>;

  // Whether the queries are operands as they stand.
  OF_DEVICE static bool copies(const Params& params) {
    return L::kProductType == kSpec.dtype && params.copies_inputs;
  }

  // If so, this starts to load them.
  OF_DEVICE static void start_copy(const Params& params, const PackGqaRows& rows) {
    const Problem& problem = params.problem;
    constexpr int kPieces = L::kQueryColumns / kPieceColumns;
    const int count = copies(params) ? rows.count() * kPieces : 0;
    OF_NO_UNROLL
    for (int index = ptx::thread_index(); index < count; index += L::kThreads) {
      const int row = index / kPieces;
      const int column = index % kPieces * kPieceColumns;
      const bool is_qv = kSpec.has(Feature::kQv) && column >= kSpec.head_dim;
      const Tensor& tensor = is_qv ? problem.qv : problem.q;
      const int own_column = is_qv ? column - kSpec.head_dim : column;
      ptx::copy_async(ptx::shared_address(&shared().queries[row][column]),
                      static_cast<const typename L::Query*>(tensor.data) +
                          rows.offset(tensor, row) + own_column,
                      own_column < (is_qv ? problem.value_dim : problem.head_dim));
    }
    ptx::copy_commit();
  }

  // Otherwise this makes operands of them, a row to each warp.
  OF_DEVICE static void convert(const Params& params, const Segment& segment,
                                const PackGqaRows& rows) {
    constexpr int kPerLane = L::kQueryColumns / 32;
    const Problem& problem = params.problem;
    const bool rotates =
        params.appends && problem.append.rotary_dim != 0 && segment.sequence.valid();
    OF_NO_UNROLL
    for (int row = Stream::warp(); row < rows.count(); row += kWarps) {
      float values[kPerLane];
      read_row<kSpec.head_dim>(values, problem.q, rows.offset(problem.q, row), problem.head_dim);
      if constexpr (kSpec.has(Feature::kQv)) {
        read_row<kSpec.value_dim>(values + kSpec.head_dim / 32, problem.qv,
                                  rows.offset(problem.qv, row), problem.value_dim);
      }
      if (rotates) {
        const int64_t position = rotary_position(problem, segment.batch) +
                                 (problem.append.queries_advance ? rows.token(row) : 0);
        OF_UNROLL
        for (int n = 0; n < kSpec.head_dim / 32; ++n) {
          const int column = 32 * n + tile::lane();
          if (column >= problem.append.rotary_dim) continue;
          values[n] = common::rotated_element(problem.append, problem.q,
                                              rows.offset(problem.q, row), column, position);
        }
      }
      const float shrink = L::kScalesQueries ? power_that_fits_f16(values) : 1.0F;
      if (L::kScalesQueries && tile::lane() == 0) shared().query_scales[row] = shrink;
      OF_UNROLL
      for (int n = 0; n < kPerLane; ++n) {
        shared().queries[row][Products::query_slot(32 * n + tile::lane())] =
            Products::query_operand(values[n] * ptx::reciprocal(shrink));
      }
    }
  }

 private:
  static constexpr int kPieceColumns = 16 / bytes_of(L::kProductType);

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename L::Shared>(); }

  template <int kColumns>
  OF_DEVICE static void read_row(float* values, const Tensor& tensor, int64_t offset,
                                 int32_t columns) {
    // With the type settled first, the loads need not wait for each other.
    const auto read_as = [&](DType dtype) {
      Tensor typed = tensor;
      typed.dtype = dtype;
      OF_UNROLL
      for (int n = 0; n < kColumns / 32; ++n) {
        const int column = 32 * n + tile::lane();
        const float value =
            tile::load_element(typed, offset + min_of(column, columns - 1) * tensor.column_stride);
        values[n] = column < columns ? value : 0.0F;
      }
    };
    if (kSpec.dtype != DType::kE4M3 || tensor.dtype == kSpec.dtype) {
      read_as(kSpec.dtype);
    } else if (tensor.dtype == DType::kF16) {
      read_as(DType::kF16);
    } else {
      read_as(DType::kBF16);
    }
  }

  // The power of two that brings the row's largest value to about 2^14.
  template <int kSize>
  OF_DEVICE static float power_that_fits_f16(const float (&values)[kSize]) {
    float top = 0x1p-60F;
    OF_UNROLL
    for (int n = 0; n < kSize; ++n) top = ptx::max(top, ptx::abs(values[n]));
    for (int distance = 16; distance > 0; distance /= 2) {
      top = ptx::max(top, ptx::shuffle_xor(top, distance));
    }
    return ptx::float_of(ptx::bits_of(top) & 0x7F800000U) * 0x1p-14F;
  }
};

}  // namespace oneflash::decode
