// The host side of the kernel for few queries. On tensor cores it counts as part of the mma back
// end, but competes on Hopper too. Without them it is part of simt.
#include "kernels/decode/layout.h"
#include "plan/backends.h"
#include "plan/preparation.h"
#include "plan/staging.h"
#include "plan/tuning.h"

namespace oneflash::plan {
namespace {

constexpr int64_t kMostRows = 256;  // for a key head; beyond this the tensor cores are the limit
constexpr int64_t kMostRowsUnsplit = 64;         // with num_splits == 1, where the first offer wins
constexpr int32_t kMostSequencesToSplit = 4096;  // every block reads every length

// MLA: where V is the first columns of K, the rest of K is a head of its own and q's first columns
// are qv.
Problem with_shared_values_apart(const Problem& problem) {
  if (problem.qv.present() || problem.head_dim <= problem.value_dim || problem.value_dim <= 256 ||
      !problem.values_are_in_keys()) {
    return problem;
  }
  Problem apart = problem;
  apart.qv = problem.q;
  apart.head_dim -= problem.value_dim;
  for (Tensor* tensor : {&apart.q, &apart.k}) {
    tensor->data =
        tensor->at<uint8_t>(0, 0, 0, int64_t{problem.value_dim} * bytes_of(tensor->dtype));
  }
  return apart;
}

Request request_for(const Problem& problem, Path path, bool any_layout) {
  const char* on_tensor_cores = problem.qv.present() ? "decode_mla" : "decode";
  Request request = Request::of(path == Path::kSimtDecode ? "simt_decode" : on_tensor_cores,
                                problem.k.dtype, problem);
  if (any_layout) request.features = request.features | Features{Feature::kAnyLayout};
  return request;
}

// The kernel writes only the new keys that it reads, and only for sequences that have queries.
bool appends_itself(const Problem& problem) {
  const RowLayout& added = problem.append.layout;
  const RowLayout& queries = problem.queries;
  return problem.append.present() && !is_ragged(added) && !is_ragged(queries) &&
         added.rows <= queries.rows && queries.rows > 0 && !problem.window.top_left &&
         problem.head_dim <= 256 && problem.q.dtype != DType::kE4M3;
}

bool copies_inputs(const Problem& problem, bool appends) {
  const auto is_operand = [&](const Tensor& tensor, int32_t columns) {
    return !tensor.present() || (tensor.dtype == problem.k.dtype && is_aligned(tensor, columns));
  };
  const Append& append = problem.append;
  return is_operand(problem.q, problem.head_dim) && is_operand(problem.qv, problem.value_dim) &&
         (!appends || (append.rotary_dim == 0 && is_operand(append.k, problem.head_dim) &&
                       is_operand(append.v, problem.value_dim)));
}

// See decode::is_plain. No block of those kernels has fewer keys than rows.
bool needs_any_layout(const Problem& problem) {
  const RowLayout& queries = problem.queries;
  const int32_t groups =
      is_ragged(queries) ? 1 + queries.longest * problem.group / decode::kRows : 1;
  const int32_t cost = decode::kCharge + 1 + problem.keys.longest / decode::kRows;
  return !copies_inputs(problem, appends_itself(problem)) || problem.out.column_stride != 1 ||
         1.0 * problem.batch * groups * cost > INT32_MAX / 2;
}

bool has_aligned_cache(const Problem& problem) {
  return is_aligned(problem.k, problem.head_dim) && is_aligned(problem.v, problem.value_dim);
}

std::optional<Refusal> offer(const CostModel& model, Contest& contest, Path path) {
  const Problem& original = model.problem();
  const RowLayout& queries = original.queries;
  const bool unsplit = original.num_splits == 1;
  const bool wide = original.qv.present() || original.head_dim > 256;
  // With num_splits == 1, the choice of kernel may not depend on the rest of the batch.
  if (original.is_backward() ||
      decode_rows(original) > (unsplit && !wide ? kMostRowsUnsplit : kMostRows) ||
      (queries.packed() && unsplit) || int64_t{queries.longest} * original.group > INT32_MAX / 2) {
    return Refusal{"it is for a forward pass with few queries"};
  }
  if (path == Path::kDecode && original.q.dtype == DType::kF32) {
    return Refusal{"it takes no float32 queries"};
  }
  const Problem problem = with_shared_values_apart(original);
  const bool can_stage =
      !wide && (problem.head_dim | problem.value_dim) % head_size_multiple(problem) == 0;
  if (!has_aligned_cache(problem) && !can_stage) {
    return Refusal{"it needs keys and values in aligned pieces of 16 bytes"};
  }
  const Request request = request_for(problem, path, needs_any_layout(problem));
  const Kernel* kernel = select(model.chip(), request);
  if (kernel == nullptr) return Refusal{nullptr, request};

  // As many splits as fit the GPU at once.
  const int32_t splits = model.slots_of(*kernel) / (problem.kv_heads * decode_row_tiles(problem));
  const bool split_kv = !unsplit && splits > 1 && problem.batch <= kMostSequencesToSplit &&
                        (problem.keys.longest >= tuning::kLeastKeysToSplit || queries.packed());
  contest.offer({.path = path, .kernel = kernel, .splits = split_kv ? splits : 1});
  return std::nullopt;
}

std::optional<Refusal> offer_on_tensor_cores(const CostModel& model, Contest& contest) {
  return offer(model, contest, Path::kDecode);
}

std::optional<Refusal> offer_by_fma(const CostModel& model, Contest& contest) {
  if (contest.has_offer(Path::kDecode) || model.chip().kernels("simt_decode").empty()) {
    return std::nullopt;
  }
  // The model has only guesses of these kernels' times, so they compete where they clearly gain.
  const Band& typical = model.sequence();
  if (model.problem().num_splits != 1 && typical.queries - 1 > typical.keys / 4) {
    return std::nullopt;
  }
  return offer(model, contest, Path::kSimtDecode);
}

// Sets out the second launch, and returns its blocks.
int64_t plan_combine(Builder& builder, decode::Params& params, bool ragged) {
  constexpr int32_t kLongSequences = 4;  // that a large batch is expected to be shared out among
  constexpr int64_t kCombineWarps = 64;  // for each multiprocessor
  const Problem& problem = params.problem;
  const int32_t splits = params.splits.value();
  params.combines_by_sequence = !ragged && problem.batch <= splits;
  params.combine_count = params.combines_by_sequence ? problem.batch : splits;
  params.combines = builder.allocate<decode::Combine>(params.combine_count);
  params.partials = builder.allocate<float>(params.partial_offset(splits, 0, 0, 0));
  params.combine_rows = Divisor(min_of(problem.queries.longest * problem.group, decode::kRows));

  // As wide as lets one trip to memory fetch all the parts, but not below a sector of 32 bytes, nor
  // so narrow that the warps must queue for longer than the trips would take.
  const int32_t parts = ceil_div(splits, min_of(problem.batch, kLongSequences));
  const int64_t rows =
      int64_t{params.combine_count} * params.split_blocks.value() * params.combine_rows.value();
  const int64_t most_warps = kCombineWarps * builder.chip().multiprocessors();
  const auto strips = [&](int lanes_log2) { return ceil_div(problem.value_dim, 4 << lanes_log2); };
  int32_t& lanes_log2 = params.strip_lanes_log2;
  lanes_log2 = 5;
  while (lanes_log2 > 1 && (32 >> lanes_log2) * decode::kPartsInFlight < parts &&
         rows * strips(lanes_log2 - 1) <= most_warps) {
    --lanes_log2;
  }
  params.combine_strips = Divisor(strips(lanes_log2));
  return ceil_div<int64_t>(rows * strips(lanes_log2), decode::kWarps);
}

// The one that fits a multiprocessor's registers beside the kernel; see the manifest.
const Kernel& combine_for(Builder& builder, const KernelSpec& spec) {
  if (!decode::is_plain(spec)) return builder.helper("decode_combine");
  const bool is_large = spec.has(Feature::kVarlenQ) || spec.has(Feature::kMask);
  return builder.helper(is_large ? "decode_small_combine" : "decode_plain_combine", spec.dtype);
}

void launch(Builder& builder, const Problem& ready, const Choice& choice, bool appends) {
  decode::Params params{with_shared_values_apart(ready)};
  const Problem& problem = params.problem;
  const RowLayout& queries = problem.queries;
  const bool ragged = is_ragged(queries);
  const bool is_empty = problem.batch == 0 || queries.longest == 0;
  params.fills_unused_rows = ragged && !is_empty && choice.splits > 1;
  params.unused_rows = common::UnusedRows::of_forward(problem);
  if (ragged && !params.fills_unused_rows) fill_unused_rows(builder, problem);
  if (is_empty) return;

  const int32_t row_tiles = decode_row_tiles(problem);
  const int32_t split_blocks = problem.kv_heads * row_tiles;
  params.group = Divisor(problem.group);
  params.row_tiles = Divisor(row_tiles);
  params.split_blocks = Divisor(split_blocks);
  params.appends = appends;
  params.copies_inputs = copies_inputs(problem, appends);

  const Kernel& kernel = *choice.kernel;
  params.split_kv = choice.splits > 1;
  const int32_t splits =
      params.split_kv ? choice.splits : min_of(problem.batch, INT32_MAX / split_blocks);
  params.splits = Divisor(splits);
  const int64_t combine_blocks = params.split_kv ? plan_combine(builder, params, ragged) : 0;
  builder.launch(kernel, int64_t{splits} * split_blocks, params, Dependency::kPdl);
  if (!params.split_kv) return;
  builder.launch(combine_for(builder, kernel.spec), combine_blocks, params,
                 params.fills_unused_rows ? Dependency::kEarlyItems : Dependency::kPdl);
}

// A misaligned cache is copied, so that a view gets the kernel, and so the bits, of a dense one.
void forward(Builder& builder, const Problem& original, const Choice& choice) {
  const bool aligned = has_aligned_cache(with_shared_values_apart(original));
  if (aligned && appends_itself(original)) return launch(builder, original, choice, true);
  const Problem appended = append_to_cache(builder, original);
  if (aligned) return launch(builder, appended, choice, false);
  Staging staging(builder, appended);
  launch(builder, staging.problem(), choice, false);
  staging.finish();
}

}  // namespace

const Backend kDecodeBackend{
    ONEFLASH_BACKEND_MMA, "mma's decode kernel", "decode", offer_on_tensor_cores, forward, nullptr};
const Backend kSimtDecodeBackend{
    ONEFLASH_BACKEND_SIMT, "simt's decode kernel", "simt_decode", offer_by_fma, forward, nullptr};

}  // namespace oneflash::plan
