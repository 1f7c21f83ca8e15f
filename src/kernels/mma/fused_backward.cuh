// The backward pass in one kernel: five products for each block, where separate kernels for dq and
// for dk and dv need seven. A thread block owns rows of dk and dv, and adds to dq with atomics.
// With `owns_dq` its tile has all of the keys, and it stores dq as it stands.
//
// P and dS pass through shared memory. That lets every product deal its result out to the warps in
// squarish pieces, which need the fewest reads of shared memory for each mma.
#pragma once

#include "kernels/attention/mean_key.cuh"
#include "kernels/blockwise/loader.cuh"
#include "kernels/blockwise/stats.cuh"
#include "kernels/mma/layout.h"
#include "kernels/mma/operands.cuh"

namespace oneflash::mma {

// A warp's piece of a kRows x kColumns result: `kWarpRows` adjacent rows, and its share of columns.
template <int kWarps, int kRows, int kColumns, int kWarpRows>
struct WarpTile {
  static constexpr int kFragments = kWarpRows / 16;
  static constexpr int kColumnWarps = kWarps / (kRows / kWarpRows);
  static constexpr int kParts = kColumns / 16 / kColumnWarps;
  static_assert(kParts * 16 * kColumnWarps == kColumns);

  float values[kFragments][8 * kParts] = {};

  OF_DEVICE static int first_row(int warp) { return warp / kColumnWarps * kWarpRows; }
  OF_DEVICE static int column_warp(int warp) { return warp % kColumnWarps; }
};

template <KernelSpec kSpec>
class FusedBackward {
 public:
  using Layout = FusedLayout<kSpec>;
  using Params = blockwise::Params;

  OF_DEVICE static void run(const Params& params) {
    blockwise::Task task;
    if (!task.claim<kSpec>(params)) return;
    if constexpr (kSpec.lean) {
      const blockwise::Task& copy = task.copied_to(ptx::shared_memory<typename L::Shared>().task);
      ptx::sync_block();
      FusedBackward(params, copy).differentiate();
    } else {
      FusedBackward(params, task).differentiate();
    }
  }

 private:
  using L = Layout;
  using Block = blockwise::Block;
  static constexpr DType kType = kSpec.dtype;
  static constexpr int kWarps = kSpec.warps;
  static constexpr bool kLoadsEarly = kSpec.stages == 2 && kSpec.head_dim <= 64;
  static constexpr int kStripsOfP = kSpec.columns / 16;

  // A mask's bits need 32 adjacent columns in a warp. The other results take every n-th strip
  // of 16.
  static constexpr int kScoreRows = kSpec.rows * kSpec.columns >= kWarps * 32 * 32 ? 32 : 16;
  using Scores = WarpTile<kWarps, kSpec.rows, kSpec.columns, kScoreRows>;
  using Dk = WarpTile<kWarps, kSpec.rows, kSpec.head_dim, 32>;
  using Dv = WarpTile<kWarps, kSpec.rows, kSpec.value_dim, 32>;
  static constexpr int kDqRows = kSpec.columns * kSpec.head_dim >= kWarps * 32 * 32 ? 32 : 16;
  using Dq = WarpTile<kWarps, kSpec.columns, kSpec.head_dim, kDqRows>;

  OF_DEVICE FusedBackward(const Params& params, const blockwise::Task& task)
      : params_(params),
        task_(task),
        loader_(params, task),
        stats_(ptx::shared_memory<typename L::Shared>().stats),
        warp_(blockwise::warp_index()) {}

  OF_DEVICE static unsigned char* at(int offset) {
    return ptx::shared_memory<typename L::Shared>().tiles + offset;
  }

  OF_DEVICE void differentiate() {
    const Problem& problem = params_.problem;
    blockwise::Progress<kSpec> progress(problem, task_);
    int stage = L::kStagesAt;
    const TileReader<typename L::Keys, Role::kA> keys(at(0), Scores::first_row(warp_));
    PartlyKeptReader<typename L::Values, L::kKeptSteps> values(at(L::kValuesAt),
                                                               Scores::first_row(warp_));
    if (progress.has_next()) {
      loader_.template load_rows<typename L::Keys>(at(0), 0);
      loader_.template load_rows<typename L::Values>(at(L::kValuesAt), 1);
      load_mean_key();
      load_queries(progress.next(), stage);
      if constexpr (L::kKeptSteps != 0) {
        static_assert(Scores::kFragments == 1);
        ptx::copy_wait<0>();
        ptx::sync_block();
        values.keep();
      }
    }
    attention::RowReach reach[Scores::kFragments];
    OF_UNROLL
    for (int fragment = 0; fragment < Scores::kFragments; ++fragment) {
      reach[fragment] = reach_of(fragment);
    }

    while (progress.advance(problem, task_)) {
      const unsigned char* queries = at(stage);
      const unsigned char* douts = queries + L::Queries::kBytes;
      stats_.publish();
      ptx::copy_wait<0>();
      ptx::sync_block();
      // Loading the last block twice saves a branch, so that the addresses are worked out while
      // the tensor cores run. Narrow heads need the time that an earlier start gives.
      const Block ahead = progress.has_next() ? progress.next() : progress.current();
      if constexpr (kSpec.stages == 2) stage = 2 * L::kStagesAt + L::kStageBytes - stage;
      if (kLoadsEarly && progress.has_next()) load_queries(progress.next(), stage);
      Scores scores;
      multiply_rows<typename L::Queries>(scores, keys, queries);
      if constexpr (kSpec.stages == 2 && !kLoadsEarly) load_queries(ahead, stage);
      Scores dp;
      multiply_rows<typename L::Douts>(dp, values, douts);
      softmax_step(progress.current(), reach, scores, dp);
      // A branch here would keep the softmax from overlapping the next two GEMMs.
      ptx::sync_block();
      const bool has_mean_key = sees_mean_key();
      gemm_accumulate<typename L::Douts>(dv_, 0, douts);
      gemm_accumulate<typename L::Queries>(dk_, kStripsOfP, queries);
      if constexpr (kSpec.stages == 1) {
        ptx::sync_block();
        load_queries(ahead, stage);
      }
      if (kSpec.owns_dq || params_.dq_sums != nullptr) add_to_dq(progress.current(), has_mean_key);
    }
    ptx::copy_wait<0>();
    const WorkItem& item = task_.item;
    store(problem.grad.dv, item.sequence.keys, item.row, item.head, problem.value_dim, dv_,
          problem.dropout.keep_scale);
    store(problem.grad.dk, item.sequence.keys, item.row, item.head, problem.head_dim, dk_,
          problem.scale);
  }

  // Zeros where there is none. Every thread copies a piece, since after a branch on the thread
  // ptxas gives up uniform registers.
  OF_DEVICE void load_mean_key() const {
    const Problem& problem = params_.problem;
    const int column = 8 * ptx::thread_index() % kSpec.head_dim;
    const bool exists = problem.subtracts_mean_key && column < problem.head_dim;
    ptx::copy_async(
        ptx::shared_address(at(L::kMeanKeyAt + 2 * column)),
        exists ? attention::mean_key_of(problem, task_.item.batch, task_.item.head) + column
               : problem.k.data,
        exists);
  }

  OF_DEVICE static bool sees_mean_key() {
    const auto [words] = *reinterpret_cast<const tile::Words4*>(
        at(L::kMeanKeyAt + 16 * (ptx::fresh_lane() % (kSpec.head_dim / 8))));
    return ptx::any((words[0] | words[1] | words[2] | words[3]) != 0);
  }

  OF_DEVICE void load_queries(const Block& block, int stage) {
    loader_.template load_columns<typename L::Queries>(at(stage), 0, block);
    loader_.template load_columns<typename L::Douts>(at(stage + L::Queries::kBytes), 1, block);
    ptx::copy_commit();
    if (warp_ < ceil_div(kSpec.columns, 32)) stats_.fetch(params_.problem, task_, block);
  }

  // From the tile's first.
  OF_DEVICE int score_row(int fragment) const {
    return Scores::first_row(warp_) + 16 * fragment + blockwise::lane_of<kSpec>() / 4;
  }

  // Keys past the end see nothing here, since their weights could overflow into dq.
  OF_DEVICE attention::RowReach reach_of(int fragment) const {
    const int32_t key = task_.item.row + score_row(fragment);
    auto reach = attention::RowReach::of<true>(task_.band, key);
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (key + 8 * half >= task_.band.keys) reach.columns[half].begin = task_.band.queries;
    }
    return reach;
  }

  OF_DEVICE int score_column() const { return Scores::column_warp(warp_) * Scores::kParts * 16; }

  template <typename Columns>
  OF_DEVICE void multiply_rows(Scores& result, const auto& rows,
                               const unsigned char* columns) const {
    multiply<kType, Columns::kRowSteps, Scores::kParts>(
        result.values, rows, TileReader<Columns, Role::kB>(columns, score_column()));
  }

  // Leaves the block's P and dS in shared memory.
  OF_DEVICE void softmax_step(const Block& block,
                              const attention::RowReach (&reach)[Scores::kFragments],
                              Scores& scores, Scores& dp) const {
    const Problem& problem = params_.problem;
    const int column = score_column();
    const bool huge = stats_.huge();
    OF_UNROLL
    for (int fragment = 0; fragment < Scores::kFragments; ++fragment) {
      const attention::GradientBlock<true> work{
          {task_.item.batch, block.head, task_.item.row + score_row(fragment),
           block.column + column, task_.band},
          reach[fragment],
          block.mask_state,
          huge,
          false};
      auto& p = scores.values[fragment];
      const auto kept = attention::softmax_backward<kSpec.features, true>(
          p, dp.values[fragment], problem, work, stats_.stats(column), [](int /*i*/) {});
      if (kSpec.has(Feature::kDropout) && problem.dropout.active()) kept.fill_others(p, 0.0F);
      store_probs(p, fragment, column);
      store_probs(dp.values[fragment], fragment, kSpec.columns + column);
    }
  }

  template <int kSize>
  OF_DEVICE void store_probs(const float (&probs)[kSize], int fragment, int column) const {
    static_assert(4 * kSize <= tile::kPanelWidth);
    const uint32_t lane_offset = L::Probs::offset(score_row(0), 2 * (column + tile::lane_column()));
    OF_UNROLL
    for (int i = 0; i < kSize; i += 2) {
      const int row = 16 * fragment + 8 * tile::half_of(i);
      *reinterpret_cast<uint32_t*>(at(L::kProbsAt + row * tile::kPanelWidth) +
                                   (lane_offset ^ 2 * tile::column_of(i))) =
          tile::pack_pair<kType>(probs[i], probs[i + 1]);
    }
  }

  // sums += P or dS, whichever starts at `strip`, times `operand`.
  template <typename Operand, typename Sums>
  OF_DEVICE void gemm_accumulate(Sums& sums, int strip, const unsigned char* operand) const {
    multiply<kType, kStripsOfP, Sums::kParts>(
        sums.values,
        TileReader<typename L::Probs, Role::kA>(at(L::kProbsAt), Sums::first_row(warp_), strip),
        TileReader<Operand, Role::kTransposedB, Sums::kColumnWarps>(operand, 0,
                                                                    Sums::column_warp(warp_)));
  }

  // dS (K - mean); see core/mean_key.h.
  OF_DEVICE void gemm_dq(Dq& dq, bool has_mean_key) const {
    const TileReader<typename L::Probs, Role::kTransposedA> ds(
        at(L::kProbsAt), 0, kStripsOfP + Dq::first_row(warp_) / 16);
    const TileReader<typename L::Keys, Role::kTransposedB, Dq::kColumnWarps> keys(
        at(0), 0, Dq::column_warp(warp_));
    if (!OF_RARELY(has_mean_key)) {
      return multiply<kType, kSpec.rows / 16, Dq::kParts>(dq.values, ds, keys);
    }
    const auto* mean = reinterpret_cast<const uint16_t*>(at(L::kMeanKeyAt));
    ShiftedReader<kType, decltype(keys), Dq::kParts> centered{keys};
    OF_UNROLL
    for (int i = 0; i < 2 * Dq::kParts; ++i) {
      const uint32_t own = mean[16 * (i / 2 * Dq::kColumnWarps + Dq::column_warp(warp_)) +
                                i % 2 * 8 + ptx::fresh_lane() / 4];
      centered.shifts[i / 2][i % 2] = (own ^ 0x8000U) * 0x10001U;
    }
    multiply<kType, kSpec.rows / 16, Dq::kParts>(dq.values, ds, centered);
  }

  OF_DEVICE void add_to_dq(const Block& block, bool has_mean_key) const {
    const Problem& problem = params_.problem;
    Dq dq;
    gemm_dq(dq, has_mean_key);

    const SequenceSpan& span = task_.item.sequence.queries;
    if constexpr (kSpec.owns_dq) {
      return store(problem.grad.dq, span, block.column, block.head, problem.head_dim, dq,
                   problem.scale);
    }
    const QuerySums layout = QuerySums::of(problem.queries, kSpec);
    const int32_t query = block.column + Dq::first_row(warp_) + tile::lane_row();
    const int first_column = 16 * Dq::column_warp(warp_);
    float* sums = params_.dq_sums + layout.offset(block.head, span, query) +
                  first_column / 4 * QuerySums::kLine + ptx::thread_index() % 4;
    OF_UNROLL
    for (int row = 0; row < 2 * Dq::kFragments; ++row, sums += 8 * layout.columns) {
      if (query + 8 * row >= span.length) continue;
      OF_UNROLL
      for (int group = 0; group < 2 * Dq::kParts; ++group) {
        const int column = group / 2 * 16 * Dq::kColumnWarps + group % 2 * 8;
        const float* pair = dq.values[row / 2] + 4 * group + row % 2 * 2;
        ptx::add_to_global(sums + column / 4 * QuerySums::kLine, pair[0]);
        ptx::add_to_global(sums + (column / 4 + 1) * QuerySums::kLine, pair[1]);
      }
    }
  }

  template <typename Sums>
  OF_DEVICE void store(const Tensor& tensor, const SequenceSpan& span, int32_t first_row,
                       int32_t head, int32_t columns, const Sums& sums, float factor) const {
    OF_UNROLL
    for (int row = 0; row < 2 * Sums::kFragments; ++row) {
      const int32_t token = first_row + Sums::first_row(warp_) + 8 * row + tile::lane_row();
      auto* target = tensor.at<uint16_t>(span.entry, span.start + token, head);
      OF_UNROLL
      for (int part = 0; part < Sums::kParts; ++part) {
        const int column = 16 * (part * Sums::kColumnWarps + Sums::column_warp(warp_));
        float strip[8];
        OF_UNROLL
        for (int i = 0; i < 8; ++i) strip[i] = sums.values[row / 2][8 * part + i];
        tile::store_row<kType>(target + column, token < span.length, columns - column, strip,
                               row % 2, factor);
      }
    }
  }

  const Params& params_;
  const blockwise::Task& task_;
  blockwise::Loader<kSpec> loader_;
  blockwise::ColumnStatsReader<kSpec.columns> stats_;
  int warp_;
  Dk dk_;
  Dv dv_;
};

}  // namespace oneflash::mma
