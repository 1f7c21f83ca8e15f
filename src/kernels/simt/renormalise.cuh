// Makes the backward right for rows whose bias is huge throughout, such as -1e9 in a padded row.
//
// Such a row's lse = max + log(sum) has rounded to max, so P = exp(S - lse) adds up to the number
// of keys and not to 1. This kernel adds it up, and leaves the factor that the backward's kernels
// then multiply that row's P by. For other rows it only reads their lse.
#pragma once

#include "kernels/simt/attention.cuh"

namespace oneflash::simt {

template <KernelSpec kSpec>
class Renormalise {
 public:
  using Layout = blockwise::PanelLayout<kSpec>;
  using Params = blockwise::Params;

  // Each lane looks at a tile of its own, and the block then works through those with a huge row.
  OF_DEVICE static void run(const Params& params) {
    ptx::pdl_launch_dependents();
    ptx::pdl_wait();
    const uint64_t items = params.schedule.items();
    for (uint64_t first = ptx::block_index(); first < items; first += 32 * ptx::grid_size()) {
      const auto index = [&](int lane) { return first + uint64_t{ptx::grid_size()} * lane; };
      const auto item = [&](int lane) {
        const auto number = static_cast<uint32_t>(index(lane));
        return OF_RARELY(!params.is_dense) ? work_item(params.problem, params.schedule, number)
                                           : blockwise::dense_item(params, kSpec.rows, number);
      };
      const bool found =
          index(tile::lane()) < items && may_have_huge_row(params.problem, item(tile::lane()));
      for (uint32_t due = ballot_of_block(found); due != 0; due &= due - 1) {
        renormalise(params, item(ptx::lowest_set_bit(due)));
      }
    }
  }

 private:
  static constexpr int kScores = kSpec.columns / 2;
  static_assert(kSpec.rows == 16 * kSpec.warps && kSpec.slice == 0);

  OF_DEVICE static int warp_row() { return 16 * blockwise::warp_index(); }

  OF_DEVICE static float lse_log2(const Problem& problem, const WorkItem& item, int32_t row) {
    const SequenceSpan& span = item.sequence.queries;
    const float lse = *problem.lse.at<const float>(
        span.entry, span.start + min_of(row, span.length - 1), item.head);
    return attention::lse_log2_of(row < span.length ? lse : kInfinity);
  }

  // Among the warp's own rows of the tile. Every backward with a bias waits for this, and for the
  // fetching of its instructions, so it only makes a rough test.
  OF_DEVICE static bool may_have_huge_row(const Problem& problem, const WorkItem& item) {
    const SequenceSpan& span = item.sequence.queries;
    const int32_t first = item.row + ptx::thread_index() / 32 * 16;
    const int32_t count = item.has_work(false) ? span.length - first : 0;
    const float* lse = problem.lse.at<const float>(span.entry, span.start + first, item.head);
    float sizes[16];
    OF_UNROLL
    for (int n = 0; n < 16; ++n, lse += problem.lse.row_stride) {
      sizes[n] = n < count ? ptx::abs(*lse) : 0.0F;
    }
    bool found = false;
    OF_UNROLL
    for (const float size : sizes) {
      found |= (size > attention::kHugeScore / 2) & (size != kInfinity);
    }
    return found;
  }

  // The lanes in which any warp has `predicate`.
  OF_DEVICE static uint32_t ballot_of_block(bool predicate) {
    auto* votes = reinterpret_cast<uint32_t*>(ptx::shared_memory<typename Layout::Shared>().tiles);
    const uint32_t own = ptx::ballot(predicate);
    if (tile::lane() == 0) votes[ptx::thread_index() / 32] = own;
    ptx::sync_block();
    uint32_t all = 0;
    for (int warp = 0; warp < kSpec.warps; ++warp) all |= votes[warp];
    ptx::sync_block();
    return all;
  }

  // A quad shares the row. Padding usually has no gradient, and any factor will then do.
  OF_DEVICE static bool has_gradient(const Problem& problem, const WorkItem& item, int32_t row) {
    const SequenceSpan& span = item.sequence.queries;
    const auto is_zero = [&](const Tensor& tensor, int32_t column) {
      const int64_t offset = tensor.offset(span.entry, span.start + row, item.head, column);
      return tile::load_element(tensor, offset) == 0.0F;
    };
    bool found = problem.grad.dlse.present() && !is_zero(problem.grad.dlse, 0);
    for (int32_t column = tile::lane() % 4; column < problem.value_dim; column += 4) {
      found |= !is_zero(problem.grad.dout, column);
    }
    return found;
  }

  OF_DEVICE static void renormalise(const Params& params, const WorkItem& item) {
    const Problem& problem = params.problem;
    const int32_t row = item.row + warp_row() + tile::lane_row();
    attention::RowStats stats{};
    bool wanted = false;
    for (int half = 0; half < 2; ++half) {
      stats.lses[half] = lse_log2(problem, item, row + 8 * half);
      wanted |= attention::is_huge(stats.lses[half]) && has_gradient(problem, item, row + 8 * half);
    }
    float sums[2] = {};
    if (ballot_of_block(wanted) != 0) {
      add_probs(params, blockwise::Task::of<kSpec>(problem, item, 0), stats, ptx::any(wanted),
                sums);
    }
    const SequenceSpan& span = item.sequence.queries;
    for (int half = 0; half < 2; ++half) {
      const float lse = stats.lses[half];
      const float sum = tile::quad_sum(sums[half]);
      if (!attention::is_huge(lse) || tile::lane_column() != 0) continue;
      *params.row_factors.at<float>(span.entry, span.start + row + 8 * half, item.head) =
          attention::row_factor(problem, item.head, lse, sum);
    }
  }

  OF_DEVICE static void add_probs(const Params& params, const blockwise::Task& task,
                                  const attention::RowStats& stats, bool active, float (&sums)[2]) {
    const Problem& problem = params.problem;
    blockwise::Progress<kSpec> progress(problem, task);
    if (!progress.has_next()) return;
    const int32_t row = task.item.row + warp_row() + tile::lane_row();
    Engine<kSpec> engine(params, task, warp_row());
    engine.start(progress.next());
    const auto reach = attention::RowReach::of<false>(task.band, row);
    while (progress.advance(problem, task)) {
      const blockwise::Block& block = progress.current();
      float scores[1][kScores] = {};
      float unused[1][kScores] = {};
      engine.score(scores, unused, progress, active);
      if (!active) continue;
      const attention::GradientBlock<false> work{
          {task.item.batch, block.head, row, block.column, task.band},
          reach,
          block.mask_state,
          true};
      attention::recompute_probs<kSpec.features, false>(scores[0], unused[0], problem, work, stats,
                                                        {}, attention::BiasInPlace{});
      OF_UNROLL
      for (int i = 0; i < kScores; ++i) sums[tile::half_of(i)] += scores[0][i];
    }
    ptx::sync_block();  // the stages are written again
  }
};

}  // namespace oneflash::simt
