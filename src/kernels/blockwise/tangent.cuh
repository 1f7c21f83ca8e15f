// Forward mode, on any engine: the output and its tangent in one pass. With ' for a tangent, and P
// for the softmax of S:
//   S' = slope * scale * (Q' K^T + Q K'^T) + bias'      lse' = sum(P * S')
//   O' = (P * S') V + P V' - lse' * O
// Both sums are taken with the unnormalised P, and shrink with O when the running max rises.
#pragma once

#include "kernels/blockwise/engine.cuh"
#include "kernels/blockwise/results.cuh"
#include "kernels/blockwise/softmax_step.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec, typename Engine>
class Tangent {
 public:
  using Layout = typename Engine::Layout;
  using Params = blockwise::Params;

  OF_DEVICE static void run(const Params& params) {
    Task task;
    if (task.claim<kSpec>(params)) Tangent(params.problem, task).attend(params);
  }

 private:
  using Products = typename Engine::Products;
  static_assert(kSpec.rows == 16 * kSpec.warps);
  static constexpr int kScores = kSpec.columns / 2;
  using Probs = typename Products::template Probs<kScores>;

  OF_DEVICE Tangent(const Problem& problem, const Task& task)
      : problem_(problem), task_(task), warp_row_(16 * warp_index()) {}

  OF_DEVICE int lane_row() const { return warp_row_ + tile::lane_row(); }

  OF_DEVICE void attend(const Params& params) {
    Engine engine(params, task_, warp_row_);
    Progress<kSpec> progress(problem_, task_);
    if (progress.has_next()) engine.start(progress.next());
    const Range seen = task_.seen_by<kSpec>(warp_row_, 16);
    const Range clear = task_.band.seen_by_all<false>(task_.tokens_of<kSpec>(warp_row_, 16));
    softmax_.reset();
    while (progress.advance(problem_, task_)) {
      const Block& block = progress.current();
      const bool active = Products::kNeedsAllWarps || progress.touches(seen);
      float scores[1][kScores] = {};
      float moved[1][kScores] = {};
      engine.score(scores, moved, progress, active);
      Probs probs[2][1];
      if (active) {
        softmax_step(block, needs_mask<kSpec>(block, clear), scores[0], moved[0], probs[0][0],
                     probs[1][0]);
      }
      engine.template sum<1>(sums_, probs, progress, active);
    }
    epilogue();
  }

  // `moved` comes as Q' K^T + Q K'^T.
  OF_DEVICE void softmax_step(const Block& block, bool masked, float (&scores)[kScores],
                              float (&moved)[kScores], Probs& probs, Probs& moved_probs) {
    const auto place = task_.place_of<kSpec>(problem_, lane_row(), block);
    attention::scale_scores(moved, problem_.scale);
    const float scale = attention::made_positive(
        scores, attention::apply_score_mods<kSpec.features>(
                    scores, problem_, problem_.scale, place, attention::BiasInPlace{},
                    [&](int i, float slope) { moved[i] *= slope; }));
    if (kSpec.has(Feature::kBias) && problem_.grad.dbias.present()) {
      attention::for_each_bias<kScores>(problem_.grad.dbias, place,
                                        [&](int i, float term) { moved[i] += term; });
    }
    if (masked) {
      attention::hide_unseen<kSpec.has(Feature::kBlockMask)>(
          scores, task_.reach_of<kSpec>(lane_row()), problem_.tile_mask, block.mask_state, place);
    }
    // P * S' could overflow float16 under a stale max.
    softmax_.exact_step(
        scores, scale, [&](const float(&factor)[2]) { shrink(factor); },
        [&](int i, float first, float second) {
          const int half = tile::half_of(i);
          probs.set_pair(i, first, second);
          first *= moved[i];
          second *= moved[i + 1];
          moved_probs.set_pair(i, first, second);
          moved_sum_[half] += first + second;
          rounded_sum_[half] += moved_probs.rounded(i) + moved_probs.rounded(i + 1);
        });
    if (kSpec.has(Feature::kDropout) && problem_.dropout.active()) {
      for_each_dropped<kScores>(problem_.dropout, dropout_stream<kSpec>(problem_, task_), place,
                                [&](int i) {
                                  probs.clear(i);
                                  moved_probs.clear(i);
                                });
    }
  }

  OF_DEVICE void shrink(const float (&factor)[2]) {
    if (!ptx::any(factor[0] != 1.0F || factor[1] != 1.0F)) return;
    tile::scale_rows(sums_[0][0], factor);
    tile::scale_rows(sums_[1][0], factor);
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      moved_sum_[half] *= factor[half];
      rounded_sum_[half] *= factor[half];
    }
  }

  OF_DEVICE void epilogue() {
    const SequenceSpan& span = task_.item.sequence.queries;
    const Gradients& tangent = problem_.grad;
    const int32_t head = task_.item.head;
    const float sink = tangent.dsinks.present()
                           ? tile::load_element(tangent.dsinks, tangent.dsinks.offset(0, 0, head))
                           : 0.0F;
    float factor[2];
    float moved_lse[2];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = softmax_.row_sum(half);
      const attention::RowResult result =
          attention::finish_row(problem_, head, softmax_.running_max(half), sum);
      factor[half] = result.factor;
      const float normaliser = result.factor * ptx::reciprocal(problem_.dropout.keep_scale);
      const float of_sink =
          ptx::abs(result.lse) == kInfinity ? 0.0F : sink * ptx::fma(-sum, normaliser, 1.0F);
      moved_lse[half] = ptx::fma(tile::quad_sum(rounded_sum_[half]), normaliser, of_sink);
      const float exact = ptx::fma(tile::quad_sum(moved_sum_[half]), normaliser, of_sink);
      const GqaPacking::Row row = task_.row_at<kSpec>(lane_row() + 8 * half);
      if (!row.exists || task_.slice != 0 || tile::lane_column() != 0) continue;
      const int32_t token = span.start + row.token;
      if (problem_.lse.present()) *problem_.lse.at<float>(span.entry, token, head) = result.lse;
      if (tangent.dlse.present()) *tangent.dlse.at<float>(span.entry, token, head) = exact;
    }
    OF_UNROLL
    for (int i = 0; i < Layout::kVdoSlice / 2; ++i) {
      sums_[1][0][i] = ptx::fma(-moved_lse[tile::half_of(i)], sums_[0][0][i], sums_[1][0][i]);
    }
    store_rows<kSpec, Products>(problem_.out, problem_.value_dim, task_, lane_row(), sums_[0][0],
                                factor);
    store_rows<kSpec, Products>(tangent.dout, problem_.value_dim, task_, lane_row(), sums_[1][0],
                                factor);
  }

  const Problem& problem_;
  const Task& task_;
  int warp_row_;
  attention::Softmax<kSpec.dtype, kSpec.features> softmax_;
  float sums_[2][1][Layout::kVdoSlice / 2] = {};  // of O, and of O' but for its last term
  float moved_sum_[2] = {};                       // of P * S'
  // The same as the product gets it. Its errors then cancel from O' where one key has all the
  // weight.
  float rounded_sum_[2] = {};
};

}  // namespace oneflash::blockwise
