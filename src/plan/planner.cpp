#include "plan/planner.h"

#include <array>

#include "core/error.h"
#include "plan/backends.h"
#include "plan/preparation.h"
#include "plan/shared_steps.h"

namespace oneflash::plan {
namespace {

// In the order of Path.
const std::array kBackends{&kDecodeBackend, &kWgmmaBackend,      &kSm90Backend,
                           &kMmaBackend,    &kSimtDecodeBackend, &kSimtBackend};

bool suits(const Backend& backend, const Chip& chip) {
  return backend.id == ONEFLASH_BACKEND_SIMT || !chip.lacks_tensor_cores();
}

void gather_offers(const CostModel& model, Contest& contest, oneflash_backend forced) {
  std::array<std::optional<Refusal>, kBackends.size()> refusals;
  for (size_t i = 0; i < kBackends.size(); ++i) {
    if (forced == ONEFLASH_BACKEND_AUTO ? suits(*kBackends[i], model.chip())
                                        : forced == kBackends[i]->id) {
      refusals[i] = kBackends[i]->offer(model, contest);
    }
  }
  if (contest.count() != 0) return;
  std::string reasons;
  for (size_t i = 0; i < kBackends.size(); ++i) {
    const std::optional<Refusal>& refusal = refusals[i];
    if (!refusal) continue;
    reasons += concat("; not ", kBackends[i]->name, ", because ",
                      refusal->limit != nullptr ? refusal->limit
                                                : explain_refusal(model.chip(), refusal->request));
  }
  fail(ONEFLASH_UNSUPPORTED,
       forced == ONEFLASH_BACKEND_AUTO ? "no back end can" : "the forced back end cannot",
       " serve this call on ", model.chip().name(), reasons);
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
  const CostModel model(chip, problem);
  Contest contest(model);
  gather_offers(model, contest, forced);
  const Choice& choice = contest.winner();
  const Backend& backend = *kBackends[static_cast<size_t>(choice.path)];
  Plan plan{backend.id, choice, contest.count(), model.microseconds(choice)};
  if (chosen_candidate()) plan.cost_terms = model.describe_terms(choice);
  Builder builder(chip, plan);
  if (!problem.is_backward()) {
    backend.forward(builder, choice.is_decode() ? problem : append_to_cache(builder, problem),
                    choice);
    if (problem.has_tangents) fill_unused_tangents(builder, problem);
    return plan;
  }
  const Tensor delta = backend.backward(builder, problem, choice);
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
    if (backend->backward != nullptr && suits(*backend, chip) &&
        !chip.kernels(backend->family).empty()) {
      return backend->id;
    }
  }
  return ONEFLASH_BACKEND_AUTO;
}

}  // namespace oneflash::plan
