// The host side of the back end without tensor cores, which takes every call as it comes.
#include "plan/backends.h"
#include "plan/blockwise.h"
#include "plan/scatter.h"

namespace oneflash::plan {
namespace {

Request request_for(const Problem& problem, Job job) {
  const char* forward = problem.finds_max_scores ? "simt_max_scores" : "simt_forward";
  Request request =
      Request::of(problem.is_backward() ? "simt_backward" : forward, DType::kF32, problem, job);
  // dbias has a kernel of its own.
  request.features = (request.features | Features{Feature::kAnyLayout}) -
                     Features{Feature::kDbias, Feature::kExactDbias};
  return request;
}

// The one that covers `columns` in the fewest slices, or null.
const Kernel* choose_kernel(const Chip& chip, const Problem& problem, Job job, int32_t columns) {
  const auto slices = [&](const Kernel& kernel) {
    return kernel.spec.slice == 0 ? 1 : ceil_div(columns, kernel.spec.slice);
  };
  const Kernel* best = nullptr;
  for_each_candidate(chip, request_for(problem, job), [&](const Kernel& kernel) {
    if (best == nullptr || slices(kernel) < slices(*best)) best = &kernel;
  });
  return best;
}

// It never beats tensor cores.
std::optional<Refusal> offer(const CostModel& model, Contest& contest) {
  if (contest.count() > (contest.has_offer(Path::kSimtDecode) ? 1 : 0)) return std::nullopt;
  const Problem& problem = model.problem();
  const bool backward = problem.is_backward();
  const Job job = backward ? Job::kDq : Job::kAny;
  Choice choice{Path::kSimt, choose_kernel(model.chip(), problem, job,
                                           backward ? problem.head_dim : problem.value_dim)};
  if (choice.kernel == nullptr) return Refusal{nullptr, request_for(problem, job)};
  if (backward) {
    choice.dk =
        choose_kernel(model.chip(), problem, Job::kDk, max_of(problem.head_dim, problem.value_dim));
    if (choice.dk == nullptr) return Refusal{nullptr, request_for(problem, Job::kDk)};
  }
  contest.offer(choice);
  return std::nullopt;
}

void forward(Builder& builder, const Problem& problem, const Choice& choice) {
  launch_blockwise(builder, *choice.kernel, {.problem = with_mask_in_tiles(builder, problem)});
}

Tensor backward(Builder& builder, const Problem& given, const Choice& choice) {
  if (given.indices.present()) return backward_with_indices(builder, given, choice);
  Problem problem = with_mask_in_tiles(builder, given);
  renormalise_huge_rows(builder, problem);
  plan_delta(builder, problem).launch();
  if (problem.center_keys) {
    launch_blockwise(builder, *choose_kernel(builder.chip(), problem, Job::kDq, 0),
                     {.problem = problem, .measures_delta = true});
  }
  launch_blockwise(builder, *choice.kernel, {.problem = problem});
  launch_blockwise(builder, *choice.dk, {.problem = problem});
  if (problem.grad.dbias.present()) launch_exact_bias_gradient(builder, problem);
  return problem.grad.delta;
}

}  // namespace

const Backend kSimtBackend{ONEFLASH_BACKEND_SIMT, "simt", "simt_forward", offer, forward, backward};

}  // namespace oneflash::plan
