// The backward's choices and launches on Hopper.
#include "plan/bias_gradient.h"
#include "plan/blockwise.h"
#include "plan/gqa_split.h"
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

// Offers the choice with each split of the GQA group, until its tiles of keys are plenty.
void offer_gqa_splits(const CostModel& model, Contest& contest, Choice choice) {
  constexpr int32_t kEnoughRounds = 6;
  const Problem& problem = model.problem();
  const int32_t multiprocessors = model.chip().multiprocessors();
  const double tiles = model.tiles_of(choice.dk != nullptr ? *choice.dk : *choice.kernel).count;
  for (; choice.gqa_splits <= min_of(problem.group, multiprocessors); ++choice.gqa_splits) {
    if (problem.group % choice.gqa_splits != 0) continue;
    contest.offer(choice);
    if (tiles * choice.gqa_splits >= kEnoughRounds * multiprocessors) return;
  }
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

void launch_delta_beside(const Chip& chip, Delta& delta, const Step& reader, sm90::Params& params) {
  launch_beside(chip, delta, CostModel(chip, params.problem).delta_bytes(), reader, params);
}

void launch_separately(Builder& builder, const Problem& problem, const Choice& choice,
                       Delta& delta) {
  const Chip& chip = builder.chip();
  const int32_t gqa_splits = choice.gqa_splits;
  const GqaSplit parts(builder, problem, gqa_splits);
  sm90::Params by_queries{.problem = problem, .dbias_is_shared = problem.dbias_is_shared()};
  sm90::Params by_keys{.problem = parts.problem(), .gqa_splits = gqa_splits};
  const BiasGradient dbias(builder, by_queries.problem);
  Step dq = step_of(chip, problem, choice.kernel);
  by_queries.makes_delta = choice.makes_delta;
  const bool needs_delta = !by_queries.makes_delta && !problem.center_keys;
  if (needs_delta) launch_before_filling(delta, problem);
  if (problem.center_keys) {
    Step measuring = dq;
    prepare_schedule(builder, problem, measuring.schedule, give_counters(builder, {&measuring}));
    by_queries.measures_delta = true;
    launch(builder, measuring, by_queries);
    by_queries.measures_delta = false;
  }
  // With all of them prepared first, each kernel can fill the gaps that the one before it leaves.
  Step dk = step_of(chip, by_keys.problem, choice.dk);
  Step dv = step_of(chip, by_keys.problem, choice.dv);
  prepare_schedule(builder, problem, dq.schedule, give_counters(builder, {&dq, &dk, &dv}));
  for (Step* step : {&dk, &dv}) {
    if (step->kernel == nullptr) continue;
    prepare_schedule(builder, by_keys.problem, step->schedule, {},
                     gqa_splits > 1 ? GqaSplit::kPadding : 1);
  }
  if (needs_delta) launch_delta_beside(chip, delta, dq, by_queries);
  launch(builder, dq, by_queries);
  by_keys.runs_beside = dq.schedule.most_items() != 0 && !by_queries.makes_delta;
  launch(builder, dk, by_keys);
  by_keys.runs_beside = true;
  launch(builder, dv, by_keys);
  parts.finish();
  dbias.finish();
}

void launch_fused(Builder& builder, const Problem& whole, const Choice& choice, Delta& delta) {
  const GqaSplit parts(builder, whole, choice.gqa_splits);
  const Problem& problem = parts.problem();
  sm90::Params params{.problem = problem, .gqa_splits = choice.gqa_splits};
  const int block_rows = choice.kernel->spec.columns;
  const int64_t floats = sm90::DqSums::offset(
      problem, sm90::blocks_of_batch(problem.queries, problem.batch, block_rows), 0);
  params.dq.data = builder.allocate<float>(floats);
  launch_before_filling(delta, problem);
  params.dq.blocks = schedule_tiles(builder, problem, {block_rows, false});
  Step step = step_of(builder.chip(), problem, choice.kernel);
  if (step.schedule.most_items() / builder.chip().multiprocessors() >=
      tuning::kLeastRoundsToHalveSections) {
    step.schedule.section_rows /= 2;
  }
  const int64_t count = 2 + int64_t{problem.batch} * problem.kv_heads;
  const std::span counters(builder.allocate<uint32_t>(count), count);
  step.schedule.counter = counters.data();
  params.dq.blocks.counter = counters.subspan(1).data();
  params.dq.progress = counters.subspan(2).data();
  prepare_schedule(builder, problem, step.schedule, counters,
                   choice.gqa_splits > 1 ? GqaSplit::kPadding : 1);
  launch_delta_beside(builder.chip(), delta, step, params);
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
