// An engine feeds operands through shared memory and multiplies them with a back end's `Products`.
// For each block, every thread calls `score` and then `sum` for V or dO and for
// Q or K, as far as the kernel has those results. A warp that is not `active` only helps to load.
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
    if (!L::kForward) loader_.template load_rows<typename L::RowsVdo>(at(L::kRowsVdoAt), 1);
    load<L::kForward ? 0 : 1>(block);
    if constexpr (kStartsWithValues) load<1>(block);
  }

  // Each of the columns' operands is loaded while the other is in use.
  template <typename Scores>
  OF_DEVICE void score(Scores& first, Scores& second, const Progress<kSpec>& progress,
                       bool active) {
    settle();
    if (!has_values_) load<L::kForward ? 1 : 0>(progress.current());
    has_values_ = false;
    if constexpr (!L::kForward) {
      if (active) {
        Products::template add_scores<typename L::RowsVdo, typename L::ColumnsVdo>(
            second, at(L::kRowsVdoAt), warp_row_, at(L::kColumnsVdoAt));
      }
      settle();
      if (!kSpec.dv && progress.has_next()) load<1>(progress.next());
    }
    if (active) {
      Products::template add_scores<typename L::RowsQk, typename L::ColumnsQk>(
          first, at(0), warp_row_, at(L::kColumnsQkAt));
    }
  }

  template <int kWhich, typename Sums, typename Probs>
  OF_DEVICE void sum(Sums& sums, const Probs& probs, const Progress<kSpec>& progress, bool active) {
    if (L::kForward || (kWhich == 0 && kSpec.dv)) {
      settle();
      if (progress.has_next()) load<1 - kWhich>(progress.next());
    }
    if (active) Products::template add_sum<Columns<kWhich>>(sums, 0, probs, columns_at(kWhich));
  }

 private:
  using L = Layout;
  static_assert(kSpec.dk == kSpec.dv);
  // A short sequence has too little work to hide a second trip to memory behind.
  static constexpr bool kStartsWithValues = L::kForward && kSpec.is_dense();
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
    ptx::copy_wait<0>();
    ptx::sync_block();
  }

  template <int kWhich>
  OF_DEVICE void load(const Block& block) const {
    loader_.template load_columns<Columns<kWhich>>(columns_at(kWhich), kWhich, block,
                                                   kWhich * slice_ * kSpec.slice);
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
        score_steps_(qk_steps_ +
                     (kSpec.dv && !kSpec.dk ? 0 : panels_of(params.operands[kQuerySide][1]))) {}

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
    for (int step = 0; step < kSumSteps; ++step) {
      const unsigned char* columns = take_step(progress);
      if (active) {
        Products::template add_sum<Pair>(sums, 2 * step * kPanelColumns, probs, columns);
      }
    }
  }

 private:
  using L = Layout;
  using Panel = typename L::Panel;
  static constexpr int kPanelColumns = tile::kPanelWidth / L::kElementBytes;
  static constexpr int kSumSteps = kSpec.slice / (2 * kPanelColumns);
  static constexpr int kVdoSumSteps = L::kForward || kSpec.dv ? kSumSteps : 0;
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

  OF_DEVICE void load(const Block& block) const {
    const int sum_step = step_ - score_steps_;
    const bool scoring = sum_step < 0;
    const int which = (scoring ? step_ >= qk_steps_ : sum_step < kVdoSumSteps) ? 1 : 0;
    int column = (step_ - which * qk_steps_) * kPanelColumns;
    unsigned char* target = stage();
    if (scoring) {
      OF_NO_UNROLL
      for (int panel = 0; panel < L::kRowPanels; ++panel, target += Panel::kBytes) {
        loader_.template load_rows<Panel>(target, which, panel * Panel::kRows, column);
      }
    } else {
      column = slice_ * kSpec.slice + (sum_step - (1 - which) * kVdoSumSteps) * 2 * kPanelColumns;
    }
    OF_NO_UNROLL
    for (int panel = 0; panel < (scoring ? 1 : 2); ++panel, target += Panel::kBytes) {
      loader_.template load_columns<Panel>(target, which, block, column + panel * kPanelColumns);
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
