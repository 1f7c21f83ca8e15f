// The fused backward pass in float32: the blockwise kernel for dk and dv, on an engine that also
// adds each block's dS times K to dq.
#pragma once

#include "kernels/blockwise/backward.cuh"
#include "kernels/mma/layout.h"
#include "kernels/mma/products.cuh"

namespace oneflash::mma {

template <KernelSpec kSpec>
class FusedFloatEngine : public blockwise::ResidentEngine<kSpec, Products<DType::kF32>> {
 public:
  using Base = blockwise::ResidentEngine<kSpec, Products<DType::kF32>>;
  using Layout = FusedFloatLayout<kSpec>;

  OF_DEVICE FusedFloatEngine(const blockwise::Params& params, const blockwise::Task& task,
                             int warp_row)
      : Base(params, task, warp_row), params_(params), task_(task), warp_row_(warp_row) {}

  // The barrier before the sum of dk also completes dS.
  template <int kWhich, typename Sums, int kSize>
  OF_DEVICE void sum(Sums& sums, const blockwise::FloatProbs<kSize> (&probs)[1],
                     const blockwise::Progress<kSpec>& progress, bool active) {
    const bool wants_dq = kWhich == 0 && params_.dq_sums != nullptr;
    if (wants_dq) store_transposed(probs[0].value, active);
    Base::template sum<kWhich>(sums, probs, progress, active);
    if (wants_dq) add_to_dq(progress.current());
  }

 private:
  using Panel = tile::SwizzledTile<kSpec.rows, tile::kPanelWidth>;
  static constexpr int kPanelColumns = 32;
  static constexpr int kQueryWarps = kSpec.columns / 16;

  OF_DEVICE static auto& shared() { return ptx::shared_memory<typename Layout::Shared>(); }

  // Keys past the end get zeros, since their weights could overflow into dq.
  template <int kSize>
  OF_DEVICE void store_transposed(const float (&ds)[kSize], bool active) const {
    const int key = warp_row_ + tile::lane_row();
    const int room = active ? task_.band.keys - task_.item.row - key : 0;
    OF_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const int step = 8 * tile::half_of(i);
      shared().ds[tile::lane_column() + tile::column_of(i)][key + step] =
          step < room ? ds[i] : 0.0F;
    }
  }

  // A warp takes 16 queries, and a panel of K at a time.
  OF_DEVICE void add_to_dq(const blockwise::Block& block) const {
    const int warp = warp_row_ / 16;
    const int row = warp % kQueryWarps * 16 + tile::lane_row();
    blockwise::FloatProbs<kSpec.rows / 2> ds[1];
    OF_UNROLL
    for (int i = 0; i < kSpec.rows / 2; i += 2) {
      const auto pair = *reinterpret_cast<const tile::Words2*>(
          &shared().ds[row + 8 * tile::half_of(i)][tile::lane_column() + tile::column_of(i)]);
      ds[0].set_pair(i, ptx::float_of(pair.word[0]), ptx::float_of(pair.word[1]));
    }
    const SequenceSpan& span = task_.item.sequence.queries;
    const QuerySums layout = QuerySums::of(params_.problem.queries, kSpec);
    const int32_t query = block.column + row;
    float* sums =
        params_.dq_sums + layout.offset(block.head, span, query) + ptx::thread_index() % 4;
    OF_NO_UNROLL
    for (int panel = warp / kQueryWarps; panel * kPanelColumns < layout.columns;
         panel += kSpec.warps / kQueryWarps) {
      float dq[1][kPanelColumns / 2] = {};
      Base::Products::template add_sum<Panel>(dq, 0, ds, shared().tiles + panel * Panel::kBytes);
      OF_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (query + 8 * half >= span.length) continue;
        float* lines = sums + 8 * half * layout.columns + panel * 8 * QuerySums::kLine;
        OF_UNROLL
        for (int line = 0; line < 8; ++line) {
          ptx::add_to_global(lines + line * QuerySums::kLine,
                             dq[0][line % 4 * 4 + 2 * half + line / 4]);
        }
      }
    }
  }

  const blockwise::Params& params_;
  const blockwise::Task& task_;
  int warp_row_;
};

template <KernelSpec kSpec>
using FusedFloatBackward = blockwise::Backward<kSpec, FusedFloatEngine<kSpec>>;

}  // namespace oneflash::mma
