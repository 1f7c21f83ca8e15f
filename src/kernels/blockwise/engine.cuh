// An engine feeds operands through shared memory and multiplies them with a back end's `Products`.
// For each block, every thread calls `score` and then `sum` for V or dO and for
// Q or K, as far as the kernel has those results. A warp that is not `active` only helps to load.
//
// `score` gives S and then qv's scores, dP, or in forward mode the tangent of S. There `sum` takes
// two results and two weights: O += P V, and O' += P' V + P V'.
#pragma once

#include <type_traits>

#include "kernels/blockwise/loader.cuh"

namespace oneflash::blockwise {

template <KernelSpec kSpec, typename ProductsType>
class ResidentEngine {
 public:
  using Layout = ResidentLayout<kSpec>;
  using Products = ProductsType;
  static constexpr bool kTakesQv = false;

  OF_DEVICE ResidentEngine(const Params& params, const Task& task, int warp_row)
      : loader_(params, task), slice_(task.slice), warp_row_(warp_row) {}

  OF_DEVICE void start(const Block& block) {
    loader_.template load_rows<typename L::RowsQk>(at(0), 0);
    if (L::kTangents) {
      loader_.template load_rows<typename L::RowsQk>(at(L::RowsQk::kBytes), kTangent);
    }
    if (!L::kForward) loader_.template load_rows<typename L::RowsVdo>(at(L::kRowsVdoAt), 1);
    load<L::kForward ? 0 : 1>(block);
    if constexpr (kStartsWithValues || kRefillsAtOnce) load<1>(block);
  }

  // Each of the columns' operands is loaded while the other is in use.
  template <typename Scores>
  OF_DEVICE void score(Scores& first, Scores& second, const Progress<kSpec>& progress,
                       bool active) {
    settle();
    if (!has_values_ && !kRefillsAtOnce) load<L::kForward ? 1 : 0>(progress.current());
    has_values_ = false;
    if constexpr (!L::kForward) {
      static_assert(!Products::kNeedsAllWarps);
      if (active) {
        Products::template add_scores<typename L::RowsVdo, typename L::ColumnsVdo>(
            second, at(L::kRowsVdoAt), warp_row_, at(L::kColumnsVdoAt));
      }
      settle();
      if (!kSpec.dv && progress.has_next()) load<1>(progress.next());
    }
    if (!active) return;
    const auto add = [&](Scores& scores, int row_copy, int column_copy) {
      Products::template add_scores<typename L::RowsQk, typename L::ColumnsQk>(
          scores, at(row_copy * L::RowsQk::kBytes), warp_row_,
          at(L::kColumnsQkAt + column_copy * L::ColumnsQk::kBytes));
    };
    if constexpr (L::kTangents) {
      Products::begin(first, second);
      add(first, 0, 0);
      add(second, 1, 0);
      add(second, 0, 1);
      Products::finish(first, second);
    } else {
      Products::begin(first);
      add(first, 0, 0);
      Products::finish(first);
    }
    if constexpr (kRefillsAtOnce) refill<0>(progress);
  }

  template <int kWhich, typename Sums, typename Probs>
  OF_DEVICE void sum(Sums& sums, Probs& probs, const Progress<kSpec>& progress, bool active) {
    if (L::kForward || (kWhich == 0 && kSpec.dv)) {
      settle();
      if (progress.has_next() && !kRefillsAtOnce) load<1 - kWhich>(progress.next());
    }
    if (!active) return;
    using Values = Columns<kWhich>;
    Products::begin(sums, probs);
    if constexpr (L::kTangents) {
      Products::template add_sum<Values>(sums[0], 0, probs[0], columns_at(kWhich));
      Products::template add_sum<Values>(sums[1], 0, probs[1], columns_at(kWhich));
      Products::template add_sum<Values>(sums[1], 0, probs[0], columns_at(kWhich) + Values::kBytes);
    } else {
      Products::template add_sum<Values>(sums, 0, probs, columns_at(kWhich));
    }
    Products::finish(sums, probs);
    if constexpr (kRefillsAtOnce) refill<1>(progress);
  }

 private:
  using L = Layout;
  static_assert(kSpec.dk == kSpec.dv);
  // A short sequence has too little work to hide a second trip to memory behind.
  static constexpr bool kStartsWithValues = L::kForward && kSpec.is_dense();
  // A warp that is alone, and so always active, needs no barrier for that. Both operands are then
  // under way nearly all the time, as listed keys need.
  static constexpr bool kRefillsAtOnce = L::kForward && L::kIndexed && kSpec.warps == 1;
  template <int kWhich>
  using Columns = std::conditional_t<kWhich == 0, typename L::ColumnsQk, typename L::ColumnsVdo>;

  OF_DEVICE static unsigned char* at(int offset) {
    return ptx::shared_memory<typename L::Shared>().tiles + offset;
  }
  OF_DEVICE static unsigned char* columns_at(int which) {
    return at(which == 0 ? L::kColumnsQkAt : L::kColumnsVdoAt);
  }

  // Completes the loads, and frees the buffer that was last in use.
  OF_DEVICE static void settle() {
    ptx::copy_wait<kRefillsAtOnce ? 1 : 0>();
    Products::publish();
    ptx::sync_block();
  }

  template <int kWhich>
  OF_DEVICE void refill(const Progress<kSpec>& progress) const {
    ptx::sync_warp();
    progress.has_next() ? load<kWhich>(progress.next()) : ptx::copy_commit();
  }

  template <int kWhich>
  OF_DEVICE void load(const Block& block) const {
    loader_.template load_columns<Columns<kWhich>>(columns_at(kWhich), kWhich, block,
                                                   kWhich * slice_ * kSpec.slice);
    if constexpr (L::kTangents) {
      loader_.template load_columns<Columns<kWhich>>(columns_at(kWhich) + Columns<kWhich>::kBytes,
                                                     kWhich + kTangent, block);
    }
    ptx::copy_commit();
  }

  Loader<kSpec> loader_;
  int slice_;
  int warp_row_;
  bool has_values_ = kStartsWithValues;
};

// A block takes a series of steps, each loaded during the one before. For the scores, a step holds
// one panel of the rows' operand and of the columns'; for a sum, two panels of the columns'.
template <KernelSpec kSpec, typename ProductsType>
class PanelEngine {
 public:
  using Layout = PanelLayout<kSpec>;
  using Products = ProductsType;
  static constexpr bool kTakesQv = true;

  OF_DEVICE PanelEngine(const Params& params, const Task& task, int warp_row)
      : loader_(params, task),
        slice_(task.slice),
        warp_row_(warp_row),
        qk_steps_(panels_of(params.operands[kQuerySide][0])),
        score_steps_(L::kTangents ? 3 * qk_steps_
                                  : qk_steps_ + (kSpec.dv && !kSpec.dk
                                                     ? 0
                                                     : panels_of(params.operands[kQuerySide][1]))) {
  }

  OF_DEVICE void start(const Block& block) { load(block); }

  template <typename Scores>
  OF_DEVICE void score(Scores& first, Scores& second, const Progress<kSpec>& progress,
                       bool active) {
    using Rows = tile::SwizzledTile<kSpec.rows, tile::kPanelWidth>;
    OF_NO_UNROLL
    for (int step = 0; step < score_steps_; ++step) {
      const unsigned char* rows = take_step(progress);
      const unsigned char* columns = rows + Rows::kBytes;
      if (!active) continue;
      if (step < qk_steps_) {
        Products::template add_scores<Rows, Panel>(first, rows, warp_row_, columns);
      } else {
        Products::template add_scores<Rows, Panel>(second, rows, warp_row_, columns);
      }
    }
  }

  template <int kWhich, typename Sums, typename Probs>
  OF_DEVICE void sum(Sums& sums, const Probs& probs, const Progress<kSpec>& progress, bool active) {
    using Pair = tile::SwizzledTile<Panel::kRows, 2 * tile::kPanelWidth>;
    OF_UNROLL
    for (int step = 0; step < (L::kTangents ? 2 : 1) * kSumSteps; ++step) {
      const unsigned char* columns = take_step(progress);
      if (!active) continue;
      const int first = 2 * (step % kSumSteps) * kPanelColumns;
      if constexpr (!L::kTangents) {
        Products::template add_sum<Pair>(sums, first, probs, columns);
      } else if (step < kSumSteps) {
        Products::template add_sum<Pair>(sums[0], first, probs[0], columns);
        Products::template add_sum<Pair>(sums[1], first, probs[1], columns);
      } else {
        Products::template add_sum<Pair>(sums[1], first, probs[0], columns);
      }
    }
  }

 private:
  using L = Layout;
  using Panel = typename L::Panel;
  static constexpr int kPanelColumns = tile::kPanelWidth / L::kElementBytes;
  static constexpr int kSumSteps = kSpec.slice / (2 * kPanelColumns);
  static constexpr int kVdoSumSteps = L::kTangents              ? 2 * kSumSteps
                                      : L::kForward || kSpec.dv ? kSumSteps
                                                                : 0;
  static constexpr int kQkSumSteps = kSpec.dq || kSpec.dk ? kSumSteps : 0;

  OF_DEVICE static int panels_of(const Operand& operand) {
    return ceil_div(operand.columns, kPanelColumns);
  }

  OF_DEVICE unsigned char* stage() const {
    return ptx::shared_memory<typename L::Shared>().tiles + stage_offset_;
  }

  // Waits for the step that was loading, starts on the one after it, and returns the former's
  // stage.
  OF_DEVICE const unsigned char* take_step(const Progress<kSpec>& progress) {
    ptx::copy_wait<0>();
    ptx::sync_block();
    const unsigned char* loaded = stage();
    stage_offset_ = L::kStageBytes - stage_offset_;
    const bool last = ++step_ == score_steps_ + kVdoSumSteps + kQkSumSteps;
    if (last) step_ = 0;
    if (!last || progress.has_next()) load(last ? progress.next() : progress.current());
    return loaded;
  }

  // The operands of the step that is to load, and its first column.
  struct Step {
    int rows;
    int columns;
    int column;
  };

  OF_DEVICE Step step_of_scores() const {
    if constexpr (L::kTangents) {  // Q K^T, Q' K^T and Q K'^T
      const int product = step_ / qk_steps_;
      return {product % 2 * kTangent, product / 2 * kTangent, step_ % qk_steps_ * kPanelColumns};
    }
    const int which = step_ >= qk_steps_ ? 1 : 0;
    return {which, which, (step_ - which * qk_steps_) * kPanelColumns};
  }

  OF_DEVICE Step step_of_sums() const {
    const int step = step_ - score_steps_;
    const int skipped = L::kTangents ? kSumSteps : kVdoSumSteps;
    const bool is_first = step < skipped;
    return {0,
            is_first       ? 1
            : L::kTangents ? 1 + kTangent
                           : 0,
            slice_ * kSpec.slice + (step - (is_first ? 0 : skipped)) * 2 * kPanelColumns};
  }

  OF_DEVICE void load(const Block& block) const {
    const bool scoring = step_ < score_steps_;
    const Step step = scoring ? step_of_scores() : step_of_sums();
    unsigned char* target = stage();
    OF_NO_UNROLL
    for (int panel = 0; scoring && panel < L::kRowPanels; ++panel, target += Panel::kBytes) {
      loader_.template load_rows<Panel>(target, step.rows, panel * Panel::kRows, step.column);
    }
    OF_NO_UNROLL
    for (int panel = 0; panel < (scoring ? 1 : 2); ++panel, target += Panel::kBytes) {
      loader_.template load_columns<Panel>(target, step.columns, block,
                                           step.column + panel * kPanelColumns);
    }
    ptx::copy_commit();
  }

  Loader<kSpec> loader_;
  int slice_;
  int warp_row_;
  int qk_steps_;
  int score_steps_;
  int step_ = 0;  // the one that is loading
  int stage_offset_ = 0;
};

}  // namespace oneflash::blockwise
