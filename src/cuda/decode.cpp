// The host side of the kernel for few queries. It counts as part of the mma back end, but is the
// first choice on Hopper too.
#include "cuda/backends.h"
#include "cuda/shared_steps.h"
#include "kernels/decode/layout.h"

namespace oneflash::cuda {
namespace {

constexpr int64_t kMostRows = 64;  // for a key head; beyond this the tensor cores are the limit
constexpr int32_t kLeastKeysToSplit = 384;  // below this, a second launch costs more than it saves
constexpr int32_t kMostSequencesToSplit = 4096;  // every block reads every length

// Where V is the first columns of K, the rest of K is a head of its own and q's first columns are
// qv.
Problem with_shared_values_apart(const Problem& problem) {
  const Tensor& k = problem.k;
  const Tensor& v = problem.v;
  if (problem.qv.present() || problem.head_dim <= problem.value_dim || problem.value_dim <= 256 ||
      k.data != v.data || k.batch_stride != v.batch_stride || k.row_stride != v.row_stride ||
      k.head_stride != v.head_stride) {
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

const Kernel* choose_kernel(const Device& device, const Problem& problem) {
  const int variant = chosen_variant();
  const Kernel* best = nullptr;
  for (const Kernel* kernel : device.kernels("decode")) {
    const KernelSpec& spec = kernel->spec;
    if (spec.dtype == problem.k.dtype && spec.latent == problem.qv.present() &&
        spec.head_dim >= problem.head_dim && spec.value_dim >= problem.value_dim) {
      if (best == nullptr) best = kernel;
      if (spec.variant == variant && spec.variant != 0 && spec.head_dim == best->spec.head_dim) {
        return kernel;
      }
    }
  }
  return best;
}

// Lengths on the device are unknown here, so a packed batch counts as sequences of the mean length.
int64_t typical_rows(const Problem& problem) {
  const RowLayout& layout = problem.queries;
  return int64_t{layout.packed() ? ceil_div(layout.rows, max_of(problem.batch, 1))
                                 : layout.longest} *
         problem.group;
}

const char* refusal(const Device& device, const Problem& original, oneflash_pass pass) {
  const RowLayout& queries = original.queries;
  // With num_splits == 1, the choice of kernel may not depend on the rest of the batch.
  if (pass != ONEFLASH_FORWARD ||
      typical_rows(original) >
          (original.qv.present() || original.head_dim > 256 ? 4 : 1) * kMostRows ||
      (queries.packed() && original.num_splits == 1) ||
      int64_t{queries.longest} * original.group > INT32_MAX / 2) {
    return "it is for a forward pass with few queries";
  }
  if (original.dropout.active() || original.bias.present() || original.mask.present() ||
      original.tile_mask.tiles.present() || original.q.dtype == DType::kF32) {
    return "it takes no dropout, bias, mask or float32";
  }
  const Problem problem = with_shared_values_apart(original);
  if (!is_aligned(problem.k, problem.head_dim) || !is_aligned(problem.v, problem.value_dim) ||
      choose_kernel(device, problem) == nullptr) {
    return "it needs aligned keys and values of the usual sizes";
  }
  return nullptr;
}

// The kernel writes only the new keys that it reads, and only for sequences that have queries.
bool appends_itself(const Problem& problem) {
  const RowLayout& added = problem.append.layout;
  const RowLayout& queries = problem.queries;
  return problem.append.present() && !added.packed() && !added.used.present() &&
         !queries.packed() && !queries.used.present() && added.rows <= queries.rows &&
         queries.rows > 0 && !problem.window.top_left && problem.head_dim <= 256 &&
         problem.q.dtype != DType::kE4M3;
}

void forward(Launcher& launcher, const Problem& original) {
  const bool appends = appends_itself(original);
  decode::Params params{
      with_shared_values_apart(appends ? original : append_to_cache(launcher, original))};
  const Problem& problem = params.problem;
  const RowLayout& queries = problem.queries;
  const bool ragged = queries.packed() || queries.used.present();
  if (ragged) fill_unused_rows(launcher, problem);
  if (problem.batch == 0 || queries.longest == 0) return;

  const Kernel& kernel = *choose_kernel(launcher.device(), problem);
  // A packed batch that is not a whole number of tokens for each sequence has mostly one.
  const bool mixed = queries.packed() && queries.rows % problem.batch != 0;
  params.row_tiles = static_cast<int32_t>(
      ceil_div<int64_t>(mixed ? problem.group : typical_rows(problem), decode::kRows));
  params.appends = appends;
  params.is_usual = decode::is_usual(problem);
  const auto is_operand = [&](const Tensor& tensor, int32_t columns) {
    return !tensor.present() || (tensor.dtype == problem.k.dtype && is_aligned(tensor, columns));
  };
  params.copies_queries = is_operand(problem.q, problem.head_dim) &&
                          is_operand(problem.qv, problem.value_dim) &&
                          !(appends && problem.append.rotary_dim != 0);
  const int per_multiprocessor =
      min_of(kernel.spec.blocks, launcher.device().shared_bytes() / kernel.shared_bytes);
  const int32_t resident_teams =
      per_multiprocessor * launcher.device().multiprocessors() / params.team_size();
  params.splits = problem.num_splits != 1 && resident_teams > 1 &&
                  problem.batch <= kMostSequencesToSplit &&
                  (problem.keys.longest >= kLeastKeysToSplit || queries.packed());
  params.teams =
      params.splits ? resident_teams : min_of(problem.batch, INT32_MAX / params.team_size());
  const int64_t blocks = int64_t{params.teams} * params.team_size();
  if (!params.splits) {
    launcher.launch_early(kernel, blocks, params);
    return;
  }
  params.joins_by_sequence = !ragged && problem.batch <= params.teams;
  params.join_rows = static_cast<int32_t>(
      min_of<int64_t>(int64_t{queries.longest} * problem.group, decode::kRows));
  const int32_t joins = params.joins_by_sequence ? problem.batch : params.teams;
  params.joins = launcher.allocate<decode::Join>(joins);
  params.partials = launcher.allocate<float>(params.partial_offset(params.teams, 0, 0, 0));
  launcher.launch_early(kernel, blocks, params);
  launcher.launch_early(
      launcher.only_kernel("decode_join"),
      int64_t{joins} * params.team_size() * params.join_rows * params.join_strips(), params);
}

}  // namespace

const Backend kDecodeBackend{
    ONEFLASH_BACKEND_MMA, "mma's decode kernel", "decode", refusal, forward, nullptr};

}  // namespace oneflash::cuda
