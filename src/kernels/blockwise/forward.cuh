// The forward pass, on any engine. A warp owns whole rows, in one or two fragments of 16.
#pragma once

#include "kernels/attention/partial_row.cuh"
#include "kernels/blockwise/engine.cuh"
#include "kernels/blockwise/results.cuh"
#include "kernels/blockwise/scales.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec, typename Engine>
class Forward {
 public:
  using Layout = typename Engine::Layout;
  using Params = blockwise::Params;

  OF_DEVICE static void run(const Params& params) {
    Task task;
    if (task.claim<kSpec>(params)) Forward(params.problem, task).attend(params);
  }

 private:
  using Softmax = attention::Softmax<kSpec.dtype, kSpec.features>;
  using Products = typename Engine::Products;
  static constexpr int kWarpRows = kSpec.rows / kSpec.warps;
  static constexpr int kFragments = kWarpRows / 16;
  static constexpr int kScores = kSpec.columns / 2;
  using Probs = typename Products::template Probs<kScores>;

  OF_DEVICE Forward(const Problem& problem, const Task& task)
      : problem_(problem), task_(task), warp_row_(warp_index() * kWarpRows) {}

  // From the tile's first.
  OF_DEVICE int32_t lane_row(int fragment) const {
    return warp_row_ + 16 * fragment + tile::lane_row();
  }

  OF_DEVICE void attend(const Params& params) {
    Engine engine(params, task_, warp_row_);
    Progress<kSpec> progress(problem_, task_);
    if (progress.has_next()) engine.start(progress.next());

    const bool has_qv = Engine::kTakesQv && problem_.qv.present();
    const float scale = score_scale<kSpec>(problem_, task_, has_qv);
    const Range seen = task_.seen_by<kSpec>(warp_row_, kWarpRows);
    const Range clear = task_.band.seen_by_all<false>(task_.tokens_of<kSpec>(warp_row_, kWarpRows));
    for (Softmax& softmax : softmax_) softmax.reset();
    if (kSpec.has(Feature::kDropout) && problem_.dropout.active()) {
      dropout_ = DropoutStream::of(problem_.dropout, task_.item.batch, task_.item.head);
    }

    while (progress.advance(problem_, task_)) {
      const Block& block = progress.current();
      const bool active = progress.touches(seen);
      float scores[kFragments][kScores] = {};
      float qv_scores[kFragments][kScores] = {};
      engine.score(scores, qv_scores, progress, active);
      Probs probs[kFragments];
      if (active) {
        const bool masked =
            block.column < clear.begin || block.column + kSpec.columns > clear.end ||
            (kSpec.has(Feature::kBlockMask) && block.mask_state != TileMask::kVisible);
        OF_UNROLL
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          if (has_qv) add_qv<kSpec>(scores[fragment], qv_scores[fragment], problem_, task_);
          softmax_step(fragment, block, masked, scale, scores[fragment], probs[fragment]);
        }
      }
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
    const GqaPacking::Row first = task_.row_at<kSpec>(lane_row(fragment));
    const GqaPacking::Row second = task_.row_at<kSpec>(lane_row(fragment) + 8);
    const attention::ScorePlace<false> place{task_.item.batch,
                                             first.head,
                                             first.token,
                                             block.column,
                                             task_.band,
                                             second.token - first.token,
                                             second.head - first.head};
    scale = attention::apply_score_mods<kSpec.features>(scores, problem_, scale, place);
    if (masked) {
      attention::hide_unseen<kSpec.has(Feature::kBlockMask)>(
          scores, attention::RowReach::of<false>(place.band, place.row, place.row_step),
          problem_.tile_mask, block.mask_state, place);
    }
    softmax_[fragment].step(
        scores, scale,
        [&](const float(&factor)[2]) { tile::scale_rows(output_[fragment], factor); },
        [&](int i, float first, float second) { probs.set_pair(i, first, second); });
    if (kSpec.has(Feature::kDropout) && problem_.dropout.active()) {
      attention::for_each_dropout<kScores>(dropout_, problem_.dropout.threshold, place,
                                           [&](int i, bool kept) {
                                             if (!kept) probs.clear(i);
                                           });
    }
  }

  OF_DEVICE void store_partial(const SplitKv& split_kv, int fragment) const {
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(fragment) + 8 * half;
      const bool exists = task_.row_at<kSpec>(row).exists;
      float* target = attention::partial_row<kSpec>(split_kv, task_.split.partial(), row);
      tile::store_row_unrounded(target, exists, kSpec.value_dim, output_[fragment], half, 1.0F);
      attention::store_partial_stats<kSpec>(target, exists, softmax_[fragment], half);
    }
  }

  OF_DEVICE void epilogue(int fragment) const {
    const SequenceSpan& span = task_.item.sequence.queries;
    const Softmax& softmax = softmax_[fragment];
    const bool writes_lse = problem_.lse.present() && task_.slice == 0 && tile::lane_column() == 0;
    float factor[2];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const GqaPacking::Row row = task_.row_at<kSpec>(lane_row(fragment) + 8 * half);
      const attention::RowResult result = attention::finish_row(
          problem_, row.head, softmax.running_max(half), softmax.row_sum(half));
      factor[half] = result.factor * descale<kSpec>(problem_.v_descale, problem_, task_);
      if (writes_lse && row.exists) {
        *problem_.lse.at<float>(span.entry, span.start + row.token, row.head) = result.lse;
      }
    }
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
