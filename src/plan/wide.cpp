#include "plan/wide.h"

#include "kernels/wgmma/layout.h"

namespace oneflash::plan {
namespace {

// The operands of S become a main part and a tail. With qv, that is the main part and q the tail.
void set_tails_apart(blockwise::Params& params) {
  const Problem& problem = params.problem;
  params.values_are_in_keys = problem.qv.present() || (problem.values_are_in_keys() &&
                                                       problem.value_dim <= wgmma::kMainColumns);
  for (auto& side : params.operands) {
    blockwise::Operand& tail = side[blockwise::kTail];
    tail = side[0];
    if (problem.qv.present()) {
      side[0] = side[1];
    } else if (tail.columns > wgmma::kMainColumns) {
      tail.tensor.data = tail.tensor.at<uint16_t>(0, 0, 0, wgmma::kMainColumns);
      tail.columns -= wgmma::kMainColumns;
    }
  }
}

// Whether the producers may load without looking at the columns.
void compare_columns(const KernelSpec& spec, blockwise::Params& params) {
  const auto& side =
      params.operands[spec.rows_are_keys() ? blockwise::kQuerySide : blockwise::kKeySide];
  const Tensor& main = side[0].tensor;
  const blockwise::Operand& tail = side[blockwise::kTail];
  Tensor moved = tail.tensor;
  moved.data = main.data;
  params.has_whole_columns = min_of(side[0].columns, side[1].columns) >= wgmma::kMainColumns &&
                             (spec.head_dim == wgmma::kMainColumns ||
                              (tail.columns == wgmma::kTailColumns && moved == main));
}

}  // namespace

void launch_wide(Builder& builder, const Kernel& kernel, int64_t items, blockwise::Params& params) {
  set_tails_apart(params);
  compare_columns(kernel.spec, params);
  // With slots of their own for V, the producers have no time to spare: d512 lost 2 to 8%.
  params.prefetches = params.values_are_in_keys;
  params.items = static_cast<uint32_t>(items);
  const auto blocks = min_of<int64_t>(items, builder.chip().multiprocessors());
  if (blocks < items && params.schedule.counter == nullptr) {
    params.schedule.counter = builder.allocate<uint32_t>(1);
    builder.zero_words(params.schedule.counter, 1);
  }
  builder.launch(kernel, blocks, params, Dependency::kPdl);
}

}  // namespace oneflash::plan
