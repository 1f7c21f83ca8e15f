// The host side of the mma.sync back end: which kernels serve a call, and their launches.
#include "kernels/mma/layout.h"
#include "plan/backends.h"
#include "plan/bias_gradient.h"
#include "plan/blockwise.h"
#include "plan/staging.h"

namespace oneflash::plan {
namespace {

// FP8 values are widened on their way into shared memory.
DType product_type(const Problem& problem) {
  return problem.q.dtype == DType::kE4M3 ? DType::kBF16 : problem.q.dtype;
}

// With resident operands where they fit, and otherwise in panels.
Request request_for(const Chip& chip, const Problem& problem, Job job) {
  const bool forward = !problem.is_backward();
  Request request =
      Request::of(forward ? "mma_forward" : "mma_backward", product_type(problem), problem, job);
  if (request.features.has(Feature::kExactDbias)) {  // that has a kernel of its own
    request.features = request.features - Features{Feature::kDbias, Feature::kExactDbias};
  }
  if (select(chip, request) == nullptr) {
    request.family = forward ? "mma_wide_forward" : "mma_wide_backward";
  }
  return request;
}

const Kernel& kernel_for(const Chip& chip, const Problem& problem, Job job) {
  return require(chip, request_for(chip, problem, job));
}

std::optional<Refusal> refusal(const Chip& chip, const Problem& problem) {
  return unless_served(chip,
                       request_for(chip, problem, problem.is_backward() ? Job::kDq : Job::kAny));
}

void forward(Builder& builder, const Problem& problem) {
  Staging staging(builder, problem);
  launch_blockwise(builder, kernel_for(builder.chip(), staging.problem(), Job::kAny),
                   {.problem = with_mask_in_tiles(builder, staging.problem())});
  staging.finish();
}

// All three gradients from one kernel, with dq summed in no fixed order.
void run_fused(Builder& builder, const Kernel& kernel, const Problem& problem) {
  const auto layout = mma::QuerySums::of(problem.queries, kernel.spec);
  auto* sums = builder.allocate<float>(layout.size(problem.heads));
  builder.zero_words(sums, layout.size(problem.heads));
  launch_blockwise(builder, kernel, {.problem = problem, .dq_sums = sums});
  builder.launch(
      builder.helper("mma_finish", kernel.spec.dtype),
      builder.strided_grid(layout.token_groups * problem.heads, DefaultLayout::kThreads / 32),
      mma::FinishParams{problem, layout, sums});
  schedule_tiles(builder, problem, {kernel.spec.rows, false});  // fills the rows of no sequence
}

// dq, and dbias if it is wanted.
void run_dq(Builder& builder, const Kernel& kernel, Problem problem) {
  if (features_of(problem).has(Feature::kExactDbias)) {
    launch_exact_bias_gradient(builder, problem);
    problem.grad.dbias = {};
  }
  const BiasGradient dbias(builder, problem);
  launch_blockwise(builder, kernel,
                   {.problem = problem, .dbias_is_shared = problem.dbias_is_shared()});
  dbias.finish();
}

Tensor backward(Builder& builder, const Problem& given) {
  Staging staging(builder, given);
  Problem problem = with_mask_in_tiles(builder, staging.problem());
  renormalise_huge_rows(builder, problem);
  plan_delta(builder, problem).launch();
  const Chip& chip = builder.chip();
  if (problem.center_keys) {
    launch_blockwise(builder, kernel_for(chip, problem, Job::kDq),
                     {.problem = problem, .measures_delta = true});
    problem.center_keys = false;
  }
  const auto fused_for = [&](Job job) {
    return select(chip, Request::of("mma_fused", product_type(problem), problem, job));
  };
  if (const Kernel* fused = fused_for(Job::kAllGradients)) {
    run_fused(builder, *fused, problem);
  } else {
    run_dq(builder, kernel_for(chip, problem, Job::kDq), problem);
    const Kernel* both = fused_for(Job::kDk);  // without sums to add to, it leaves dq out
    launch_blockwise(builder, both != nullptr ? *both : kernel_for(chip, problem, Job::kDk),
                     {.problem = problem});
    if (both == nullptr) {
      launch_blockwise(builder, kernel_for(chip, problem, Job::kDv), {.problem = problem});
    }
  }
  staging.finish();
  return problem.grad.delta;
}

}  // namespace

const Backend kMmaBackend{ONEFLASH_BACKEND_MMA, "mma", "mma_forward", refusal, forward, backward};

}  // namespace oneflash::plan
