// The gradient of the bias, summed in a fixed order. A thread block owns a 64 x 64 piece of dbias,
// and visits every block of scores that the bias's broadcasting maps to it.
#pragma once

#include "kernels/simt/attention.cuh"

namespace oneflash::simt {

template <KernelSpec kSpec>
class BiasGradient {
 public:
  using Layout = blockwise::PanelLayout<kSpec>;
  using Params = blockwise::Params;

  OF_DEVICE static void run(const Params& params) {
    const Problem& problem = params.problem;
    const int32_t* shape = problem.grad.dbias_shape;
    uint32_t rest = params.first_item + ptx::block_index();
    // The piece's place on each axis, and the range of the problem that adds into it.
    const auto cover = [&](int axis, int32_t step, int32_t extent, int32_t& place) {
      const auto pieces = static_cast<uint32_t>(ceil_div(shape[axis], step));
      place = static_cast<int32_t>(rest % pieces) * step;
      rest /= pieces;
      return shape[axis] == 1 ? Range{0, extent} : Range{place, min_of(place + step, extent)};
    };
    int32_t place[4];
    const Range keys = cover(3, kSide, problem.keys.longest, place[3]);
    const Range queries = cover(2, kSide, problem.queries.longest, place[2]);
    const Range heads = cover(1, 1, problem.heads, place[1]);
    const Range batches = cover(0, 1, problem.batch, place[0]);

    float sums[kScores] = {};
    for (int32_t batch = batches.begin; batch < batches.end; ++batch) {
      const Sequence sequence = locate(problem, batch);
      if (!sequence.valid()) continue;
      const int32_t last_row = min_of(queries.end, sequence.queries.length);
      for (int32_t head = heads.begin; head < heads.end; ++head) {
        for (int32_t row = queries.begin; row < last_row; row += kSide) {
          auto task = blockwise::Task::of<kSpec>(problem, {batch, head, row, sequence}, 0);
          task.seen = {max_of(task.seen.begin, keys.begin), min_of(task.seen.end, keys.end)};
          add_task(params, task, sums);
        }
      }
    }
    write_piece(problem.grad, place, sums);
  }

 private:
  static constexpr int kSide = 64;
  static constexpr int kScores = kSide / 2;
  static_assert(kSpec.rows == kSide && kSpec.warps == 4 && kSpec.dq && kSpec.slice == 0);

  OF_DEVICE static void add_task(const Params& params, const blockwise::Task& task,
                                 float (&sums)[kScores]) {
    const Problem& problem = params.problem;
    blockwise::Progress<kSpec> progress(problem, task);
    if (!progress.has_next()) return;
    const int warp_row = 16 * blockwise::warp_index();
    const int32_t row = task.item.row + warp_row + tile::lane_row();
    Engine<kSpec> engine(params, task, warp_row);
    engine.start(progress.next());
    const auto reader = blockwise::RowStatsReader::of<kSpec>(params, task, row - task.item.row);
    const auto reach = attention::RowReach::of<false>(task.band, row);
    while (progress.advance(problem, task)) {
      const blockwise::Block& block = progress.current();
      float scores[1][kScores] = {};
      float ds[1][kScores] = {};
      engine.score(scores, ds, progress, true);
      // The bias is added after the softcap, so its gradient lacks the cap's slope.
      const attention::GradientBlock<false> work{
          {task.item.batch, block.head, row, block.column, task.band},
          reach,
          block.mask_state,
          reader.huge(),
          true};
      attention::softmax_backward<kSpec.features, true>(scores[0], ds[0], problem, work,
                                                        reader.stats(), [&](int i) {
                                                          sums[i] += ds[0][i];
                                                          sums[i + 1] += ds[0][i + 1];
                                                        });
    }
    ptx::sync_block();  // the stages are written again
  }

  // Folds the rows or columns that dbias has only one of.
  OF_DEVICE static void write_piece(const Gradients& grad, const int32_t (&place)[4],
                                    const float (&sums)[kScores]) {
    auto* piece = reinterpret_cast<float*>(ptx::shared_memory<typename Layout::Shared>().tiles);
    const int lane_row = ptx::thread_index() / 32 * 16 + tile::lane_row();
    OF_UNROLL
    for (int i = 0; i < kScores; ++i) {
      piece[(lane_row + 8 * tile::half_of(i)) * kSide + tile::lane_column() + tile::column_of(i)] =
          sums[i];
    }
    ptx::sync_block();
    const int32_t* shape = grad.dbias_shape;
    const int folded_rows = shape[2] == 1 ? kSide : 1;
    const int folded_columns = shape[3] == 1 ? kSide : 1;
    for (int index = ptx::thread_index(); index < kSide * kSide; index += Layout::kThreads) {
      const int32_t query = place[2] + index / kSide;
      const int32_t key = place[3] + index % kSide;
      if (query >= shape[2] || key >= shape[3]) continue;
      float sum = 0.0F;
      for (int row = 0; row < folded_rows; ++row) {
        for (int column = 0; column < folded_columns; ++column) {
          sum += piece[index + row * kSide + column];
        }
      }
      tile::store_element(grad.dbias, grad.dbias.offset(place[0], query, place[1], key), sum);
    }
  }
};

}  // namespace oneflash::simt
