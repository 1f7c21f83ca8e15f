// The host side of the back end without tensor cores, which takes every call as it comes.
#include "plan/backends.h"
#include "plan/blockwise.h"
#include "plan/shared_steps.h"

namespace oneflash::plan {
namespace {

Request request_for(const Problem& problem, Job job) {
  Request request = Request::of(problem.is_backward() ? "simt_backward" : "simt_forward",
                                DType::kF32, problem, job);
  // dbias has a kernel of its own.
  request.features = (request.features | Features{Feature::kAnyLayout}) -
                     Features{Feature::kDbias, Feature::kExactDbias};
  return request;
}

// The one that covers `columns` in the fewest slices.
const Kernel& choose_kernel(const Builder& builder, const Problem& problem, Job job,
                            int32_t columns) {
  const Request request = request_for(problem, job);
  const Kernel* kernel = select(builder.chip(), request, [&](const KernelSpec& spec) {
    return ceil_div(columns, spec.slice);
  });
  return kernel != nullptr ? *kernel : require(builder.chip(), request);
}

std::optional<Refusal> refusal(const Chip& chip, const Problem& problem) {
  return unless_served(chip, request_for(problem, problem.is_backward() ? Job::kDq : Job::kAny));
}

void forward(Builder& builder, const Problem& problem) {
  launch_blockwise(builder, choose_kernel(builder, problem, Job::kAny, problem.value_dim),
                   {.problem = with_mask_in_tiles(builder, problem)});
}

Tensor backward(Builder& builder, const Problem& given) {
  Problem problem = with_mask_in_tiles(builder, given);
  renormalise_huge_rows(builder, problem);
  plan_delta(builder, problem).launch();
  if (problem.center_keys) {
    launch_blockwise(builder, choose_kernel(builder, problem, Job::kDq, 0),
                     {.problem = problem, .measures_delta = true});
  }
  launch_blockwise(builder, choose_kernel(builder, problem, Job::kDq, problem.head_dim),
                   {.problem = problem});
  launch_blockwise(
      builder,
      choose_kernel(builder, problem, Job::kDk, max_of(problem.head_dim, problem.value_dim)),
      {.problem = problem});
  if (problem.grad.dbias.present()) launch_exact_bias_gradient(builder, problem);
  return problem.grad.delta;
}

}  // namespace

const Backend kSimtBackend{
    ONEFLASH_BACKEND_SIMT, "simt", "simt_forward", refusal, forward, backward};

}  // namespace oneflash::plan
