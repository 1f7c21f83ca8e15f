// The host side of the mma.sync back end: which kernels serve a call, and their launches.
#include "kernels/mma/layout.h"
#include "plan/backends.h"
#include "plan/bias_gradient.h"
#include "plan/blockwise.h"
#include "plan/preparation.h"
#include "plan/scatter.h"
#include "plan/split_kv.h"
#include "plan/staging.h"

namespace oneflash::plan {
namespace {

// FP8 values are widened on their way into shared memory.
DType product_type(const Problem& problem) {
  return problem.q.dtype == DType::kE4M3 ? DType::kBF16 : problem.q.dtype;
}

// With resident operands where they fit, and otherwise in panels.
Request request_for(const Chip& chip, const Problem& problem, Job job) {
  if (problem.finds_max_scores) {
    return Request::of("mma_max_scores", product_type(problem), problem);
  }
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

void offer_short(const CostModel& model, Contest& contest) {
  constexpr int32_t kLongestShort = 512;
  const Problem& problem = model.problem();
  const bool backward = problem.is_backward();
  if (model.sequence().keys > kLongestShort || problem.num_splits == 1) return;
  const Request request =
      Request::of(backward ? "mma_short_backward" : "mma_short_forward", problem.q.dtype, problem);
  for_each_candidate(model.chip(), request, [&](const Kernel& kernel) {
    const bool one_launch = model.tiles_of(kernel).count <= INT32_MAX;
    if (one_launch && (!backward || problem.keys.longest <= kernel.spec.rows)) {
      contest.offer({Path::kMma, &kernel});
    }
  });
}

// The first candidate that gives each of a multiprocessor's four schedulers two warps, so that
// one's softmax can run beside the other's products. Failing that the first, or null.
const Kernel* select_by_occupancy(const Chip& chip, const Request& request) {
  const auto fills = [&](const Kernel& kernel) {
    return chip.resident_blocks(kernel) * kernel.spec.warps >= 8;
  };
  const Kernel* chosen = nullptr;
  for_each_candidate(chip, request, [&](const Kernel& kernel) {
    if (chosen == nullptr || (fills(kernel) && !fills(*chosen))) chosen = &kernel;
  });
  return chosen;
}

std::optional<Refusal> offer_forwards(const CostModel& model, Contest& contest) {
  Request request = request_for(model.chip(), model.problem(), Job::kAny);
  const Kernel* usual = select_by_occupancy(model.chip(), request);
  if (usual == nullptr) return Refusal{nullptr, request};
  offer_forward(model, contest, Path::kMma, *usual);
  // The kernel that can split has code for every option, which the cost model does not see.
  constexpr double kEnoughRounds = 4;
  if (!has_index_arrays(model.problem()) && model.sequence().queries >= usual->spec.rows &&
      model.tiles_of(*usual).count >= kEnoughRounds * model.slots_of(*usual)) {
    return std::nullopt;
  }
  request.split_kv = true;
  const Kernel* splitting = select(model.chip(), request);
  if (splitting != nullptr && splitting != usual) {
    offer_forward(model, contest, Path::kMma, *splitting);
  }
  return std::nullopt;
}

std::optional<Refusal> offer_backwards(const CostModel& model, Contest& contest) {
  const Chip& chip = model.chip();
  const Problem& problem = model.problem();
  if (auto refused = unless_served(chip, request_for(chip, problem, Job::kDq))) return refused;
  if (problem.indices.present()) {
    contest.offer(
        {Path::kMma, &kernel_for(chip, problem, Job::kDq), &kernel_for(chip, problem, Job::kDk)});
    return std::nullopt;
  }
  const auto fused_for = [&](Job job) {
    Request request = Request::of("mma_fused", product_type(problem), problem, job);
    request.features =
        request.features - Features{Feature::kCenterKeys};  // that has its own launch
    return select(chip, request);
  };
  if (const Kernel* fused = fused_for(Job::kAllGradients)) {
    contest.offer({Path::kMma, fused});
    return std::nullopt;
  }
  const Kernel* both = fused_for(Job::kDk);  // without sums to add to, it leaves dq out
  contest.offer({Path::kMma, &kernel_for(chip, problem, Job::kDq),
                 both != nullptr ? both : &kernel_for(chip, problem, Job::kDk),
                 both != nullptr ? nullptr : &kernel_for(chip, problem, Job::kDv)});
  return std::nullopt;
}

// Where Hopper's kernels serve a call, only the short ones can beat them.
std::optional<Refusal> offer(const CostModel& model, Contest& contest) {
  std::optional<Refusal> refused;
  if (!contest.has_offer(Path::kSm90) && !contest.has_offer(Path::kWgmma)) {
    refused = (model.problem().is_backward() ? offer_backwards : offer_forwards)(model, contest);
  }
  if (!refused) offer_short(model, contest);
  return refused;
}

Problem with_tiles_for(Builder& builder, const Problem& problem, const Choice& choice) {
  return choice.kernel->spec.has(Feature::kBlockMask) ? with_mask_in_quarters(builder, problem)
                                                      : problem;
}

// All three gradients from one kernel, whose one tile has all of a sequence's keys.
void run_short(Builder& builder, const Kernel& kernel, const Problem& problem) {
  const Band band = typical_sequence(problem);
  const bool visits_all = !has_index_arrays(problem) && !problem.tile_mask.tiles.present() &&
                          problem.keys.longest > 0 &&
                          band.seen_by_any<true>({0, band.keys}).size() == band.queries;
  if (!visits_all) {
    copy_tensor(builder, {}, problem.grad.dq,
                extents_of(problem.queries, problem.heads, problem.head_dim), 0);
  }
  launch_blockwise(builder, kernel, {.problem = problem});
  fill_unused_rows(builder, problem);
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

Tensor backward(Builder& builder, const Problem& given, const Choice& choice) {
  Staging staging(builder, given);
  if (given.indices.present()) {
    const Tensor delta = backward_with_indices(builder, staging.problem(), choice);
    staging.finish();
    return delta;
  }
  Problem problem = with_tiles_for(builder, staging.problem(), choice);
  renormalise_huge_rows(builder, problem);
  plan_delta(builder, problem).launch();
  if (problem.center_keys) {
    launch_blockwise(builder, kernel_for(builder.chip(), problem, Job::kDq),
                     {.problem = problem, .measures_delta = true});
  }
  if (choice.kernel->spec.owns_dq) {
    run_short(builder, *choice.kernel, problem);
  } else if (choice.dk == nullptr) {
    run_fused(builder, *choice.kernel, problem);
  } else {
    run_dq(builder, *choice.kernel, problem);
    launch_blockwise(builder, *choice.dk, {.problem = problem});
    if (choice.dv != nullptr) launch_blockwise(builder, *choice.dv, {.problem = problem});
  }
  staging.finish();
  return problem.grad.delta;
}

}  // namespace

const Backend kMmaBackend{ONEFLASH_BACKEND_MMA, "mma",   "mma_forward", offer,
                          forward_blockwise,    backward};

}  // namespace oneflash::plan
