// The Hopper back end: its limits, its tensor maps and its launches.
#include "plan/sm90.h"

#include <numeric>

#include "plan/tuning.h"

namespace oneflash::plan {
namespace hopper {
namespace {

bool keys_are_ragged(const Problem& problem) {
  return is_ragged(problem.keys) || problem.cache.paged() || problem.cache.leftpad.present();
}

bool streams_bias(const Problem& problem) {
  return problem.bias.dtype == problem.q.dtype && problem.bias.column_stride != 0 &&
         !problem.bias_is_per_key() && max_of(problem.head_dim, problem.value_dim) <= 128 &&
         problem.keys.longest > 0 && problem.queries.longest > 0;
}

std::optional<Refusal> offer(const CostModel& model, Contest& contest) {
  if (contest.has_offer(Path::kWgmma)) return std::nullopt;
  const Problem& problem = model.problem();
  // A misaligned tensor will be copied, and the copy can always be mapped.
  const auto mappable = [](const Tensor& tensor, const RowLayout& layout, int32_t columns) {
    return !tensor.present() || !is_aligned(tensor, columns) || allows_ragged_map(tensor, layout);
  };
  const Gradients& grad = problem.grad;
  const auto all_mappable = [&](const RowLayout& layout, const Tensor& first,
                                const Tensor& second) {
    return mappable(first, layout, problem.head_dim) && mappable(second, layout, problem.value_dim);
  };
  if ((is_ragged(problem.queries) && !(all_mappable(problem.queries, problem.q, problem.out) &&
                                       all_mappable(problem.queries, grad.dq, grad.dout))) ||
      (keys_are_ragged(problem) && !(all_mappable(problem.keys, problem.k, problem.v) &&
                                     all_mappable(problem.keys, grad.dk, grad.dv)))) {
    return Refusal{
        "with lengths on the device it needs batch strides that are multiples of the row strides"};
  }
  return problem.is_backward() ? offer_backward(model, contest) : offer_forward(model, contest);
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
  const Side queries{
      problem.queries, problem.heads, is_ragged(problem.queries), {&problem.q, &problem.grad.dout}};
  const Side keys{problem.keys,
                  problem.kv_heads / params.gqa_splits,
                  keys_are_ragged(problem),
                  {&problem.k, &problem.v}};
  const Side& rows = by_keys ? keys : queries;
  const Side& streamed = by_keys ? queries : keys;
  void* spare = rows.operands[0]->data;
  const auto map = [&](const Side& side, const Tensor& tensor, int32_t columns, int box_rows) {
    const GqaPacking& packing = params.schedule.packing;
    const Box box = spec.split_kv && &side == &queries ? Box{packing.tokens, packing.heads.value()}
                                                       : Box{box_rows};
    return map_tensor(tensor, extents_of(side.layout, side.heads, columns), side.ragged, box,
                      spare);
  };

  if (problem.cache.paged()) params.page_rows = Divisor(problem.keys.rows);
  params.page_box_rows =
      problem.cache.paged() ? std::gcd(problem.keys.rows, spec.columns) : spec.columns;
  const int32_t widths[2] = {problem.head_dim, problem.value_dim};
  const int streamed_maps = spec.has(Feature::kOddPages) ? 0 : spec.promotion_blocks != 0 ? 1 : 2;
  for (int which = 0; which < streamed_maps; ++which) {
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
            map_tensor(problem.bias, extents, false, {by_keys ? spec.columns : spec.rows}, spare));
  }
}

// Memory limits short tiles, and the hints slow it.
bool gains_from_hints(const Problem& problem, const Schedule& schedule) {
  const Band typical = typical_sequence(problem);
  return (schedule.rows_are_keys ? typical.queries : typical.keys) > tuning::kLongestShortStream &&
         !shares_lines(problem);
}

}  // namespace

Request request_for(std::string_view family, const Problem& problem, Job job) {
  Request request = Request::of(family, problem.q.dtype, problem, job);
  request.streams_bias = streams_bias(problem);
  return request;
}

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

void set_map(sm90::Params& params, int place, const PlannedMap& planned) {
  params.maps[place] = planned.map;
  params.addressing[place] = planned.addressing;
}

void launch(Builder& builder, const Step& step, sm90::Params& params) {
  // A block without a tile of the fused backward still has sums to clear and round.
  const uint32_t items = max_of(step.schedule.most_split_items(), params.dq.blocks.most_items());
  const int cluster = step.kernel == nullptr ? 1 : step.kernel->cluster_blocks;
  const auto blocks = min_of<int64_t>(items, builder.chip().multiprocessors() / cluster) * cluster;
  if (blocks == 0) return;
  params.schedule = step.schedule;
  params.dense_order = dense_order_of(params.problem, params.schedule);
  params.dq.dense_order = dense_order_of(params.problem, params.dq.blocks);
  params.hints_to_l2 = gains_from_hints(params.problem, step.schedule);
  map_tensors(step.kernel->spec, params);
  builder.launch(*step.kernel, blocks, params,
                 params.runs_beside ? Dependency::kIndependent : Dependency::kPdl);
}

}  // namespace hopper

const Backend kSm90Backend{ONEFLASH_BACKEND_SM90, "sm90",          "sm90_forward",
                           hopper::offer,         hopper::forward, hopper::backward};

}  // namespace oneflash::plan
