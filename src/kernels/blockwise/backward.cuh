// The backward pass on any engine, as a kernel that owns rows of dq and kernels that own rows of dk
// and dv. Each recomputes the scores that it needs, so the result always repeats. With
// indices, rows of dk and dv belong to no tile, and are scattered.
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
    if (!task.claim<kSpec>(params) ||
        (renormalises(params) && !has_huge_row(params.problem, task))) {
      return;
    }
    Backward(params, task).differentiate();
  }

 private:
  using Products = typename Engine::Products;
  static_assert(kSpec.rows == 16 * kSpec.warps);
  static constexpr bool kByKeys = kSpec.rows_are_keys();
  static constexpr bool kIndexed = Layout::kIndexed;
  static constexpr bool kWantsDs = kSpec.dq || kSpec.dk;
  static constexpr int kScores = kSpec.columns / 2;
  using Probs = typename Products::template Probs<kScores>;

  OF_DEVICE Backward(const Params& params, const Task& task)
      : params_(params), task_(task), warp_row_(16 * warp_index()) {}

  // From the tile's first.
  OF_DEVICE int lane_row() const { return warp_row_ + tile::lane_row(); }

  // The launches of the dq kernel that make something else; see Params.
  OF_DEVICE static bool renormalises(const Params& params) {
    return kIndexed && kSpec.dq && params.row_factors.present();
  }
  OF_DEVICE bool scatters_dbias() const {
    return kIndexed && kSpec.dq && params_.scatters[0].present();
  }
  OF_DEVICE bool measures_delta() const {
    return kSpec.has(Feature::kCenterKeys) && params_.measures_delta;
  }

  OF_DEVICE bool subtracts_mean_key() const {
    return kSpec.has(Feature::kMeanKey) && params_.problem.subtracts_mean_key;
  }

  // Every warp gets the same answer.
  OF_DEVICE static bool has_huge_row(const Problem& problem, const Task& task) {
    bool found = false;
    for (int row = tile::lane(); row < kSpec.rows; row += 32) {
      const GqaPacking::Row own = task.row_at<kSpec>(row);
      const float lse =
          QueryStats::read(problem, task.item.sequence.queries, own.token, own.head).lse;
      found |= attention::is_huge(attention::lse_log2_of(lse));
    }
    return ptx::any(found);
  }

  OF_DEVICE auto stats_reader() const {
    if constexpr (kByKeys) {
      return ColumnStatsReader<kSpec.columns, kIndexed>(
          ptx::shared_memory<typename Layout::Shared>().stats);
    } else {
      return RowStatsReader::of<kSpec>(params_, task_, lane_row());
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
    const auto reach = task_.reach_of<kSpec>(lane_row());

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
        auto place = task_.place_of<kSpec>(problem, lane_row(), block);
        const attention::GradientBlock<kByKeys, decltype(place)> work{
            place, reach, block.mask_state, reader.huge(), measures_delta() || scatters_dbias()};
        const auto kept = attention::softmax_backward<kSpec.features, kWantsDs>(
            scores[0], dp[0], problem, work, reader.stats(), [](int /*i*/) {});
        if (kSpec.dv && kSpec.has(Feature::kDropout) && problem.dropout.active()) {
          kept.fill_others(scores[0], 0.0F);
        }
        if constexpr (kSpec.dq) {
          use_ds(scores[0], dp[0], place);
        }
        set_probs(p[0], scores[0]);
        set_probs(ds[0], dp[0]);
      }
      if constexpr (kSpec.dv) engine.template sum<1>(dv_, p, progress, active);
      if constexpr (kWantsDs) engine.template sum<0>(dqk_, ds, progress, active);
    }
    if constexpr (kSpec.dq) {
      if (renormalises(params_)) return write_row_factors(reader.stats());
    }
    epilogue();
  }

  template <typename Place>
  OF_DEVICE void use_ds(const float (&p)[kScores], const float (&ds)[kScores], const Place& place) {
    const Tensor& dbias = params_.problem.grad.dbias;
    if (renormalises(params_)) {
      attention::add_to_row_sums(measured_, p);
    } else if (measures_delta() || subtracts_mean_key()) {
      attention::add_to_row_sums(measured_, ds);
    } else if constexpr (kIndexed) {
      if (scatters_dbias()) scatter_dbias(ds, place);
    } else if (kSpec.has(Feature::kDbias) && dbias.present() && task_.slice == 0) {
      attention::write_bias_gradient(ds, dbias, params_.dbias_is_shared, place);
    }
  }

  OF_DEVICE void scatter_dbias(const float (&ds)[kScores],
                               const attention::IndexedPlace<false>& place) const {
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const GqaPacking::Row row = task_.row_at<kSpec>(lane_row() + 8 * half);
      if (!row.exists) continue;
      common::ScatterRow(params_.scatters[0], place.batch, row.token, row.head).add([&](auto add) {
        OF_UNROLL
        for (int n = 0; n < kScores / 2; ++n) {
          const int i = tile::index_of(half, n);
          if (place.counts(i)) add(place.key(i), ds[i]);
        }
      });
    }
  }

  template <int kSize>
  OF_DEVICE void write(int which, const Tensor& result, int32_t columns, const float (&sums)[kSize],
                       float factor) const {
    if constexpr (kIndexed && kByKeys) {
      scatter_rows<kSpec, Products>(params_.scatters[which], columns, task_, lane_row(), sums,
                                    factor);
    } else {
      store_rows<kSpec, Products>(result, columns, task_, lane_row(), sums, {factor, factor});
    }
  }

  OF_DEVICE void epilogue() {
    const Problem& problem = params_.problem;
    const Gradients& grad = problem.grad;
    if (measures_delta()) return write_delta();
    if (scatters_dbias()) return;
    if constexpr (kSpec.has(Feature::kMeanKey)) {
      if (subtracts_mean_key()) {
        blockwise::subtract_mean_key<Products>(problem, task_, dqk_[0], measured_,
                                               task_.slice * kSpec.slice);
      }
    }
    if constexpr (kSpec.dv) {
      write(1, grad.dv, problem.value_dim, dv_[0], problem.dropout.keep_scale);
    }
    if constexpr (kWantsDs) {
      write(0, kSpec.dq ? grad.dq : grad.dk, problem.head_dim, dqk_[0], problem.scale);
    }
  }

  // Calls `visit(half, token, head, sum)` in one lane for each of the rows that exist.
  template <typename Visit>
  OF_DEVICE void for_each_measured(Visit visit) const {
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = tile::quad_sum(measured_[half]);
      const GqaPacking::Row row = task_.row_at<kSpec>(lane_row() + 8 * half);
      if (tile::lane_column() != 0 || !row.exists) continue;
      visit(half, task_.item.sequence.queries.start + row.token, row.head, sum);
    }
  }

  OF_DEVICE void write_delta() const {
    const Gradients& grad = params_.problem.grad;
    const int32_t entry = task_.item.sequence.queries.entry;
    for_each_measured([&](int /*half*/, int32_t token, int32_t head, float delta) {
      if (grad.dlse.present()) delta -= *grad.dlse.at<const float>(entry, token, head);
      *grad.delta.at<float>(entry, token, head) = delta;
    });
  }

  OF_DEVICE void write_row_factors(const attention::RowStats& stats) const {
    for_each_measured([&](int half, int32_t token, int32_t head, float sum) {
      *params_.row_factors.at<float>(task_.item.sequence.queries.entry, token, head) =
          attention::row_factor(params_.problem, head, stats.lses[half], sum);
    });
  }

  const Params& params_;
  const Task& task_;
  int warp_row_;
  float dqk_[1][kWantsDs ? Layout::kQkSlice / 2 : 1] = {};
  float dv_[1][kSpec.dv ? Layout::kVdoSlice / 2 : 1] = {};
  float measured_[2] = {};  // of dS, or of P
};

}  // namespace oneflash::blockwise
