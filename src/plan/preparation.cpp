#include "plan/preparation.h"

#include <algorithm>
#include <utility>

#include "kernels/common/plain_lengths.h"
#include "plan/tuning.h"

namespace oneflash::plan {
namespace {

common::UnusedRows unused_rows_of(const Problem& problem, bool of_keys, int32_t padding) {
  const Gradients& grad = problem.grad;
  if (of_keys) {
    return {{{grad.dk, round_up(problem.head_dim, padding), 0.0F},
             {grad.dv, round_up(problem.value_dim, padding), 0.0F}},
            problem.kv_heads,
            true};
  }
  if (!problem.is_backward()) return common::UnusedRows::of_forward(problem);
  return {{{grad.dq, problem.head_dim, 0.0F}, {grad.delta, 1, 0.0F}}, problem.heads, false};
}

}  // namespace

void Preparation::add(Schedule& schedule, const common::SplitCosts& costs) {
  params_.costs = costs;
  add_side(schedule, params_.problem, 1);
}

void Preparation::add(Schedule& schedule, const GqaSplit& parts) {
  add_side(schedule, parts.results(), parts.padding());
}

void Preparation::add_side(Schedule& schedule, const Problem& problem, int32_t padding) {
  if (!has_index_arrays(problem)) return;
  const RowLayout& layout = schedule.rows_are_keys ? problem.keys : problem.queries;
  if (schedule.tile_rows != 0 && (layout.packed() || schedule.split_kv.listed != nullptr)) {
    schedule.slots_in_use = builder_.allocate<uint32_t>(1);
    schedule.table = builder_.allocate<TileSlot>(schedule.slots);
  }
  params_.sides[params_.side_count++] = {schedule,
                                         unused_rows_of(problem, schedule.rows_are_keys, padding)};
}

uint32_t* Preparation::allocate_counters(int64_t count) {
  const int64_t pieces = ceil_div(4 * count, common::Zeros::kPieceBytes);
  params_.counters = {builder_.allocate<std::byte>(pieces * common::Zeros::kPieceBytes), pieces};
  return static_cast<uint32_t*>(params_.counters.data);
}

void Preparation::give_counters(std::initializer_list<Schedule*> schedules, int cluster_blocks) {
  if (std::ranges::all_of(schedules, [&](const Schedule* schedule) {
        return std::cmp_less_equal(schedule->most_split_items(),
                                   builder_.chip().multiprocessors() / cluster_blocks);
      })) {
    return;
  }
  for (uint32_t* next = allocate_counters(std::ssize(schedules)); Schedule * schedule : schedules) {
    schedule->counter = next++;
  }
}

void Preparation::prefetch_keys() {
  const Problem& problem = params_.problem;
  // With these, the last keys may well be hidden.
  if (problem.window.top_left || problem.tile_mask.tiles.present()) return;
  if (!common::has_plain_lengths(problem) || problem.batch == 0) return;
  const int32_t blocks = min_of(tuning::kBlocksToPrefetch, builder_.chip().multiprocessors());
  const int32_t sequences = min_of(problem.batch, blocks * DefaultLayout::kThreads / 32);
  const int32_t key_bytes =
      problem.kv_heads * (problem.head_dim + problem.value_dim) * bytes_of(problem.k.dtype);
  params_.prefetch = {blocks,
                      min_of(tuning::kBytesToPrefetch / key_bytes / sequences, problem.window.left),
                      Divisor(problem.kv_heads)};
}

void Preparation::launch() {
  constexpr int kThreads = DefaultLayout::kThreads;
  int64_t tokens = 0;
  for (const auto& side : std::span(params_.sides, params_.side_count)) {
    const RowLayout& layout = side.unused.of_keys ? params_.problem.keys : params_.problem.queries;
    tokens = max_of(tokens, int64_t{layout.entries} * layout.rows);
  }
  if (params_.side_count == 0 && params_.counters.pieces == 0) return;
  const int64_t filling_blocks = builder_.strided_grid(tokens, kThreads);
  if (params_.sides[0].schedule.split_kv.listed == nullptr) {
    builder_.launch(builder_.helper("prepare"),
                    max_of(params_.side_count, 1) * (1 + filling_blocks), params_,
                    Dependency::kPdl);
    return;
  }
  params_.has_plain_lengths = common::has_plain_lengths(params_.problem);
  builder_.launch(builder_.helper("prepare_splits"),
                  common::PrepareSplitsLayout<KernelSpec{}>::listing_blocks(params_.problem.batch) +
                      filling_blocks + params_.prefetch.blocks,
                  params_, Dependency::kPdl);
}

Schedule schedule_tiles(Builder& builder, const Problem& problem, const TileOrder& order) {
  Schedule schedule = order_tiles(builder.chip(), problem, order);
  if (!has_index_arrays(problem)) return schedule;
  Preparation preparation(builder, problem);
  preparation.add(schedule);
  preparation.launch();
  return schedule;
}

void fill_unused_rows(Builder& builder, const Problem& problem, bool of_keys) {
  Schedule no_tiles{.rows_are_keys = of_keys};
  Preparation preparation(builder, problem);
  preparation.add(no_tiles);
  preparation.launch();
}

void fill_unused_tangents(Builder& builder, const Problem& problem) {
  Problem tangents = problem;
  tangents.out = problem.grad.dout;
  tangents.lse = problem.grad.dlse;
  tangents.empty_lse = 0;
  fill_unused_rows(builder, tangents);
}

}  // namespace oneflash::plan
