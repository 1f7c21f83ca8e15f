#include "plan/blockwise.h"

#include "core/error.h"
#include "plan/select.h"
#include "plan/shared_steps.h"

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

void describe_operands(const KernelSpec& spec, blockwise::Params& params) {
  const Problem& problem = params.problem;
  params.group = Divisor(problem.group);
  const Tensor* tensors[2][2] = {
      {&problem.q, spec.dq || spec.rows_are_keys() ? &problem.grad.dout : &problem.qv},
      {&problem.k, &problem.v}};
  for (int side = 0; side < 2; ++side) {
    params.operands[side][0] = describe_operand(*tensors[side][0], problem.head_dim, spec.dtype);
    params.operands[side][1] = describe_operand(*tensors[side][1], problem.value_dim, spec.dtype);
  }
}

// More items than one grid holds take several launches.
void launch_items(Builder& builder, const Kernel& kernel, int64_t items,
                  blockwise::Params& params) {
  describe_operands(kernel.spec, params);
  const int64_t most = INT32_MAX / params.slices;
  for (int64_t first = 0; first < items; first += most) {
    params.first_item = static_cast<uint32_t>(first);
    builder.launch(kernel, min_of(items - first, most) * params.slices, params);
  }
}

int32_t slices_of(const KernelSpec& spec, const blockwise::Params& params) {
  if (spec.slice == 0 || params.measures_delta) return 1;
  const bool first = spec.dq || spec.dk;
  return ceil_div(
      max_of(first ? params.problem.head_dim : 0, !first || spec.dv ? params.problem.value_dim : 0),
      spec.slice);
}

}  // namespace

void launch_blockwise(Builder& builder, const Kernel& kernel, blockwise::Params params) {
  const KernelSpec& spec = kernel.spec;
  params.schedule = schedule_tiles(builder, params.problem, {spec.rows, spec.rows_are_keys()});
  launch_scheduled(builder, kernel, params);
}

void launch_scheduled(Builder& builder, const Kernel& kernel, blockwise::Params params) {
  const Schedule& schedule = params.schedule;
  if (schedule.most_split_items() == 0) return;
  params.slices = slices_of(kernel.spec, params);
  params.heads = Divisor(schedule.heads);
  params.tiles = Divisor(max_of(static_cast<int32_t>(schedule.slots / params.problem.batch), 1));
  launch_items(builder, kernel, params.schedule.most_split_items(), params);
}

void renormalise_huge_rows(Builder& builder, Problem& problem) {
  if (!problem.bias.present()) return;
  Request request = Request::of("simt_renormalise", DType::kF32, problem);
  request.features = request.features - kDqFeatures;
  const Kernel& kernel = require(builder.chip(), request);
  blockwise::Params params{problem, schedule_tiles(builder, problem, {kernel.spec.rows, false})};
  describe_operands(kernel.spec, params);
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
