// The host side of the Hopper back end: what it takes, and its launches.
#include <algorithm>
#include <numeric>
#include <utility>

#include "cuda/backends.h"
#include "cuda/bias_gradient.h"
#include "cuda/group_parts.h"
#include "cuda/sm90_choice.h"
#include "cuda/staging.h"
#include "cuda/tensor_maps.h"
#include "kernels/sm90/layout.h"

namespace oneflash::cuda {
namespace {

constexpr int kLeastBoxRows = 8;  // the swizzle's period
constexpr int32_t kMostPaddedSequences = 256;
constexpr int32_t kLeastKeysToPad = 64;

bool queries_are_ragged(const Problem& problem) {
  return problem.queries.packed() || problem.queries.used.present();
}

bool keys_are_ragged(const Problem& problem) {
  return problem.keys.packed() || problem.keys.used.present() || problem.cache.paged() ||
         problem.cache.leftpad.present();
}

const char* refusal(const Device& device, const Problem& problem, oneflash_pass pass) {
  const bool forward = pass == ONEFLASH_FORWARD;
  if (problem.q.dtype != problem.k.dtype) return "it takes no mixed types";
  if (problem.q.dtype == DType::kE4M3) {
    // It would copy the whole of the cache's V, whatever part is in use.
    if (problem.cache.paged() || problem.cache.batch_index.present()) {
      return "it takes FP8 only without block_table and cache_batch_idx";
    }
    const int64_t keys = int64_t{problem.keys.entries} * problem.keys.rows;
    if (max_of(problem.head_dim, problem.value_dim) > 128 && problem.batch > kMostPaddedSequences &&
        keys / problem.batch < kLeastKeysToPad) {
      return "with wide FP8 heads it pads each sequence to a block, and these are too many and too "
             "short";
    }
  } else if (problem.q_descale.present() || problem.k_descale.present() ||
             problem.v_descale.present()) {
    return "it takes descales only with FP8";
  }
  if (choose_sm90_kernel(device, problem, forward ? Sm90Job::kForward : Sm90Job::kDq) == nullptr) {
    return "it takes float16, bfloat16 and, without score options, FP8, with head sizes up to 256";
  }
  if (problem.qv.present()) return "it does not take qv";
  if (problem.cache.paged() &&
      (problem.keys.rows % kLeastBoxRows != 0 || problem.cache.leftpad.present())) {
    return "its pages must be multiples of 8 rows, without cache_leftpad";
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
    return "with lengths on the device it needs batch strides that are multiples of the row "
           "strides";
  }
  if (problem.grad.dbias.present()) {
    if (problem.softcap != 0.0F) return "it has no dbias under a softcap";
    if (problem.deterministic && BiasGradient::is_shared(problem)) {
      return "it sums a broadcast dbias in no fixed order";
    }
  }
  return nullptr;
}

// A kernel and its schedule.
struct Step {
  const Kernel* kernel;
  Schedule schedule;
};

Step plan(const Device& device, const Problem& problem, const Kernel& kernel) {
  const KernelSpec& spec = kernel.spec;
  return {&kernel,
          order_tiles(device, problem, {spec.rows, spec.rows_are_keys(), sm90_row_step(spec)})};
}

Step plan(const Device& device, const Problem& problem, Sm90Job job) {
  return plan(device, problem, *choose_sm90_kernel(device, problem, job));
}

// Lets blocks claim their tiles, unless each has only one. Returns what must be cleared for that.
std::span<uint32_t> give_counters(Launcher& launcher, std::initializer_list<Step*> steps) {
  if (std::ranges::all_of(steps, [&](const Step* step) {
        return std::cmp_less_equal(step->schedule.most_items(),
                                   launcher.device().multiprocessors());
      })) {
    return {};
  }
  auto* const counters = launcher.allocate<uint32_t>(std::ssize(steps));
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

void map_tensors(const KernelSpec& spec, sm90::Params& params) {
  const Problem& problem = params.problem;
  const bool by_keys = spec.rows_are_keys();
  const bool forward = !spec.dq && !by_keys;
  const Side queries{problem.queries,
                     problem.heads,
                     queries_are_ragged(problem),
                     {&problem.q, &problem.grad.dout}};
  const Side keys{problem.keys,
                  problem.kv_heads / params.group_parts,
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
  for (int which = 0; which < (spec.carry_blocks != 0 ? 1 : 2); ++which) {
    params.streamed[which] =
        map(streamed, *streamed.operands[which], widths[which], params.page_box_rows);
  }
  for (int which = 0; which < (forward ? 1 : 2); ++which) {
    params.resident[which] = map(rows, *rows.operands[which], widths[which], sm90::kGroupRows);
  }
  if (params.makes_delta) {
    params.out = map(rows, problem.out, problem.value_dim, sm90::kGroupRows);
  }
  const bool stages_results = spec.resident_stages > 1 && params.group_parts == 1;
  for (int which = 0; stages_results && which < (by_keys ? 2 : 1); ++which) {
    params.results[which] = map(rows, sm90::result_tensor(problem, spec.dq, by_keys, which),
                                widths[forward ? 1 : which], sm90::kGroupRows);
  }
  if (spec.streams_bias) {
    const Extents extents{problem.batch, problem.queries.longest, problem.heads,
                          problem.keys.longest};
    params.bias =
        map_tensor(problem.bias, extents, false, by_keys ? spec.columns : spec.rows, spare);
  }
}

// `params` has its problem and flags set.
void launch(Launcher& launcher, const Step& step, sm90::Params& params) {
  // A block without a tile of the fused backward still has sums to clear and round.
  const uint32_t items = max_of(step.schedule.most_items(), params.dq.blocks.most_items());
  const auto blocks = min_of<int64_t>(items, launcher.device().multiprocessors());
  if (launcher.rehearsal() || blocks == 0) return;
  params.schedule = step.schedule;
  map_tensors(step.kernel->spec, params);
  launcher.launch_early(*step.kernel, blocks, params);
}

// With a bias that the copy engine cannot read, or a boolean mask, put into the kernels' own form.
Problem with_score_terms_ready(Launcher& launcher, const Problem& problem) {
  Problem ready = with_mask_in_tiles(launcher, problem);
  if (streams_bias(problem) && !is_aligned(problem.bias, 8)) {
    Extents extents = score_extents(problem, problem.bias);
    extents.columns = round_up(problem.keys.longest, 8);
    ready.bias = allocate_tensor(launcher, problem.bias.dtype, extents);
    copy_tensor(launcher, problem.bias, ready.bias, extents, problem.keys.longest);
  }
  return ready;
}

// For the reader that is launched next, with `params`.
template <typename Work>
void launch_beside(const Device& device, Preliminary<Work>& preliminary, const Step& reader,
                   sm90::Params& params) {
  const Overlap overlap = choose_overlap(device, params.problem, reader.schedule);
  preliminary.launch(overlap);
  params.early_items = overlap.early_items;
}

// These two are the last launches before the forward's own, and tell it where to find V.
void widen_values(Launcher& launcher, const Step& reader, sm90::Params& params) {
  Problem& problem = params.problem;
  Extents extents = extents_of(problem.keys, problem.kv_heads, problem.value_dim);
  if (!problem.keys.packed()) extents.entries = problem.batch;
  const Tensor narrow = problem.v;
  problem.v = allocate_tensor(launcher, DType::kF16, extents);
  const sm90::WidenParams widen{portion_of(extents, sm90::WidenParams::kPieceRows), narrow,
                                problem.v, extents};
  Preliminary widening(launcher, launcher.only_kernel("sm90_widen_values"), widen);
  launch_beside(launcher.device(), widening, reader, params);
}

void transpose_values(Launcher& launcher, const Step& reader, sm90::Params& params) {
  const Problem& problem = params.problem;
  const KernelSpec& spec = reader.kernel->spec;
  const auto blocks =
      static_cast<int32_t>(sm90::blocks_of_batch(problem.keys, problem.batch, spec.columns));
  const Extents extents{blocks, problem.value_dim, problem.kv_heads, tile::kPanelWidth};
  Tensor transposed = allocate_tensor(launcher, DType::kE4M3, extents);
  transposed.row_stride = extents.columns;  // each head's block in one piece
  transposed.head_stride = extents.rows * transposed.row_stride;
  Schedule schedule = schedule_tiles(launcher, problem, {spec.columns, true});
  schedule.section_rows = 0;  // head after head
  const int32_t sequences = problem.keys.packed() ? 1 : problem.batch;
  const common::Portion portion{0, int64_t{sequences} * problem.kv_heads,
                                static_cast<int32_t>(schedule.slots / max_of(sequences, 1))};
  Preliminary transposing(launcher, launcher.only_kernel("sm90_transpose_values"),
                          sm90::TransposeParams{portion, problem, schedule, transposed});
  launch_beside(launcher.device(), transposing, reader, params);
  if (launcher.rehearsal() || problem.queries.longest == 0 || problem.batch == 0) return;
  params.streamed[1] = map_tensor(transposed, extents, false, spec.value_dim, problem.q.data);
}

void forward(Launcher& launcher, const Problem& given) {
  Staging staging(launcher, given);
  sm90::Params params{.problem = with_score_terms_ready(launcher, staging.problem())};
  Step step = plan(launcher.device(), params.problem, Sm90Job::kForward);
  const bool narrow = given.v.dtype == DType::kE4M3;
  const bool blocks_keep_pace = step.schedule.section_rows == 0 && !narrow;
  prepare_schedule(launcher, params.problem, step.schedule,
                   blocks_keep_pace ? std::span<uint32_t>{} : give_counters(launcher, {&step}));
  if (step.kernel->spec.carry_blocks != 0) {
    transpose_values(launcher, step, params);
  } else if (narrow) {
    widen_values(launcher, step, params);
  }
  launch(launcher, step, params);
  staging.finish();
}

using Delta = Preliminary<common::DeltaParams>;

// Where preparing a schedule fills the rows of no sequence, it does so over what delta left there.
void launch_before_filling(Delta& delta, const Problem& problem) {
  if (has_index_arrays(problem)) delta.launch();
}

void launch_separately(Launcher& launcher, const Problem& problem, int32_t group_parts,
                       Delta& delta) {
  const Device& device = launcher.device();
  const GroupParts parts(launcher, problem, group_parts);
  sm90::Params by_queries{.problem = problem, .dbias_is_shared = BiasGradient::is_shared(problem)};
  sm90::Params by_keys{.problem = parts.problem(), .group_parts = group_parts};
  const BiasGradient dbias(launcher, by_queries.problem);
  Step dq = plan(device, problem, Sm90Job::kDq);
  by_queries.makes_delta = making_delta_pays(device, problem, dq.kernel->spec);
  const bool needs_delta = !by_queries.makes_delta && !problem.center_keys;
  if (needs_delta) launch_before_filling(delta, problem);
  if (problem.center_keys) {
    Step measuring = dq;
    prepare_schedule(launcher, problem, measuring.schedule, give_counters(launcher, {&measuring}));
    by_queries.measures_delta = true;
    launch(launcher, measuring, by_queries);
    by_queries.measures_delta = false;
  }
  // With all of them prepared first, each kernel can fill the gaps that the one before it leaves.
  Step dk = plan(device, by_keys.problem, Sm90Job::kDk);
  Step dv = dk.kernel->spec.dv ? Step{} : plan(device, by_keys.problem, Sm90Job::kDv);
  prepare_schedule(launcher, problem, dq.schedule, give_counters(launcher, {&dq, &dk, &dv}));
  for (Step* step : {&dk, &dv}) {
    if (step->kernel == nullptr) continue;
    prepare_schedule(launcher, by_keys.problem, step->schedule, {},
                     group_parts > 1 ? GroupParts::kPadding : 1);
  }
  if (needs_delta) launch_beside(device, delta, dq, by_queries);
  launch(launcher, dq, by_queries);
  by_keys.runs_beside = dq.schedule.most_items() != 0 && !by_queries.makes_delta;
  launch(launcher, dk, by_keys);
  by_keys.runs_beside = true;
  launch(launcher, dv, by_keys);
  parts.finish();
  dbias.finish();
}

void launch_fused(Launcher& launcher, const Kernel& kernel, const Problem& problem, Delta& delta) {
  sm90::Params params{.problem = problem};
  const int block_rows = kernel.spec.columns;
  const int64_t floats = sm90::DqSums::offset(
      problem, sm90::blocks_of_batch(problem.queries, problem.batch, block_rows), 0);
  params.dq.data = launcher.allocate<float>(floats);
  launch_before_filling(delta, problem);
  params.dq.blocks = schedule_tiles(launcher, problem, {block_rows, false});
  Step step = plan(launcher.device(), problem, kernel);
  // The sums of dq need room in L2 too. With few rounds, the order of the tiles matters more.
  if (step.schedule.most_items() / launcher.device().multiprocessors() >= 12) {
    step.schedule.section_rows /= 2;
  }
  const int64_t count = 2 + int64_t{problem.batch} * problem.kv_heads;
  const std::span counters(launcher.allocate<uint32_t>(count), count);
  step.schedule.counter = counters.data();
  params.dq.blocks.counter = counters.subspan(1).data();
  params.dq.progress = counters.subspan(2).data();
  prepare_schedule(launcher, problem, step.schedule, counters);
  launch_beside(launcher.device(), delta, step, params);
  launch(launcher, step, params);
}

Tensor backward(Launcher& launcher, const Problem& given) {
  const Device& device = launcher.device();
  Staging staging(launcher, given);
  Problem problem = with_score_terms_ready(launcher, staging.problem());
  Delta delta = plan_delta(launcher, problem);
  const int32_t group_parts = choose_group_parts(device, problem);
  const Kernel* fused = choose_sm90_kernel(device, problem, Sm90Job::kAllGradients);
  if (fused != nullptr && group_parts == 1) {
    launch_fused(launcher, *fused, problem, delta);
  } else {
    launch_separately(launcher, problem, group_parts, delta);
  }
  staging.finish();
  return problem.grad.delta;
}

}  // namespace

const Backend kSm90Backend{
    ONEFLASH_BACKEND_SM90, "sm90", "sm90_forward", refusal, forward, backward};

}  // namespace oneflash::cuda
