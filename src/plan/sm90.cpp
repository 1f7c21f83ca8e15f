// The host side of the Hopper back end: what it takes, and its launches.
#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/sm90/layout.h"
#include "plan/backends.h"
#include "plan/bias_gradient.h"
#include "plan/blockwise.h"
#include "plan/gqa_split.h"
#include "plan/sm90_choice.h"
#include "plan/staging.h"
#include "plan/tensor_maps.h"

namespace oneflash::plan {
namespace {

constexpr int32_t kMostPaddedSequences = 256;
constexpr int32_t kLeastKeysToPad = 64;

bool queries_are_ragged(const Problem& problem) {
  return problem.queries.packed() || problem.queries.used.present();
}

bool keys_are_ragged(const Problem& problem) {
  return problem.keys.packed() || problem.keys.used.present() || problem.cache.paged() ||
         problem.cache.leftpad.present();
}

std::optional<Refusal> refusal(const Chip& chip, const Problem& problem) {
  const Job job = problem.is_backward() ? Job::kDq : Job::kAny;
  if (auto refused = unless_served(chip, sm90_request(problem, job))) return refused;
  const int64_t keys = int64_t{problem.keys.entries} * problem.keys.rows;
  if (problem.q.dtype == DType::kE4M3 && max_of(problem.head_dim, problem.value_dim) > 128 &&
      problem.batch > kMostPaddedSequences && keys / problem.batch < kLeastKeysToPad) {
    return Refusal{
        "with wide FP8 heads it pads each sequence to a block, and these are too many and too "
        "short"};
  }
  // A misaligned tensor will be copied, and the copy can always be mapped.
  const auto mappable = [](const Tensor& tensor, const RowLayout& layout, int32_t columns) {
    return !tensor.present() || !is_aligned(tensor, columns) || allows_ragged_map(tensor, layout);
  };
  const Gradients& grad = problem.grad;
  const auto all_mappable = [&](const RowLayout& layout, const Tensor& first,
                                const Tensor& second) {
    return mappable(first, layout, problem.head_dim) && mappable(second, layout, problem.value_dim);
  };
  if ((queries_are_ragged(problem) && !(all_mappable(problem.queries, problem.q, problem.out) &&
                                        all_mappable(problem.queries, grad.dq, grad.dout))) ||
      (keys_are_ragged(problem) && !(all_mappable(problem.keys, problem.k, problem.v) &&
                                     all_mappable(problem.keys, grad.dk, grad.dv)))) {
    return Refusal{
        "with lengths on the device it needs batch strides that are multiples of the row strides"};
  }
  return std::nullopt;
}

// A kernel and its schedule.
struct Step {
  const Kernel* kernel;
  Schedule schedule;
};

Step step_of(const Chip& chip, const Problem& problem, const Kernel& kernel) {
  const KernelSpec& spec = kernel.spec;
  return {&kernel,
          order_tiles(chip, problem, {spec.rows, spec.rows_are_keys(), sm90_row_step(spec)})};
}

Step step_of(const Chip& chip, const Problem& problem, Job job) {
  return step_of(chip, problem, *choose_sm90_kernel(chip, problem, job));
}

// Lets blocks claim their tiles, unless each has only one. Returns what must be cleared for that.
std::span<uint32_t> give_counters(Builder& builder, std::initializer_list<Step*> steps) {
  if (std::ranges::all_of(steps, [&](const Step* step) {
        return std::cmp_less_equal(step->schedule.most_items(), builder.chip().multiprocessors());
      })) {
    return {};
  }
  auto* const counters = builder.allocate<uint32_t>(std::ssize(steps));
  for (uint32_t* next = counters; Step * step : steps) step->schedule.counter = next++;
  return {counters, steps.size()};
}

// For tensors on the side of the keys, or of the queries.
struct Side {
  const RowLayout& layout;
  int32_t heads;
  bool ragged;
  const Tensor* operands[2];
};

void set_map(sm90::Params& params, int place, const PlannedMap& planned) {
  params.maps[place] = planned.map;
  params.addressing[place] = planned.addressing;
}

void map_tensors(const KernelSpec& spec, sm90::Params& params) {
  const Problem& problem = params.problem;
  const bool by_keys = spec.rows_are_keys();
  const bool forward = !spec.dq && !by_keys;
  const Side queries{problem.queries,
                     problem.heads,
                     queries_are_ragged(problem),
                     {&problem.q, &problem.grad.dout}};
  const Side keys{problem.keys,
                  problem.kv_heads / params.gqa_splits,
                  keys_are_ragged(problem),
                  {&problem.k, &problem.v}};
  const Side& rows = by_keys ? keys : queries;
  const Side& streamed = by_keys ? queries : keys;
  void* spare = rows.operands[0]->data;
  const auto map = [&](const Side& side, const Tensor& tensor, int32_t columns, int box_rows) {
    return map_tensor(tensor, extents_of(side.layout, side.heads, columns), side.ragged, box_rows,
                      spare);
  };

  params.page_box_rows =
      problem.cache.paged() ? std::gcd(problem.keys.rows, spec.columns) : spec.columns;
  const int32_t widths[2] = {problem.head_dim, problem.value_dim};
  for (int which = 0; which < (spec.promotion_blocks != 0 ? 1 : 2); ++which) {
    set_map(params, sm90::kStreamedMap + which,
            map(streamed, *streamed.operands[which], widths[which], params.page_box_rows));
  }
  for (int which = 0; which < (forward ? 1 : 2); ++which) {
    set_map(params, sm90::kResidentMap + which,
            map(rows, *rows.operands[which], widths[which], sm90::kWarpgroupRows));
  }
  if (params.makes_delta) {
    set_map(params, sm90::kOutMap, map(rows, problem.out, problem.value_dim, sm90::kWarpgroupRows));
  }
  const bool stages_results = spec.resident_stages > 1 && params.gqa_splits == 1;
  for (int which = 0; stages_results && which < (by_keys ? 2 : 1); ++which) {
    set_map(params, sm90::kResultMap + which,
            map(rows, sm90::result_tensor(problem, spec.dq, by_keys, which),
                widths[forward ? 1 : which], sm90::kWarpgroupRows));
  }
  if (spec.streams_bias) {
    const Extents extents{problem.batch, problem.queries.longest, problem.heads,
                          problem.keys.longest};
    set_map(params, sm90::kBiasMap,
            map_tensor(problem.bias, extents, false, by_keys ? spec.columns : spec.rows, spare));
  }
}

// `params` has its problem and flags set.
void launch(Builder& builder, const Step& step, sm90::Params& params) {
  // A block without a tile of the fused backward still has sums to clear and round.
  const uint32_t items = max_of(step.schedule.most_items(), params.dq.blocks.most_items());
  const auto blocks = min_of<int64_t>(items, builder.chip().multiprocessors());
  if (blocks == 0) return;
  params.schedule = step.schedule;
  map_tensors(step.kernel->spec, params);
  builder.launch(*step.kernel, blocks, params,
                 params.early_items != 0 ? Dependency::kEarlyItems
                 : params.runs_beside    ? Dependency::kIndependent
                                         : Dependency::kPdl);
}

// With a bias that the copy engine cannot read, or a boolean mask, put into the kernels' own form.
Problem with_score_terms_ready(Builder& builder, const Problem& problem) {
  Problem ready = with_mask_in_tiles(builder, problem);
  if (streams_bias(problem) && !is_aligned(problem.bias, 8)) {
    Extents extents = score_extents(problem, problem.bias);
    extents.columns = round_up(problem.keys.longest, 8);
    ready.bias = allocate_tensor(builder, problem.bias.dtype, extents);
    copy_tensor(builder, problem.bias, ready.bias, extents, problem.keys.longest);
  }
  return ready;
}

// For the reader that is launched next, with `params`.
template <typename Work>
void launch_beside(const Chip& chip, Preliminary<Work>& preliminary, const Step& reader,
                   sm90::Params& params) {
  const Overlap overlap = choose_overlap(chip, params.problem, reader.schedule);
  preliminary.launch(overlap);
  params.early_items = overlap.early_items;
}

// These two are the last launches before the forward's own, and tell it where to find V.
void widen_values(Builder& builder, const Step& reader, sm90::Params& params) {
  Problem& problem = params.problem;
  Extents extents = extents_of(problem.keys, problem.kv_heads, problem.value_dim);
  if (!problem.keys.packed()) extents.entries = problem.batch;
  const Tensor narrow = problem.v;
  problem.v = allocate_tensor(builder, DType::kF16, extents);
  const sm90::WidenParams widen{portion_of(extents, sm90::WidenParams::kPieceRows), narrow,
                                problem.v, extents};
  Preliminary widening(builder, builder.helper("sm90_widen_values"), widen);
  launch_beside(builder.chip(), widening, reader, params);
}

void transpose_values(Builder& builder, const Step& reader, sm90::Params& params) {
  const Problem& problem = params.problem;
  const KernelSpec& spec = reader.kernel->spec;
  const auto blocks =
      static_cast<int32_t>(sm90::blocks_of_batch(problem.keys, problem.batch, spec.columns));
  const Extents extents{blocks, problem.value_dim, problem.kv_heads, tile::kPanelWidth};
  Tensor transposed = allocate_tensor(builder, DType::kE4M3, extents);
  transposed.row_stride = extents.columns;  // each head's block in one piece
  transposed.head_stride = extents.rows * transposed.row_stride;
  Schedule schedule = schedule_tiles(builder, problem, {spec.columns, true});
  schedule.section_rows = 0;  // head after head
  const int32_t sequences = problem.keys.packed() ? 1 : problem.batch;
  const common::Portion portion{0, int64_t{sequences} * problem.kv_heads,
                                static_cast<int32_t>(schedule.slots / max_of(sequences, 1))};
  Preliminary transposing(builder, builder.helper("sm90_transpose_values"),
                          sm90::TransposeParams{portion, problem, schedule, transposed});
  launch_beside(builder.chip(), transposing, reader, params);
  if (problem.queries.longest == 0 || problem.batch == 0) return;
  set_map(params, sm90::kStreamedMap + sm90::kVdo,
          map_tensor(transposed, extents, false, spec.value_dim, problem.q.data));
}

void forward(Builder& builder, const Problem& given) {
  Staging staging(builder, given);
  sm90::Params params{.problem = with_score_terms_ready(builder, staging.problem())};
  Step step = step_of(builder.chip(), params.problem, Job::kAny);
  const bool narrow = given.v.dtype == DType::kE4M3;
  const bool blocks_keep_pace = step.schedule.section_rows == 0 && !narrow;
  prepare_schedule(builder, params.problem, step.schedule,
                   blocks_keep_pace ? std::span<uint32_t>{} : give_counters(builder, {&step}));
  if (step.kernel->spec.promotion_blocks != 0) {
    transpose_values(builder, step, params);
  } else if (narrow) {
    widen_values(builder, step, params);
  }
  launch(builder, step, params);
  staging.finish();
}

using Delta = Preliminary<common::DeltaParams>;

// Where preparing a schedule fills the rows of no sequence, it does so over what delta left there.
void launch_before_filling(Delta& delta, const Problem& problem) {
  if (has_index_arrays(problem)) delta.launch();
}

void launch_separately(Builder& builder, const Problem& problem, int32_t gqa_splits, Delta& delta) {
  const Chip& chip = builder.chip();
  const GqaSplit parts(builder, problem, gqa_splits);
  sm90::Params by_queries{.problem = problem, .dbias_is_shared = problem.dbias_is_shared()};
  sm90::Params by_keys{.problem = parts.problem(), .gqa_splits = gqa_splits};
  const BiasGradient dbias(builder, by_queries.problem);
  Step dq = step_of(chip, problem, Job::kDq);
  by_queries.makes_delta = making_delta_pays(chip, problem, dq.kernel->spec);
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
  Step dk = step_of(chip, by_keys.problem, Job::kDk);
  Step dv = dk.kernel->spec.dv ? Step{} : step_of(chip, by_keys.problem, Job::kDv);
  prepare_schedule(builder, problem, dq.schedule, give_counters(builder, {&dq, &dk, &dv}));
  for (Step* step : {&dk, &dv}) {
    if (step->kernel == nullptr) continue;
    prepare_schedule(builder, by_keys.problem, step->schedule, {},
                     gqa_splits > 1 ? GqaSplit::kPadding : 1);
  }
  if (needs_delta) launch_beside(chip, delta, dq, by_queries);
  launch(builder, dq, by_queries);
  by_keys.runs_beside = dq.schedule.most_items() != 0 && !by_queries.makes_delta;
  launch(builder, dk, by_keys);
  by_keys.runs_beside = true;
  launch(builder, dv, by_keys);
  parts.finish();
  dbias.finish();
}

void launch_fused(Builder& builder, const Kernel& kernel, const Problem& problem, Delta& delta) {
  sm90::Params params{.problem = problem};
  const int block_rows = kernel.spec.columns;
  const int64_t floats = sm90::DqSums::offset(
      problem, sm90::blocks_of_batch(problem.queries, problem.batch, block_rows), 0);
  params.dq.data = builder.allocate<float>(floats);
  launch_before_filling(delta, problem);
  params.dq.blocks = schedule_tiles(builder, problem, {block_rows, false});
  Step step = step_of(builder.chip(), problem, kernel);
  // The sums of dq need room in L2 too. With few rounds, the order of the tiles matters more.
  if (step.schedule.most_items() / builder.chip().multiprocessors() >= 12) {
    step.schedule.section_rows /= 2;
  }
  const int64_t count = 2 + int64_t{problem.batch} * problem.kv_heads;
  const std::span counters(builder.allocate<uint32_t>(count), count);
  step.schedule.counter = counters.data();
  params.dq.blocks.counter = counters.subspan(1).data();
  params.dq.progress = counters.subspan(2).data();
  prepare_schedule(builder, problem, step.schedule, counters);
  launch_beside(builder.chip(), delta, step, params);
  launch(builder, step, params);
}

Tensor backward(Builder& builder, const Problem& given) {
  const Chip& chip = builder.chip();
  Staging staging(builder, given);
  Problem problem = with_score_terms_ready(builder, staging.problem());
  renormalise_huge_rows(builder, problem);
  Delta delta = plan_delta(builder, problem);
  const int32_t gqa_splits = choose_gqa_splits(chip, problem);
  const Kernel* fused = choose_sm90_kernel(chip, problem, Job::kAllGradients);
  if (fused != nullptr && gqa_splits == 1) {
    launch_fused(builder, *fused, problem, delta);
  } else {
    launch_separately(builder, problem, gqa_splits, delta);
  }
  staging.finish();
  return problem.grad.delta;
}

}  // namespace

const Backend kSm90Backend{
    ONEFLASH_BACKEND_SM90, "sm90", "sm90_forward", refusal, forward, backward};

}  // namespace oneflash::plan
