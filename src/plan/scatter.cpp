#include "plan/scatter.h"

#include <bit>

#include "core/error.h"
#include "plan/blockwise.h"
#include "plan/preparation.h"
#include "plan/wide.h"

namespace oneflash::plan {
namespace {

Tensor allocate_zeros(Builder& builder, DType dtype, const Extents& extents) {
  const Tensor tensor = allocate_tensor(builder, dtype, extents);
  builder.zero_words(tensor.data, extents.vectors() * extents.columns * (bytes_of(dtype) / 4));
  return tensor;
}

// `terms` is the most that one element can get.
void check_room(const Problem& problem, double terms) {
  if (!problem.deterministic || terms <= common::Scatter::kMostTerms) return;
  fail(ONEFLASH_UNSUPPORTED, "with ", Argument{"indices"}, " a gradient could be a sum of ", terms,
       " terms, but a deterministic call on a GPU takes at most ", common::Scatter::kMostTerms,
       ": split the queries");
}

void scatter_bias_gradient(Builder& builder, const Kernel& kernel, const Problem& problem) {
  const auto [batch, heads, queries, keys] = problem.grad.dbias_shape;
  check_room(problem, 1.0 * problem.index_count * (batch == 1 ? problem.batch : 1) *
                          (heads == 1 ? problem.heads : 1) *
                          (queries == 1 ? problem.queries.longest : 1));
  const ScatteredSums dbias(builder, problem.grad.dbias, {batch, queries, heads, keys},
                            problem.deterministic);
  if (problem.deterministic) {
    launch_blockwise(builder, kernel, {.problem = problem, .scatters = {dbias.scatter(true)}});
  }
  launch_blockwise(builder, kernel, {.problem = problem, .scatters = {dbias.scatter()}});
  dbias.finish();
}

// Where the sums of a key head outgrow L2, and the kernel takes a list in several parts.
Problem with_sorted_lists(Builder& builder, const KernelSpec& spec, const Problem& problem) {
  constexpr int32_t kBuckets = DefaultLayout::kThreads;
  const int32_t keys = problem.keys.longest;
  const int32_t keys_at_once = spec.rows_are_keys() ? spec.rows : spec.columns;
  if (problem.deterministic || problem.num_splits == 1 || problem.index_count <= keys_at_once ||
      2 * int64_t{keys} <= rows_that_fit_l2(builder.chip(), problem)) {
    return problem;
  }
  const Tensor& lists = problem.indices;
  const Extents extents = extents_of(problem.queries, lists.head_stride != 0 ? problem.kv_heads : 1,
                                     problem.index_count);
  Problem sorted = problem;
  sorted.indices = allocate_tensor(builder, DType::kI32, extents);
  const auto shift =
      static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(keys - 1) / kBuckets));
  builder.launch(builder.helper("sort_lists"), builder.strided_grid(extents.vectors(), 1),
                 common::SortListsParams{lists, sorted.indices, extents, shift});
  return sorted;
}

}  // namespace

ScatteredSums::ScatteredSums(Builder& builder, const Tensor& gradient, const Extents& extents,
                             bool in_fixed_point, int32_t interleaved_columns)
    : builder_(builder), params_{{}, gradient, extents, interleaved_columns != 0} {
  Extents shape = extents;
  shape.columns = max_of(extents.columns, interleaved_columns);
  params_.scatter.sums = allocate_zeros(builder, in_fixed_point ? DType::kI64 : DType::kF32, shape);
  shape.columns = 1;
  if (in_fixed_point) params_.scatter.largest = allocate_zeros(builder, DType::kF32, shape);
}

void ScatteredSums::finish() const {
  builder_.launch(builder_.helper("round_sums"),
                  builder_.strided_grid(params_.extents.vectors(), DefaultLayout::kThreads / 32),
                  params_);
}

void scatter_key_gradients(Builder& builder, const Kernel& kernel, const Problem& given) {
  check_room(given, 1.0 * given.index_count * given.queries.longest);
  const Problem problem = with_sorted_lists(builder, kernel.spec, given);
  const auto sums_of = [&](const Tensor& gradient, int32_t columns, int32_t padded) {
    return ScatteredSums(builder, gradient, extents_of(problem.keys, problem.kv_heads, columns),
                         problem.deterministic, is_wide(kernel) ? padded : 0);
  };
  const ScatteredSums dk = sums_of(problem.grad.dk, problem.head_dim, kernel.spec.head_dim);
  if (is_wide(kernel) && problem.may_sum_dk_dv && problem.value_dim <= problem.head_dim) {
    launch_blockwise(builder, kernel, {.problem = problem, .scatters = {dk.scatter()}});
    dk.finish();
    copy_tensor(builder, {}, problem.grad.dv,
                extents_of(problem.keys, problem.kv_heads, problem.value_dim), 0);
    return fill_unused_rows(builder, problem, true);
  }
  const ScatteredSums dv = sums_of(problem.grad.dv, problem.value_dim, kernel.spec.value_dim);
  for (const bool measures : {true, false}) {
    if (measures && !problem.deterministic) continue;
    launch_blockwise(
        builder, kernel,
        {.problem = problem, .scatters = {dk.scatter(measures), dv.scatter(measures)}});
  }
  dk.finish();
  dv.finish();
  fill_unused_rows(builder, problem, true);
}

Tensor backward_with_indices(Builder& builder, Problem problem, const Choice& choice) {
  const Kernel& dq = *choice.kernel;
  plan_delta(builder, problem).launch();
  if (problem.bias.present()) {
    const Tensor factors = allocate_statistic(builder, problem);
    launch_blockwise(builder, dq, {.problem = problem, .row_factors = factors});
    problem.grad.row_factors = factors;
  }
  if (problem.center_keys) {
    launch_blockwise(builder, dq, {.problem = problem, .measures_delta = true});
  }
  launch_blockwise(builder, dq, {.problem = problem});
  if (problem.grad.dbias.present()) scatter_bias_gradient(builder, dq, problem);
  scatter_key_gradients(builder, *choice.dk, problem);
  return problem.grad.delta;
}

}  // namespace oneflash::plan
