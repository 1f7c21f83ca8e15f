#include "plan/planner.h"

#include <array>

#include "core/error.h"
#include "plan/backends.h"
#include "plan/shared_steps.h"

namespace oneflash::plan {
namespace {

// Best first.
const std::array kBackends{&kDecodeBackend, &kSm90Backend, &kMmaBackend, &kSimtBackend};

const Backend& choose_backend(const Chip& chip, const Problem& problem, oneflash_backend forced) {
  const auto allowed = [&](const Backend& backend) {
    return forced == ONEFLASH_BACKEND_AUTO || forced == backend.id;
  };
  for (const Backend* backend : kBackends) {
    if (allowed(*backend) && !backend->refusal(chip, problem)) return *backend;
  }
  std::string reasons;
  for (const Backend* backend : kBackends) {
    if (!allowed(*backend)) continue;
    const Refusal refusal = *backend->refusal(chip, problem);
    reasons +=
        concat("; not ", backend->name, ", because ",
               refusal.limit != nullptr ? refusal.limit : explain_refusal(chip, refusal.request));
  }
  fail(ONEFLASH_UNSUPPORTED,
       forced == ONEFLASH_BACKEND_AUTO ? "no back end can" : "the forced back end cannot",
       " serve this call on ", chip.name(), reasons);
}

// For the kernels that give a warp to each vector.
template <typename Params>
Plan plan_by_vectors(const Chip& chip, std::string_view family, int64_t vectors,
                     const Params& params) {
  Plan plan{ONEFLASH_BACKEND_SIMT};
  Builder builder(chip, plan);
  builder.launch(builder.helper(family),
                 builder.strided_grid(vectors, DefaultLayout::kThreads / 32), params);
  return plan;
}

}  // namespace

Plan make_plan(const Chip& chip, const Problem& problem, oneflash_backend forced) {
  const Backend& backend = choose_backend(chip, problem, forced);
  Plan plan{backend.id};
  Builder builder(chip, plan);
  if (!problem.is_backward()) {
    backend.forward(builder,
                    &backend == &kDecodeBackend ? problem : append_to_cache(builder, problem));
    return plan;
  }
  const Tensor delta = backend.backward(builder, problem);
  if (problem.grad.dsinks.present()) {
    Problem finished = problem;
    finished.grad.delta = delta;
    builder.launch(builder.helper("sink_gradient"), problem.heads, finished);
  }
  return plan;
}

Plan make_plan(const Chip& chip, const MergeProblem& problem) {
  return plan_by_vectors(chip, "merge", problem.rows * problem.heads, problem);
}

Plan make_plan(const Chip& chip, const DropoutMaskProblem& problem) {
  return plan_by_vectors(chip, "dropout_mask",
                         int64_t{problem.batch} * problem.heads * problem.queries, problem);
}

oneflash_backend best_backend(const Chip& chip) {
  for (const Backend* backend : kBackends) {
    if (!chip.kernels(backend->family).empty() && backend != &kDecodeBackend) return backend->id;
  }
  return ONEFLASH_BACKEND_AUTO;
}

}  // namespace oneflash::plan
