// The forward's choices and launches on Hopper.
#include "plan/preparation.h"
#include "plan/sm90.h"
#include "plan/split_kv.h"
#include "plan/staging.h"
#include "plan/tuning.h"

namespace oneflash::plan::hopper {
namespace {

// With wide FP8 heads each sequence is padded to a block.
bool pads_too_much(const Problem& problem) {
  constexpr int32_t kMostPaddedSequences = 256;
  constexpr int32_t kLeastKeysToPad = 64;
  const int64_t keys = int64_t{problem.keys.entries} * problem.keys.rows;
  return problem.q.dtype == DType::kE4M3 && max_of(problem.head_dim, problem.value_dim) > 128 &&
         problem.batch > kMostPaddedSequences && keys / problem.batch < kLeastKeysToPad;
}

// The gatherer counts a row's place in 32 bits, in pieces of 16 bytes.
bool can_gather(const Problem& problem) {
  const auto fits = [&](const Tensor& tensor, int32_t columns) {
    const double row = is_aligned(tensor, columns) ? static_cast<double>(tensor.row_stride)
                                                   : 1.0 * problem.kv_heads * (columns + 8);
    const double page = is_aligned(tensor, columns) ? static_cast<double>(tensor.batch_stride)
                                                    : row * problem.keys.rows;
    return page * problem.keys.entries + row * problem.keys.rows < 0x1p35 - 8;
  };
  return problem.cache.paged() && fits(problem.k, problem.head_dim) &&
         fits(problem.v, problem.value_dim);
}

// Otherwise thread blocks take tiles in turn, which saves the launch that clears a counter. A long
// call claims even tiles too, since another kernel may hold some multiprocessors.
bool needs_claims(const CostModel& model, const Choice& choice, const Problem& ready) {
  const bool hides_tiles =
      ready.tile_mask.tiles.present() && ready.keys.longest > tuning::kLongestShortStream;
  // Thread blocks drift apart, and heads that share a line of L2 then each fetch it.
  const bool drifts = shares_lines(ready) && ready.keys.longest <= choice.kernel->spec.columns;
  const bool deals_well = model.tiles_of(*choice.kernel, choice.packed_heads).even &&
                          !ready.tile_mask.tiles.present() && !drifts;
  return has_index_arrays(ready) || hides_tiles ||
         model.microseconds(choice) >=
             (deals_well ? tuning::kLeastTimeToClaimEvenTiles : tuning::kLeastTimeToClaim);
}

// Keys from a cache would push the partial results out of L2, and the kernels' own code too.
int32_t most_queries_in_step(const CostModel& model, const Kernel& kernel) {
  const bool is_cache = model.problem().cache.paged() || has_mostly_keys(model.sequence());
  if (!is_cache || shares_lines(model.problem())) return 0;
  return tuning::kMostRoundsInStep * model.slots_of(kernel) * kernel.spec.rows /
         model.problem().heads;
}

// These two also tell the forward where to find V.
void widen_values(Builder& builder, Problem& problem) {
  Extents extents = extents_of(problem.keys, problem.kv_heads, problem.value_dim);
  if (!problem.keys.packed()) extents.entries = problem.batch;
  const Tensor narrow = problem.v;
  problem.v = allocate_tensor(builder, DType::kF16, extents);
  const sm90::WidenParams widen{portion_of(extents, sm90::WidenParams::kPieceRows), narrow,
                                problem.v, extents};
  Preliminary(builder, builder.helper("sm90_widen_values"), widen).launch();
}

void transpose_values(Builder& builder, const KernelSpec& spec, sm90::Params& params) {
  const Problem& problem = params.problem;
  const auto blocks =
      static_cast<int32_t>(sm90::blocks_of_batch(problem.keys, problem.batch, spec.columns));
  const Extents extents{blocks, problem.value_dim, problem.kv_heads, tile::kPanelWidth};
  Tensor transposed = allocate_tensor(builder, DType::kE4M3, extents);
  transposed.row_stride = extents.columns;  // each head's block in one piece
  transposed.head_stride = extents.rows * transposed.row_stride;
  Schedule schedule = schedule_tiles(builder, problem, {spec.columns, true});
  schedule.section_rows = 0;  // head after head
  const int32_t sequences = problem.keys.packed() ? 1 : problem.batch;
  const common::Portion portion{int64_t{sequences} * problem.kv_heads,
                                static_cast<int32_t>(schedule.slots / max_of(sequences, 1))};
  Preliminary(builder, builder.helper("sm90_transpose_values"),
              sm90::TransposeParams{portion, problem, schedule, transposed})
      .launch();
  if (problem.queries.longest == 0 || problem.batch == 0) return;
  set_map(params, sm90::kStreamedMap + sm90::kVdo,
          map_tensor(transposed, extents, false, {spec.value_dim}, problem.q.data));
}

}  // namespace

std::optional<Refusal> offer_forward(const CostModel& model, Contest& contest) {
  const Problem& problem = model.problem();
  if (pads_too_much(problem)) {
    return Refusal{
        "with wide FP8 heads it pads each sequence to a block, and these are too many and too "
        "short"};
  }
  const int before = contest.count();
  const auto offer_all = [&](std::string_view family) {
    for_each_candidate(model.chip(), request_for(family, problem), [&](const Kernel& kernel) {
      plan::offer_forward(model, contest, Path::kSm90, kernel);
    });
  };
  offer_all("sm90_forward");
  if (contest.count() == before && can_gather(problem)) offer_all("sm90_gather");
  if (contest.count() == before) return Refusal{nullptr, request_for("sm90_forward", problem)};
  return std::nullopt;
}

void forward(Builder& builder, const Problem& given, const Choice& choice) {
  Staging staging(builder, given);
  sm90::Params params{.problem = with_score_terms_ready(builder, staging.problem())};
  Step step{choice.kernel, forward_schedule(builder, params.problem, choice)};
  const CostModel model(builder.chip(), given);
  params.most_queries_in_step = most_queries_in_step(model, *choice.kernel);
  Preparation preparation(builder, params.problem);
  if (needs_claims(model, choice, params.problem)) {
    preparation.give_counters({&step.schedule});
  } else if (step.schedule.section_rows != 0) {
    step.schedule.section_rows = INT32_MAX;  // taking turns is fair only if all go longest first
  }
  preparation.add(step.schedule, model.split_costs(choice));
  if (choice.splits_on_device) preparation.prefetch_keys();
  preparation.launch();
  if (step.kernel->spec.promotion_blocks != 0) {
    transpose_values(builder, step.kernel->spec, params);
  } else if (given.v.dtype == DType::kE4M3) {
    widen_values(builder, params.problem);
  }
  launch(builder, step, params);
  combine_splits(builder, params.problem, choice, step.schedule);
  staging.finish();
}

}  // namespace oneflash::plan::hopper
