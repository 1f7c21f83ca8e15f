// The backward pass on any engine, as a kernel that owns rows of dq and kernels that own rows of dk
// and dv. Each recomputes the scores that it needs, so the result always repeats.
#pragma once

#include "kernels/blockwise/engine.cuh"
#include "kernels/blockwise/results.cuh"
#include "kernels/blockwise/stats.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec, typename Engine>
class Backward {
 public:
  using Layout = typename Engine::Layout;
  using Params = blockwise::Params;

  OF_DEVICE static void run(const Params& params) {
    Task task;
    if (task.claim<kSpec>(params)) Backward(params, task).differentiate();
  }

 private:
  using Products = typename Engine::Products;
  static_assert(kSpec.rows == 16 * kSpec.warps);
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static constexpr bool kWantsDs = kSpec.dq || kSpec.dk;
  static constexpr int kScores = kSpec.columns / 2;
  using Probs = typename Products::template Probs<kScores>;

  OF_DEVICE Backward(const Params& params, const Task& task)
      : params_(params), task_(task), warp_row_(16 * warp_index()) {}

  OF_DEVICE int32_t lane_row() const { return task_.item.row + warp_row_ + tile::lane_row(); }

  OF_DEVICE auto stats_reader() const {
    if constexpr (kByKeys) {
      return ColumnStatsReader<kSpec.columns>(ptx::shared_memory<typename Layout::Shared>().stats);
    } else {
      return RowStatsReader(params_, task_.item, lane_row());
    }
  }

  OF_DEVICE void differentiate() {
    const Problem& problem = params_.problem;
    Engine engine(params_, task_, warp_row_);
    Progress<kSpec> progress(problem, task_);
    auto reader = stats_reader();
    if (progress.has_next()) {
      engine.start(progress.next());
      if constexpr (kByKeys) reader.fetch(problem, task_, progress.next());
    }
    const Range seen = task_.seen_by<kSpec>(warp_row_, 16);
    const auto reach = attention::RowReach::of<kByKeys>(task_.band, lane_row());

    while (progress.advance(problem, task_)) {
      if constexpr (kByKeys) {
        reader.publish();
        if (progress.has_next()) reader.fetch(problem, task_, progress.next());
      }
      const Block& block = progress.current();
      const bool active = progress.touches(seen);
      float scores[1][kScores] = {};
      float dp[1][kScores] = {};
      engine.score(scores, dp, progress, active);
      Probs p[1];
      Probs ds[1];
      if (active) {
        const attention::GradientBlock<kByKeys> work{
            {task_.item.batch, block.head, lane_row(), block.column, task_.band},
            reach,
            block.mask_state,
            reader.huge(),
            kSpec.dq && params_.measures_delta};
        const auto kept = attention::softmax_backward<kSpec.features, kWantsDs>(
            scores[0], dp[0], problem, work, reader.stats(), [](int /*i*/) {});
        if (kSpec.dv && kSpec.has(Feature::kDropout) && problem.dropout.active()) {
          kept.fill_others(scores[0], 0.0F);
        }
        if constexpr (kSpec.has(Feature::kCenterKeys) || kSpec.has(Feature::kDbias)) {
          use_ds(dp[0], work.place);
        }
        set_probs(p[0], scores[0]);
        set_probs(ds[0], dp[0]);
      }
      if constexpr (kSpec.dv) engine.template sum<1>(dv_, p, progress, active);
      if constexpr (kWantsDs) engine.template sum<0>(dqk_, ds, progress, active);
    }
    epilogue();
  }

  OF_DEVICE void use_ds(const float (&ds)[kScores], const attention::ScorePlace<false>& place) {
    const Tensor& dbias = params_.problem.grad.dbias;
    if (params_.measures_delta) {
      OF_UNROLL
      for (int i = 0; i < kScores; ++i) measured_[tile::half_of(i)] += ds[i];
    } else if (kSpec.has(Feature::kDbias) && dbias.present() && task_.slice == 0) {
      attention::write_bias_gradient(ds, dbias, params_.dbias_is_shared, place);
    }
  }

  OF_DEVICE void epilogue() const {
    const Problem& problem = params_.problem;
    const Gradients& grad = problem.grad;
    if (kSpec.has(Feature::kCenterKeys) && params_.measures_delta) return write_delta();
    if constexpr (kSpec.dv) {
      const float factor = problem.dropout.keep_scale;
      store_rows<kSpec, Products>(grad.dv, problem.value_dim, task_, warp_row_ + tile::lane_row(),
                                  dv_[0], {factor, factor});
    }
    if constexpr (kWantsDs) {
      store_rows<kSpec, Products>(kSpec.dq ? grad.dq : grad.dk, problem.head_dim, task_,
                                  warp_row_ + tile::lane_row(), dqk_[0],
                                  {problem.scale, problem.scale});
    }
  }

  OF_DEVICE void write_delta() const {
    const Gradients& grad = params_.problem.grad;
    const SequenceSpan& span = task_.item.sequence.queries;
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      float delta = tile::quad_sum(measured_[half]);
      const int32_t row = lane_row() + 8 * half;
      if (tile::lane_column() != 0 || row >= span.length) continue;
      const int32_t token = span.start + row;
      if (grad.dlse.present()) {
        delta -= *grad.dlse.at<const float>(span.entry, token, task_.item.head);
      }
      *grad.delta.at<float>(span.entry, token, task_.item.head) = delta;
    }
  }

  const Params& params_;
  const Task& task_;
  int warp_row_;
  float dqk_[1][kWantsDs ? Layout::kQkSlice / 2 : 1] = {};
  float dv_[1][kSpec.dv ? Layout::kVdoSlice / 2 : 1] = {};
  float measured_[2] = {};  // see Params::measures_delta
};

}  // namespace oneflash::blockwise
