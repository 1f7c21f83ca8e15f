#include "plan/layers.h"

#include <bit>

#include "core/dropout.h"
#include "plan/builder.h"

namespace oneflash::plan {
namespace {

template <typename Params>
Plan plan_launch(const Chip& chip, std::string_view family, int64_t blocks, const Params& params) {
  Plan plan{ONEFLASH_BACKEND_SIMT};
  Builder builder(chip, plan);
  builder.launch(builder.helper(family), blocks, params);
  return plan;
}

}  // namespace

Plan make_plan(const Chip& chip, const RotaryProblem& problem) {
  const int32_t copied = problem.out.data == problem.x.data ? 0 : problem.dim - 2 * problem.pairs;
  const int32_t pieces = ceil_div(problem.pairs, 8) + ceil_div(copied, 16);
  const int32_t count = problem.entries * problem.rows * problem.heads * pieces;
  return plan_launch(chip, "rotary", ceil_div(count, DefaultLayout::kThreads),
                     layers::RotaryParams{problem, count, Divisor(pieces), Divisor(problem.heads),
                                          Divisor(problem.rows)});
}

Plan make_plan(const Chip& chip, const CrossEntropyProblem& problem) {
  return plan_launch(chip, problem.dlogits.present() ? "cross_entropy_gradient" : "cross_entropy",
                     problem.rows, problem);
}

Plan make_plan(const Chip& chip, const NormProblem& problem) {
  using layers::NormParams;
  const uint32_t least = ceil_div(problem.columns, NormParams::kLaneColumns);
  const auto lanes =
      static_cast<int32_t>(least <= 32 ? std::bit_ceil(least) : round_up(least, 32U));
  const int32_t block_rows = NormParams::kThreads / lanes;
  const bool backward = problem.dweight.present();
  const int32_t at_once =
      backward ? problem.partials : min_of(problem.rows, 2 * chip.multiprocessors() * block_rows);
  const Dropout dropout{problem.rng_state, dropout_threshold(problem.dropout),
                        1 / (1 - problem.dropout)};
  return plan_launch(chip, backward ? "layer_norm_gradient" : "layer_norm",
                     ceil_div(at_once, block_rows), NormParams{problem, dropout, lanes, at_once});
}

}  // namespace oneflash::plan
