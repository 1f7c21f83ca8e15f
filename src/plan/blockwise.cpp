#include "plan/blockwise.h"

#include "core/error.h"
#include "plan/preparation.h"
#include "plan/select.h"
#include "plan/split_kv.h"
#include "plan/staging.h"
#include "plan/wide.h"

namespace oneflash::plan {
namespace {

using blockwise::Route;

blockwise::Operand describe_operand(const Tensor& tensor, int32_t columns, DType tile_type) {
  if (!tensor.present()) return {};
  Route route = Route::kGather;
  if (is_aligned(tensor, columns)) {
    if (tensor.dtype == tile_type) route = Route::kCopy;
    if (2 * bytes_of(tensor.dtype) == bytes_of(tile_type)) route = Route::kWiden;
  }
  return {tensor, columns, route};
}

void describe_operands(const Kernel& kernel, blockwise::Params& params) {
  const KernelSpec& spec = kernel.spec;
  const Problem& problem = params.problem;
  params.group = Divisor(problem.group);
  const Gradients& grad = problem.grad;
  const Tensor none{};
  const Tensor* tensors[2][4] = {
      {&problem.q, spec.dq || spec.rows_are_keys() ? &grad.dout : &problem.qv, &grad.dq, &none},
      {&problem.k, &problem.v, &grad.dk, &grad.dv}};
  for (int side = 0; side < 2; ++side) {
    for (int which = 0; which < (problem.has_tangents ? 4 : 2); ++which) {
      params.operands[side][which] = describe_operand(
          *tensors[side][which], which % 2 == 0 ? problem.head_dim : problem.value_dim, spec.dtype);
    }
  }
}

void describe_dense_items(blockwise::Params& params) {
  const Schedule& schedule = params.schedule;
  params.is_dense = !has_index_arrays(params.problem) && schedule.most_items() <= INT32_MAX;
  params.heads = Divisor(schedule.heads);
  params.tiles =
      Divisor(max_of(static_cast<int32_t>(schedule.slots / max_of(params.problem.batch, 1)), 1));
}

// More items than one grid holds take several launches.
void launch_items(Builder& builder, const Kernel& kernel, int64_t items,
                  blockwise::Params& params) {
  describe_operands(kernel, params);
  if (is_wide(kernel)) return launch_wide(builder, kernel, items, params);
  const int64_t most = INT32_MAX / params.slices;
  for (int64_t first = 0; first < items; first += most) {
    params.first_item = static_cast<uint32_t>(first);
    builder.launch(kernel, min_of(items - first, most) * params.slices, params);
  }
}

int32_t slices_of(const KernelSpec& spec, const blockwise::Params& params) {
  const bool makes_other = params.measures_delta || params.row_factors.present() ||
                           (spec.dq && params.scatters[0].present());
  if (spec.slice == 0 || makes_other) return 1;
  const bool first = spec.dq || spec.dk;
  return ceil_div(
      max_of(first ? params.problem.head_dim : 0, !first || spec.dv ? params.problem.value_dim : 0),
      spec.slice);
}

// See Task::claim_query.
void launch_by_queries(Builder& builder, const Kernel& kernel, blockwise::Params& params) {
  const Problem& problem = params.problem;
  const KernelSpec& spec = kernel.spec;
  params.list_tiles =
      ceil_div(spec.rows_are_keys() ? problem.index_count : problem.group, spec.rows);
  const double items =
      1.0 * problem.queries.entries * problem.queries.rows * problem.kv_heads * params.list_tiles;
  if (items > kMaxWorkItems) {
    fail(ONEFLASH_UNSUPPORTED, "with ", Argument{"indices"}, " the call has ", items,
         " tiles, but a GPU call takes at most ", kMaxWorkItems, ": split the queries");
  }
  if (!spec.rows_are_keys()) fill_unused_rows(builder, problem);
  params.slices = slices_of(spec, params);
  if (problem.batch != 0) launch_items(builder, kernel, static_cast<int64_t>(items), params);
}

}  // namespace

void forward_blockwise(Builder& builder, const Problem& given, const Choice& choice) {
  const Kernel& kernel = *choice.kernel;
  Staging staging(builder, given);
  blockwise::Params params{kernel.spec.has(Feature::kBlockMask)
                               ? with_mask_in_quarters(builder, staging.problem())
                               : staging.problem()};
  if (given.indices.present()) {
    launch_by_queries(builder, kernel, params);
  } else {
    params.schedule = forward_schedule(builder, params.problem, choice);
    Preparation preparation(builder, params.problem);
    if (is_wide(kernel) && has_index_arrays(given)) {
      preparation.give_counters({&params.schedule});
    }
    preparation.add(params.schedule, CostModel(builder.chip(), given).split_costs(choice));
    preparation.launch();
    launch_scheduled(builder, kernel, params);
    combine_splits(builder, params.problem, choice, params.schedule);
  }
  staging.finish();
}

void launch_blockwise(Builder& builder, const Kernel& kernel, blockwise::Params params) {
  const KernelSpec& spec = kernel.spec;
  if (params.problem.indices.present()) return launch_by_queries(builder, kernel, params);
  params.schedule = schedule_tiles(builder, params.problem, {spec.rows, spec.rows_are_keys()});
  launch_scheduled(builder, kernel, params);
}

void launch_scheduled(Builder& builder, const Kernel& kernel, blockwise::Params params) {
  const Schedule& schedule = params.schedule;
  if (schedule.most_split_items() == 0) return;
  params.slices = slices_of(kernel.spec, params);
  describe_dense_items(params);
  launch_items(builder, kernel, params.schedule.most_split_items(), params);
}

void renormalise_huge_rows(Builder& builder, Problem& problem) {
  if (!problem.bias.present()) return;
  Request request = Request::of("simt_renormalise", DType::kF32, problem);
  request.features = request.features - kDqFeatures;
  const Kernel& kernel = require(builder.chip(), request);
  blockwise::Params params{problem, schedule_tiles(builder, problem, {kernel.spec.rows, false})};
  describe_operands(kernel, params);
  describe_dense_items(params);
  problem.grad.row_factors = params.row_factors = allocate_statistic(builder, problem);
  builder.launch(
      kernel, min_of<int64_t>(params.schedule.most_items(), 2 * builder.chip().multiprocessors()),
      params, Dependency::kPdl);
}

void launch_exact_bias_gradient(Builder& builder, const Problem& problem) {
  const Kernel& kernel =
      require(builder.chip(), Request::of("simt_bias_gradient", DType::kF32, problem, Job::kDq));
  const auto [batch, heads, queries, keys] = problem.grad.dbias_shape;
  const int64_t pieces = int64_t{batch} * heads * ceil_div(queries, kernel.spec.rows) *
                         ceil_div(keys, kernel.spec.columns);
  if (pieces > kMaxWorkItems) {
    fail(ONEFLASH_UNSUPPORTED, "dbias has ", pieces,
         " pieces of 64 x 64, but a GPU call takes at most ", kMaxWorkItems, ": split the batch");
  }
  blockwise::Params params{.problem = problem, .slices = 1};
  launch_items(builder, kernel, pieces, params);
}

}  // namespace oneflash::plan
