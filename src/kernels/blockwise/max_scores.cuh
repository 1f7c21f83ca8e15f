// Each row's largest score, in the place of its lse. The forward's running max cannot give it,
// since that is only near the true one.
#pragma once

#include "kernels/blockwise/engine.cuh"
#include "kernels/blockwise/scales.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec, typename Products>
struct MaxScores {
  using Layout = PanelLayout<kSpec>;
  using Params = blockwise::Params;

  OF_DEVICE static void run(const Params& params) {
    Task task;
    if (!task.claim<kSpec>(params)) return;
    const int warp_row = 16 * warp_index();
    const int32_t row = warp_row + tile::lane_row();
    float tops[2] = {-kInfinity, -kInfinity};
    walk(params, task, warp_row, row, tops);
    const SequenceSpan& span = task.item.sequence.queries;
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      float top = max_or_nan(tops[half], ptx::shuffle_xor(tops[half], 1));
      top = max_or_nan(top, ptx::shuffle_xor(top, 2));
      const GqaPacking::Row own = task.row_at<kSpec>(row + 8 * half);
      if (tile::lane_column() != 0 || !own.exists) continue;
      *params.problem.lse.at<float>(span.entry, span.start + own.token, own.head) = top;
    }
  }

 private:
  static constexpr int kScores = kSpec.columns / 2;
  static_assert(kSpec.rows == 16 * kSpec.warps && kSpec.slice == 0);

  OF_DEVICE static void walk(const Params& params, const Task& task, int warp_row, int32_t row,
                             float (&tops)[2]) {
    const Problem& problem = params.problem;
    PanelEngine<kSpec, Products> engine(params, task, warp_row);
    Progress<kSpec> progress(problem, task);
    if (progress.has_next()) engine.start(progress.next());
    const bool has_qv = problem.qv.present();
    const float scale = score_scale<kSpec>(problem, task, has_qv);
    const Range seen = task.seen_by<kSpec>(warp_row, 16);
    const auto reach = task.reach_of<kSpec>(row);
    while (progress.advance(problem, task)) {
      const Block& block = progress.current();
      const bool active = progress.touches(seen);
      float scores[1][kScores] = {};
      float qv_scores[1][kScores] = {};
      engine.score(scores, qv_scores, progress, active);
      if (!active) continue;
      if (has_qv) add_qv<kSpec>(scores[0], qv_scores[0], problem, task);
      const auto place = task.place_of<kSpec>(problem, row, block);
      const float due = attention::apply_score_mods<kSpec.features>(
          scores[0], problem, scale, place, attention::BiasInPlace{}, [](int, float) {});
      attention::scale_scores(scores[0], due / kLog2E);
      attention::hide_unseen<true>(scores[0], reach, problem.tile_mask, block.mask_state, place);
      OF_UNROLL
      for (int i = 0; i < kScores; ++i) {
        tops[tile::half_of(i)] = max_or_nan(tops[tile::half_of(i)], scores[0][i]);
      }
    }
  }
};

}  // namespace oneflash::blockwise
