// Hopper's kernels with tiles of 64 rows: for wide heads, for forward mode and for fine masks.
#include "kernels/wgmma/layout.h"
#include "plan/backends.h"
#include "plan/blockwise.h"
#include "plan/gqa_split.h"
#include "plan/preparation.h"
#include "plan/scatter.h"
#include "plan/split_kv.h"
#include "plan/staging.h"

namespace oneflash::plan {
namespace {

std::optional<Refusal> offer_wide(const CostModel& model, Contest& contest) {
  const Problem& problem = model.problem();
  if (problem.qv.present() && problem.head_dim > wgmma::kTailColumns) {
    return Refusal{"with qv it takes a head size of at most 64"};
  }
  if (problem.is_backward() && problem.indices.present() &&
      extents_of(problem.keys, problem.kv_heads, 1).vectors() > INT32_MAX) {
    return Refusal{"it counts the rows of dk in 32 bits"};
  }
  Request request =
      Request::of(problem.is_backward() ? "wgmma_wide_backward" : "wgmma_wide_forward",
                  problem.q.dtype, problem, problem.is_backward() ? Job::kDq : Job::kAny);
  if (problem.qv.present()) request.head_dim += wgmma::kMainColumns;
  const Kernel* kernel = select(model.chip(), request);
  if (kernel == nullptr) return Refusal{nullptr, request};
  if (!problem.is_backward() || problem.indices.present()) {
    offer_forward(model, contest, Path::kWgmma, *kernel);
    return std::nullopt;
  }
  const auto kernel_for = [&](Job job) {
    return &require(model.chip(), Request::of(request.family, request.dtype, problem, job));
  };
  offer_gqa_splits(model, contest,
                   {Path::kWgmma, kernel, kernel_for(Job::kDk), kernel_for(Job::kDv)});
  return std::nullopt;
}

std::optional<Refusal> offer(const CostModel& model, Contest& contest) {
  const Problem& problem = model.problem();
  if (model.chip().kernels("wgmma_wide_forward").empty()) return std::nullopt;
  if (problem.qv.present() || max_of(problem.head_dim, problem.value_dim) > wgmma::kHalfColumns) {
    return offer_wide(model, contest);
  }
  if (!problem.has_tangents && (!problem.tile_mask.is_fine || problem.is_backward())) {
    return std::nullopt;
  }
  const Request request = Request::of("wgmma_forward", problem.q.dtype, problem);
  const Kernel* kernel = select(model.chip(), request);
  if (kernel == nullptr) return Refusal{nullptr, request};
  contest.offer({Path::kWgmma, kernel});
  return std::nullopt;
}

void launch_separately(Builder& builder, const Problem& problem, const Choice& choice) {
  const GqaSplit parts(builder, problem, choice);
  blockwise::Params params{.problem = parts.problem(), .gqa_splits = choice.gqa_splits};
  params.schedule = order_tiles(builder.chip(), params.problem, {choice.dk->spec.rows, true});
  Preparation preparation(builder, problem);
  preparation.add(params.schedule, parts);
  preparation.launch();
  launch_blockwise(builder, *choice.kernel, {.problem = problem});
  launch_scheduled(builder, *choice.dk, params);
  launch_scheduled(builder, *choice.dv, params);
  parts.finish();
}

Tensor backward(Builder& builder, const Problem& given, const Choice& choice) {
  Staging staging(builder, given);
  Problem problem = staging.problem();
  plan_delta(builder, problem).launch();
  if (problem.indices.present()) {
    scatter_key_gradients(builder, *choice.kernel, problem);
  } else {
    launch_separately(builder, problem, choice);
  }
  staging.finish();
  return problem.grad.delta;
}

}  // namespace

const Backend kWgmmaBackend{ONEFLASH_BACKEND_SM90, "sm90's tiles of 64 rows",
                            "wgmma_wide_forward",  offer,
                            forward_blockwise,     backward};

}  // namespace oneflash::plan
