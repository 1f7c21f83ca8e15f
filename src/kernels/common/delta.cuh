// The backward's row sums: delta = dout . out - dlse, and from them the gradient of the sinks.
#pragma once

#include "kernels/common/mean_key.cuh"
#include "kernels/common/portion.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Delta {
  using Layout = PortionLayout<kSpec>;
  using Params = DeltaParams;

  OF_DEVICE static void run(const Params& params) {
    const Extents& extents = params.extents;
    const Gradients& grad = params.problem.grad;
    const auto sum_rows = [&](int64_t head, int32_t piece) {
      VectorPlace place = VectorPlace::of_head(head, extents.heads);
      place.row = piece * Params::kPieceRows + tile::lane() / kLanes;
      int64_t out = place.in(params.problem.out);
      int64_t dout = place.in(params.problem.grad.dout);
      float own = 0.0F;  // each lane keeps the sum of one step
      OF_NO_UNROLL
      for (int step = 0; step < kLanes; ++step) {
        const bool exists = step * kStepRows < extents.rows - place.row;
        const float sum = tile::quad_sum(exists ? dot(params, out, dout) : 0.0F);
        if (step == part()) own = sum;
        out += kStepRows * params.problem.out.row_stride;
        dout += kStepRows * params.problem.grad.dout.row_stride;
      }
      if (part() * kStepRows >= extents.rows - place.row) return;
      place.row += part() * kStepRows;
      if (grad.dlse.present()) own -= tile::load_element(grad.dlse, place.in(grad.dlse));
      static_cast<float*>(grad.delta.data)[place.in(grad.delta)] = own;
    };
    for_each_piece<32>(params.portion, sum_rows, [&](int64_t piece) {
      params.problem.k.dtype == DType::kF16
          ? MeanKeys<DType::kF16>::find(params.problem, params.mean_keys, piece)
          : MeanKeys<DType::kBF16>::find(params.problem, params.mean_keys, piece);
    });
  }

 private:
  static constexpr int kLanes = 4;  // to a row
  static constexpr int kStepRows = 32 / kLanes;
  static_assert(kLanes * kStepRows == Params::kPieceRows);

  OF_DEVICE static int part() { return tile::lane() % kLanes; }

  // This lane's part, for the rows at these offsets.
  OF_DEVICE static float dot(const Params& params, int64_t out, int64_t dout) {
    if (params.vectorised) {
      return params.problem.out.dtype == DType::kF16 ? dot_as<DType::kF16>(params, out, dout)
                                                     : dot_as<DType::kBF16>(params, out, dout);
    }
    float sum = 0.0F;
    OF_NO_UNROLL
    for (int column = part(); column < params.extents.columns; column += kLanes) {
      sum +=
          tile::load_element(params.problem.out, out + column * params.problem.out.column_stride) *
          tile::load_element(params.problem.grad.dout,
                             dout + column * params.problem.grad.dout.column_stride);
    }
    return sum;
  }

  template <DType kType>
  OF_DEVICE static float dot_as(const Params& params, int64_t out, int64_t dout) {
    return params.extents.columns <= 64 ? dot_vectors<kType, 2>(params, out, dout)
                                        : dot_vectors<kType, 4>(params, out, dout);
  }

  template <DType kType, int kInFlight>
  OF_DEVICE static float dot_vectors(const Params& params, int64_t out, int64_t dout) {
    const auto vectors = [](const Tensor& tensor, int64_t offset) {
      return reinterpret_cast<const tile::Words4*>(static_cast<uint16_t*>(tensor.data) + offset);
    };
    const int count = params.extents.columns / 8;
    float sum = 0.0F;
    OF_NO_UNROLL
    for (int first = part(); first < count; first += kInFlight * kLanes) {
      tile::Words4 left[kInFlight] = {};
      tile::Words4 right[kInFlight] = {};
      OF_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n * kLanes >= count) continue;
        left[n] = (vectors(params.problem.out, out) + first)[n * kLanes];
        right[n] = (vectors(params.problem.grad.dout, dout) + first)[n * kLanes];
      }
      OF_UNROLL
      for (int i = 0; i < 8 * kInFlight; ++i) {
        sum += tile::unpack_pair<kType>(left[i / 8].word[i / 2 % 4], i % 2) *
               tile::unpack_pair<kType>(right[i / 8].word[i / 2 % 4], i % 2);
      }
    }
    return sum;
  }
};

// One block for each head, which sums in a fixed order. Rows of no sequence have a delta of 0.
template <KernelSpec kSpec>
struct SinkGradient {
  using Layout = ReducingLayout<kSpec>;
  using Params = Problem;

  OF_DEVICE static void run(const Problem& problem) {
    auto& shared = ptx::shared_memory<typename Layout::Shared>();
    const auto head = static_cast<int32_t>(ptx::block_index());
    const float sink = tile::load_element(problem.sinks, problem.sinks.offset(0, 0, head));
    const RowLayout& layout = problem.queries;
    float sum = 0.0F;
    for (int64_t token = ptx::thread_index(); token < int64_t{layout.entries} * layout.rows;
         token += kThreads) {
      const VectorPlace place = VectorPlace::of(token, layout.rows, 1);
      const float delta = *problem.grad.delta.at<const float>(place.entry, place.row, head);
      const float lse = *problem.lse.at<const float>(place.entry, place.row, head);
      if (delta != 0.0F && ptx::abs(lse) != kInfinity) {
        sum -= ptx::exp2((sink - lse) * kLog2E) * delta;
      }
    }
    sum = sum_lanes(sum);
    if (tile::lane() == 0) shared.partial[ptx::thread_index() / 32] = sum;
    ptx::sync_block();
    if (ptx::thread_index() != 0) return;
    for (int warp = 1; warp < kThreads / 32; ++warp) sum += shared.partial[warp];
    *problem.grad.dsinks.at<float>(0, 0, head) = sum;
  }
};

}  // namespace oneflash::common
