// The host side of the Hopper back end: which kernels serve a call, and their launches.
#include <cstdlib>
#include <numeric>

#include "core/visibility.h"
#include "cuda/backends.h"
#include "cuda/bias_gradient.h"
#include "cuda/staging.h"
#include "cuda/tensor_maps.h"
#include "kernels/sm90/layout.h"

namespace oneflash::cuda {
namespace {

constexpr int kLeastBoxRows = 8;  // the swizzle's period

enum class Result { kOut, kDq, kDk, kDv };

bool produces(const KernelSpec& spec, Result result) {
  return result == Result::kOut || (result == Result::kDq && spec.dq) ||
         (result == Result::kDk && spec.dk) || (result == Result::kDv && spec.dv);
}

// Options index their arrays by row, so their tiles must not start below row 0.
int32_t row_step(const KernelSpec& spec) { return spec.options ? spec.rows : sm90::kGroupRows; }

// Roughly the clock cycles that a kernel takes, from the tiles and blocks of a typical sequence.
double estimated_cycles(const Device& device, const Problem& problem, const KernelSpec& spec) {
  const bool by_keys = spec.rows_are_keys();
  const auto typical = [&](const RowLayout& layout) {
    return max_of(1, layout.packed() && !problem.cache.paged()
                         ? min_of(layout.longest, layout.rows / max_of(problem.batch, 1))
                         : layout.longest);
  };
  const Band band{problem.window, typical(problem.queries), typical(problem.keys)};
  const int32_t rows = by_keys ? band.keys : band.queries;
  const int32_t tiles = ceil_div(rows, spec.rows);
  constexpr int32_t kSamples = 8;
  const int32_t samples = min_of(tiles, kSamples);
  double blocks = 0;
  for (int32_t sample = 0; sample < samples; ++sample) {
    const int32_t passed = static_cast<int32_t>(int64_t{tiles} * (2 * sample + 1) / (2 * samples)) * spec.rows;
    const int32_t first = by_keys ? passed : round_up(rows, row_step(spec)) - spec.rows - passed;
    const Range span{max_of(first, 0), min_of(first + spec.rows, rows)};
    const Range seen = by_keys ? band.seen_by_any<true>(span) : band.seen_by_any<false>(span);
    blocks += max_of(1, blocks_touching(seen, spec.columns).size());
  }
  blocks *= (by_keys ? problem.group : 1) / static_cast<double>(samples);

  // For each score: the tensor cores' time, and what the exponentials add to it. Three warpgroups
  // hide more of those than two, and longer blocks spread each turn's fixed cost further.
  const int depth = spec.head_dim + spec.value_dim;
  const double per_score = depth / 2048.0 + (spec.rows == 128 ? 1.5 : 0.5) / depth + 1.0 / spec.columns;
  const double per_tile = spec.rows * (blocks * spec.columns * per_score + 10.0);
  const double items = static_cast<double>(tiles) * problem.batch * (by_keys ? problem.kv_heads : problem.heads);
  const double rounds = items / device.multiprocessors();
  return per_tile * (problem.window.bounded() ? max_of(rounds, 1.0) : __builtin_ceil(rounds));
}

// The quickest kernel that takes the call, or null.
const Kernel* choose_kernel(const Device& device, const Problem& problem, Result result) {
  const bool options = problem.has_score_options() || problem.window.chunk != 0 || (result == Result::kDq && problem.center_keys);
  const char* wanted = std::getenv("ONEFLASH_VARIANT");
  const int id = wanted ? std::atoi(wanted) : 0;
  const Kernel* best = nullptr;
  double best_cycles = 0;
  for (const Kernel* kernel : device.kernels(result == Result::kOut ? "sm90_forward" : "sm90_backward")) {
    const KernelSpec& spec = kernel->spec;
    if (spec.dtype != problem.q.dtype || spec.options != options || !produces(spec, result) ||
        spec.head_dim < problem.head_dim || spec.value_dim < problem.value_dim) {
      continue;
    }
    // The manifest lists head sizes in rising order, and only the first that fits is considered.
    if (best != nullptr && (spec.head_dim != best->spec.head_dim || spec.value_dim != best->spec.value_dim)) {
      continue;
    }
    if (spec.id != 0 && spec.id == id) return kernel;
    if (spec.id != 0) continue;
    if (best == nullptr) {
      best = kernel;
      continue;
    }
    // Timing-based choices would make a sequence's bits depend on its batch.
    if (problem.num_splits == 1) break;
    if (best_cycles == 0) best_cycles = estimated_cycles(device, problem, best->spec);
    if (const double cycles = estimated_cycles(device, problem, spec); cycles < best_cycles) {
      best = kernel;
      best_cycles = cycles;
    }
  }
  return best;
}

bool queries_are_ragged(const Problem& problem) {
  return problem.queries.packed() || problem.queries.used.present();
}

bool keys_are_ragged(const Problem& problem) {
  return problem.keys.packed() || problem.keys.used.present() || problem.cache.paged() ||
         problem.cache.leftpad.present();
}

const char* refusal(const Device& device, const Problem& problem, oneflash_pass pass) {
  const bool forward = pass == ONEFLASH_FORWARD;
  if (problem.q.dtype != problem.k.dtype || problem.q_descale.present() ||
      problem.k_descale.present() || problem.v_descale.present()) {
    return "it takes neither mixed types nor descales";
  }
  if (choose_kernel(device, problem, forward ? Result::kOut : Result::kDq) == nullptr) {
    return "it takes float16 and bfloat16 with head sizes up to 256";
  }
  if (problem.qv.present()) return "it does not take qv";
  if (problem.cache.paged() && (problem.keys.rows % kLeastBoxRows != 0 || problem.cache.leftpad.present())) {
    return "its pages must be multiples of 8 rows, without cache_leftpad";
  }
  // A misaligned tensor will be copied, and the copy can always be mapped.
  const auto mappable = [](const Tensor& tensor, const RowLayout& layout, int32_t columns) {
    return !tensor.present() || !is_aligned(tensor, columns) || allows_ragged_map(tensor, layout);
  };
  const Gradients& grad = problem.grad;
  const auto all_mappable = [&](const RowLayout& layout, const Tensor& first, const Tensor& second) {
    return mappable(first, layout, problem.head_dim) && mappable(second, layout, problem.value_dim);
  };
  if ((queries_are_ragged(problem) && !(all_mappable(problem.queries, problem.q, problem.out) &&
                                        all_mappable(problem.queries, grad.dq, grad.dout))) ||
      (keys_are_ragged(problem) && !(all_mappable(problem.keys, problem.k, problem.v) &&
                                     all_mappable(problem.keys, grad.dk, grad.dv)))) {
    return "with lengths on the device it needs batch strides that are multiples of the row strides";
  }
  if (problem.grad.dbias.present()) {
    if (problem.softcap != 0.0F) return "it has no dbias under a softcap";
    if (problem.deterministic && BiasGradient::is_shared(problem)) {
      return "it sums a broadcast dbias in no fixed order";
    }
  }
  return nullptr;
}

// `params` has its problem and flags set.
void launch(Launcher& launcher, const Kernel& kernel, sm90::Params& params) {
  const Problem& problem = params.problem;
  const KernelSpec& spec = kernel.spec;
  const bool by_keys = spec.rows_are_keys();
  const int multiprocessors = launcher.device().multiprocessors();
  params.schedule = schedule_tiles(launcher, problem, {spec.rows, by_keys, multiprocessors, row_step(spec)});
  if (launcher.rehearsal() || params.schedule.most_items() == 0) return;

  params.page_box_rows = problem.cache.paged() ? std::gcd(problem.keys.rows, spec.columns) : spec.columns;
  void* spare = by_keys ? problem.k.data : problem.q.data;
  const auto map = [&](const Tensor& tensor, bool key_side, int32_t columns, int box_rows) {
    return key_side ? map_tensor(tensor, extents_of(problem.keys, problem.kv_heads, columns), keys_are_ragged(problem), box_rows, spare)
                    : map_tensor(tensor, extents_of(problem.queries, problem.heads, columns), queries_are_ragged(problem), box_rows, spare);
  };
  const bool forward = !spec.dq && !by_keys;
  for (int which = 0; which < 2; ++which) {
    const int32_t columns = which == 0 ? problem.head_dim : problem.value_dim;
    const Tensor& query_operand = which == 0 ? problem.q : problem.grad.dout;
    const Tensor& key_operand = which == 0 ? problem.k : problem.v;
    params.streamed[which] = map(by_keys ? query_operand : key_operand, !by_keys, columns, params.page_box_rows);
    if (which == 0 || !forward) {
      params.resident[which] = map(by_keys ? key_operand : query_operand, by_keys, columns, sm90::kGroupRows);
    }
    if (spec.resident_stages > 1 && (which == 0 || by_keys)) {
      params.results[which] = map(sm90::result_tensor(problem, spec.dq, by_keys, which), by_keys,
                                  forward ? problem.value_dim : columns, sm90::kGroupRows);
    }
  }
  launcher.launch(kernel, min_of<int64_t>(params.schedule.most_items(), multiprocessors), params);
}

void forward(Launcher& launcher, const Problem& problem) {
  Staging staging(launcher, problem);
  sm90::Params params{.problem = with_mask_in_tiles(launcher, staging.problem())};
  launch(launcher, *choose_kernel(launcher.device(), params.problem, Result::kOut), params);
  staging.finish();
}

Tensor backward(Launcher& launcher, const Problem& problem) {
  Staging staging(launcher, problem);
  sm90::Params params{.problem = with_delta(launcher, with_mask_in_tiles(launcher, staging.problem()))};
  const BiasGradient dbias(launcher, params.problem);
  params.dbias_is_shared = BiasGradient::is_shared(problem);
  const auto kernel_for = [&](Result result) -> const Kernel& {
    return *choose_kernel(launcher.device(), params.problem, result);
  };
  if (problem.center_keys) {
    params.measures_delta = true;
    launch(launcher, kernel_for(Result::kDq), params);
    params.measures_delta = false;
  }
  launch(launcher, kernel_for(Result::kDq), params);
  const Kernel& dk_kernel = kernel_for(Result::kDk);
  launch(launcher, dk_kernel, params);
  if (!dk_kernel.spec.dv) launch(launcher, kernel_for(Result::kDv), params);
  dbias.finish();
  staging.finish();
  return params.problem.grad.delta;
}

}  // namespace

const Backend kSm90Backend{ONEFLASH_BACKEND_SM90, "sm90", "sm90_forward", refusal, forward, backward};

}  // namespace oneflash::cuda
