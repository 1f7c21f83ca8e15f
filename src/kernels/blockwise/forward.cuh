// The forward pass, on any engine. A warp owns whole rows, in one or two fragments of 16.
#pragma once

#include "kernels/blockwise/engine.cuh"
#include "kernels/blockwise/results.cuh"
#include "kernels/blockwise/softmax_step.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec, typename Engine>
class Forward {
 public:
  using Layout = typename Engine::Layout;
  using Params = blockwise::Params;

  OF_DEVICE static void run(const Params& params) {
    Task task;
    if (!task.claim<kSpec>(params)) return;
    const int warp_row = warp_index() * kWarpRows;
    const WarpReach reach{task.seen_by<kSpec>(warp_row, kWarpRows),
                          task.band.seen_by_all<false>(task.tokens_of<kSpec>(warp_row, kWarpRows))};
    if constexpr (kSpec.lean) {
      auto& shared = ptx::shared_memory<typename Layout::Shared>();
      const Task& copy = task.copied_to(shared.task);
      if (lane_of<kSpec>() == 0) shared.reach[warp_row / kWarpRows] = reach;
      ptx::sync_block();
      Forward(params.problem, copy, warp_row).attend(params, shared.reach[warp_row / kWarpRows]);
    } else {
      Forward(params.problem, task, warp_row).attend(params, reach);
    }
  }

 private:
  using Softmax = attention::Softmax<kSpec.dtype, kSpec.features>;
  using Products = typename Engine::Products;
  using Bias = std::conditional_t<kSpec.is_dense() && kSpec.has(Feature::kBias),
                                  attention::BiasInPairs<kSpec.dtype>, attention::BiasInPlace>;
  static constexpr int kWarpRows = kSpec.rows / kSpec.warps;
  static constexpr int kFragments = kWarpRows / 16;
  static constexpr int kScores = kSpec.columns / 2;
  using Probs = typename Products::template Probs<kScores>;

  OF_DEVICE Forward(const Problem& problem, const Task& task, int warp_row)
      : problem_(problem), task_(task), warp_row_(warp_row) {}

  // From the tile's first.
  OF_DEVICE int32_t lane_row(int fragment) const {
    return warp_row_ + 16 * fragment + lane_of<kSpec>() / 4;
  }

  OF_DEVICE void attend(const Params& params, const WarpReach& reach) {
    Engine engine(params, task_, warp_row_);
    Progress<kSpec> progress(problem_, task_);
    if (progress.has_next()) engine.start(progress.next());

    const bool has_qv = Engine::kTakesQv && problem_.qv.present();
    const float scale = score_scale<kSpec>(problem_, task_, has_qv);
    for (Softmax& softmax : softmax_) softmax.reset();
    dropout_ = dropout_stream<kSpec>(problem_, task_);

    while (progress.advance(problem_, task_)) {
      const Block& block = progress.current();
      const bool active = Products::kNeedsAllWarps || progress.touches(reach.seen);
      float scores[kFragments][kScores] = {};
      float qv_scores[kFragments][kScores] = {};
      engine.score(scores, qv_scores, progress, active);
      Probs probs[kFragments];
      if (active) {
        const bool masked = needs_mask<kSpec>(block, reach.clear);
        OF_UNROLL
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          if (has_qv) add_qv<kSpec>(scores[fragment], qv_scores[fragment], problem_, task_);
          softmax_step(fragment, block, masked, scale, scores[fragment], probs[fragment]);
        }
      }
      if constexpr (kSpec.lean && kFragments == 2) softmax_[0].share_unsettled(softmax_[1]);
      engine.template sum<1>(output_, probs, progress, active);
    }
    OF_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if constexpr (kSpec.split_kv) {
        if (task_.split.is_partial()) {
          store_partial(params.schedule.split_kv, fragment);
          continue;
        }
      }
      epilogue(fragment);
    }
  }

  OF_DEVICE void softmax_step(int fragment, const Block& block, bool masked, float scale,
                              float (&scores)[kScores], Probs& probs) {
    const auto place = task_.place_of<kSpec>(problem_, lane_row(fragment), block);
    scale = attention::apply_score_mods<kSpec.features>(scores, problem_, scale, place, Bias{});
    if (masked) {
      attention::hide_unseen<kSpec.has(Feature::kBlockMask)>(
          scores, task_.reach_of<kSpec>(lane_row(fragment)), problem_.tile_mask, block.mask_state,
          place);
    }
    softmax_[fragment].step(
        scores, scale,
        [&](const float(&factor)[2]) { tile::scale_rows(output_[fragment], factor); },
        [&](int i, float first, float second) { probs.set_pair(i, first, second); });
    if (kSpec.has(Feature::kDropout) && problem_.dropout.active()) {
      for_each_dropped<kScores>(problem_.dropout, dropout_, place, [&](int i) { probs.clear(i); });
    }
  }

  OF_DEVICE void store_partial(const SplitKv& split_kv, int fragment) const {
    for_each_partial_row<kSpec>(
        split_kv, task_, lane_row(fragment), [&](float* target, bool exists, int half) {
          tile::store_row_unrounded(target, exists, kSpec.value_dim, output_[fragment], half, 1.0F);
          attention::store_partial_stats<kSpec>(target, exists, softmax_[fragment], half);
        });
  }

  OF_DEVICE void epilogue(int fragment) const {
    float factor[2];
    finish_rows<kSpec>(problem_, task_, lane_row(fragment), softmax_[fragment], factor);
    store_rows<kSpec, Products>(problem_.out, problem_.value_dim, task_, lane_row(fragment),
                                output_[fragment], factor);
  }

  const Problem& problem_;
  const Task& task_;
  int warp_row_;
  DropoutStream dropout_{};
  Softmax softmax_[kFragments];
  float output_[kFragments][Layout::kVdoSlice / 2] = {};
};

}  // namespace oneflash::blockwise
