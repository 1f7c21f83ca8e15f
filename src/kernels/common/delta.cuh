// The backward's row sums: delta = dout . out - dlse, and from them the gradient of the sinks.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Delta {
  using Layout = PlainLayout<kSpec>;
  using Params = DeltaParams;
  static constexpr int kLanes = 4;  // to a vector, so that each has several loads in flight

  OF_DEVICE static void run(const Params& params) {
    const Extents& extents = params.extents;
    start_early();
    const int64_t vectors = extents.vectors();
    const int part = ptx::thread_index() % kLanes;
    for (int64_t first = grid_thread() / 32 * (32 / kLanes); first < vectors;
         first += grid_threads() / kLanes) {
      const int64_t index = first + tile::lane() / kLanes;
      const VectorPlace place =
          VectorPlace::of(min_of(index, vectors - 1), extents.rows, extents.heads);
      float sum = 0.0F;
      if (!params.vectorised) {
        for (int column = part; column < extents.columns; column += kLanes) {
          sum += tile::load_element(params.out, place.in(params.out, column)) *
                 tile::load_element(params.dout, place.in(params.dout, column));
        }
      } else if (params.out.dtype == DType::kF16) {
        sum = dot<DType::kF16>(params, place, part);
      } else {
        sum = dot<DType::kBF16>(params, place, part);
      }
      sum = sum_lanes(sum, kLanes);
      if (part != 0 || index >= vectors) continue;
      if (params.dlse.present()) sum -= tile::load_element(params.dlse, place.in(params.dlse));
      static_cast<float*>(params.delta.data)[place.in(params.delta)] = sum;
    }
  }

 private:
  template <DType kType>
  OF_DEVICE static float dot(const Params& params, const VectorPlace& place, int part) {
    constexpr int kInFlight = 4;
    const auto* out = static_cast<const tile::Words4*>(params.out.data) + place.in(params.out) / 8;
    const auto* dout =
        static_cast<const tile::Words4*>(params.dout.data) + place.in(params.dout) / 8;
    const int pieces = params.extents.columns / 8;
    float sum = 0.0F;
    for (int first = part; first < pieces; first += kInFlight * kLanes) {
      tile::Words4 left[kInFlight] = {};
      tile::Words4 right[kInFlight] = {};
      OF_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n * kLanes >= pieces) continue;
        left[n] = out[first + n * kLanes];
        right[n] = dout[first + n * kLanes];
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
