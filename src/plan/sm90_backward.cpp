// The backward's choices and launches on Hopper.
#include <bit>

#include "plan/bias_gradient.h"
#include "plan/blockwise.h"
#include "plan/gqa_split.h"
#include "plan/preparation.h"
#include "plan/sm90.h"
#include "plan/staging.h"
#include "plan/tuning.h"

namespace oneflash::plan::hopper {
namespace {

using Delta = Preliminary<common::DeltaParams>;

Step step_of(const Chip& chip, const Problem& problem, const Kernel* kernel) {
  if (kernel == nullptr) return {};
  const TileShape shape = TileShape::of(*kernel);
  return {kernel,
          order_tiles(chip, problem, {shape.tokens, kernel->spec.rows_are_keys(), shape.row_step})};
}

// The fused kernel's workspace pads every sequence to whole blocks. It also clears and rounds all
// of dq, however little of it a sparse mask shows.
bool may_fuse(const CostModel& model) {
  constexpr int32_t kLeastQueries = 256;
  return model.sequence().queries >= kLeastQueries && !model.problem().tile_mask.is_sparse;
}

// Where preparing a schedule fills the rows of no sequence, it does so over what delta left there.
void launch_before_filling(Delta& delta, const Problem& problem) {
  if (has_index_arrays(problem)) delta.launch();
}

void launch_separately(Builder& builder, const Problem& problem, const Choice& choice,
                       Delta& delta) {
  const Chip& chip = builder.chip();
  const GqaSplit parts(builder, problem, choice);
  sm90::Params by_queries{.problem = problem, .dbias_is_shared = problem.dbias_is_shared()};
  sm90::Params by_keys{.problem = parts.problem(), .gqa_splits = choice.gqa_splits};
  const BiasGradient dbias(builder, by_queries.problem);
  Step dq = step_of(chip, problem, choice.kernel);
  by_queries.makes_delta = choice.makes_delta;
  const bool needs_delta = !by_queries.makes_delta && !problem.center_keys;
  if (needs_delta) launch_before_filling(delta, problem);
  if (problem.center_keys) {
    Step measuring = dq;
    Preparation preparation(builder, problem);
    preparation.give_counters({&measuring.schedule});
    preparation.add(measuring.schedule);
    preparation.launch();
    by_queries.measures_delta = true;
    launch(builder, measuring, by_queries);
    by_queries.measures_delta = false;
  }
  // With all of them prepared first, each kernel can fill the gaps that the one before it leaves.
  Step dk = step_of(chip, by_keys.problem, choice.dk);
  Step dv = step_of(chip, by_keys.problem, choice.dv);
  Preparation preparation(builder, problem);
  preparation.give_counters({&dq.schedule, &dk.schedule, &dv.schedule}, choice.dk->cluster_blocks);
  preparation.add(dq.schedule);
  preparation.add(dk.schedule, parts);
  if (dv.kernel != nullptr) preparation.add(dv.schedule, parts);
  needs_delta || problem.subtracts_mean_key ? preparation.launch(delta) : preparation.launch();
  if (!needs_delta) delta.leave_out_heads();
  delta.launch();
  launch(builder, dq, by_queries);
  by_keys.runs_beside = dq.schedule.most_items() != 0 && !by_queries.makes_delta;
  launch(builder, dk, by_keys);
  by_keys.runs_beside = true;
  launch(builder, dv, by_keys);
  parts.finish();
  dbias.finish();
}

// The sums of dq take as much of L2 as the operands, so its order favours L2 where it can afford
// to.
Step fused_step(const Chip& chip, const Problem& problem, const Choice& choice) {
  Step step = step_of(chip, problem, choice.kernel);
  Schedule& schedule = step.schedule;
  schedule.heads *= choice.query_splits;
  schedule.sharing *= choice.query_splits;
  const int64_t rounds = schedule.most_items() / chip.multiprocessors();
  if (rounds >= tuning::kLeastRoundsForRuns) schedule.log2_run = 2;
  const bool has_many_rounds = rounds >= tuning::kLeastRoundsToShrinkSections;
  const bool has_narrow_window = problem.window.left <= problem.keys.longest / 4;
  // Nothing is lost with one head at a time where tiles are alike, or shorter sequences follow.
  const bool ends_evenly = problem.keys.packed()
                               ? has_many_rounds && (has_narrow_window || problem.batch >= 8)
                               : has_narrow_window;
  if (ends_evenly) {
    schedule.section_rows = 0;
  } else if (has_many_rounds) {
    schedule.section_rows /= 2;
  }
  return step;
}

void launch_fused(Builder& builder, const Problem& whole, const Choice& choice, Delta& delta) {
  const GqaSplit parts(builder, whole, choice);
  const Problem& problem = parts.problem();
  sm90::Params params{
      .problem = problem,
      .gqa_splits = choice.gqa_splits,
      .log2_query_splits = std::countr_zero(static_cast<uint32_t>(choice.query_splits))};
  const KernelSpec& spec = choice.kernel->spec;
  delta.also_clear(parts.sums());
  launch_before_filling(delta, problem);
  sm90::DqSums& dq = params.dq;
  dq.blocks = order_tiles(builder.chip(), problem, {spec.columns, false});
  Step step = fused_step(builder.chip(), problem, choice);
  Preparation preparation(builder, problem);
  dq.data = builder.allocate<float>(sm90::DqSums::offset(
      problem, sm90::blocks_of_batch(problem.queries, problem.batch, spec.columns), 0));
  uint32_t* const counters =
      preparation.allocate_counters(2 + int64_t{problem.batch} * problem.kv_heads);
  step.schedule.counter = counters;
  dq.blocks.counter = counters + 1;
  dq.progress = counters + 2;
  preparation.add(dq.blocks);
  preparation.add(step.schedule, parts);
  preparation.launch(delta);
  delta.launch();
  launch(builder, step, params);
  parts.finish();
}

}  // namespace

std::optional<Refusal> offer_backward(const CostModel& model, Contest& contest) {
  const Chip& chip = model.chip();
  const Problem& problem = model.problem();
  const auto request = [&](Job job) { return request_for("sm90_backward", problem, job); };
  const Kernel* dk = select(chip, request(Job::kDk));
  const Kernel* dv = dk != nullptr && !dk->spec.dv ? &require(chip, request(Job::kDv)) : nullptr;
  if (dk == nullptr) return Refusal{nullptr, request(Job::kDk)};
  if (auto refused = unless_served(chip, request(Job::kDq))) return refused;

  const Kernel* fused = may_fuse(model)
                            ? select(chip, request_for("sm90_fused", problem, Job::kAllGradients))
                            : nullptr;
  // Its sums have no fixed order, so even with num_splits == 1 it may be chosen for the whole
  // batch.
  if (fused != nullptr &&
      (problem.num_splits != 1 ||
       model.microseconds({Path::kSm90, fused}) <
           model.microseconds({Path::kSm90, select(chip, request(Job::kDq)), dk, dv}))) {
    offer_gqa_splits(model, contest, {Path::kSm90, fused});
  }
  for_each_candidate(chip, request(Job::kDq), [&](const Kernel& dq) {
    Choice choice{Path::kSm90, &dq, dk, dv};
    offer_gqa_splits(model, contest, choice);
    choice.makes_delta = true;
    if (sm90::can_make_delta(dq.spec)) offer_gqa_splits(model, contest, choice);
  });
  return std::nullopt;
}

Tensor backward(Builder& builder, const Problem& given, const Choice& choice) {
  Staging staging(builder, given);
  Problem problem = with_score_terms_ready(builder, staging.problem());
  renormalise_huge_rows(builder, problem);
  Delta delta = plan_delta(builder, problem);
  (choice.kernel->spec.adds_dq ? launch_fused : launch_separately)(builder, problem, choice, delta);
  staging.finish();
  return problem.grad.delta;
}

}  // namespace oneflash::plan::hopper
