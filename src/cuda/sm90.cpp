// The host side of the Hopper back end: what it takes, and its launches.
#include <numeric>

#include "cuda/backends.h"
#include "cuda/bias_gradient.h"
#include "cuda/sm90_choice.h"
#include "cuda/staging.h"
#include "cuda/tensor_maps.h"
#include "kernels/sm90/layout.h"

namespace oneflash::cuda {
namespace {

constexpr int kLeastBoxRows = 8;  // the swizzle's period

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
    // It would widen the whole of the cache's V, whatever part is in use.
    if (problem.cache.paged() || problem.cache.batch_index.present()) {
      return "it takes FP8 only without block_table and cache_batch_idx";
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

void map_tensors(const KernelSpec& spec, sm90::Params& params) {
  const Problem& problem = params.problem;
  const bool by_keys = spec.rows_are_keys();
  params.page_box_rows =
      problem.cache.paged() ? std::gcd(problem.keys.rows, spec.columns) : spec.columns;
  void* spare = by_keys ? problem.k.data : problem.q.data;
  const auto map = [&](const Tensor& tensor, bool key_side, int32_t columns, int box_rows) {
    return key_side ? map_tensor(tensor, extents_of(problem.keys, problem.kv_heads, columns),
                                 keys_are_ragged(problem), box_rows, spare)
                    : map_tensor(tensor, extents_of(problem.queries, problem.heads, columns),
                                 queries_are_ragged(problem), box_rows, spare);
  };
  const bool forward = !spec.dq && !by_keys;
  for (int which = 0; which < 2; ++which) {
    const int32_t columns = which == 0 ? problem.head_dim : problem.value_dim;
    const Tensor& query_operand = which == 0 ? problem.q : problem.grad.dout;
    const Tensor& key_operand = which == 0 ? problem.k : problem.v;
    params.streamed[which] =
        map(by_keys ? query_operand : key_operand, !by_keys, columns, params.page_box_rows);
    if (which == 0 || !forward) {
      params.resident[which] =
          map(by_keys ? key_operand : query_operand, by_keys, columns, sm90::kGroupRows);
    }
    if (spec.resident_stages > 1 && (which == 0 || by_keys)) {
      params.results[which] = map(sm90::result_tensor(problem, spec.dq, by_keys, which), by_keys,
                                  forward ? problem.value_dim : columns, sm90::kGroupRows);
    }
  }
  if (spec.streams_bias) {
    const Extents extents{problem.batch, problem.queries.longest, problem.heads,
                          problem.keys.longest};
    params.bias =
        map_tensor(problem.bias, extents, false, by_keys ? spec.columns : spec.rows, spare);
  }
}

// `params` has its problem and flags set.
void launch(Launcher& launcher, const Kernel& kernel, sm90::Params& params) {
  const KernelSpec& spec = kernel.spec;
  const int multiprocessors = launcher.device().multiprocessors();
  params.schedule =
      schedule_tiles(launcher, params.problem,
                     {spec.rows, spec.rows_are_keys(), multiprocessors, sm90_row_step(spec)});
  if (launcher.rehearsal() || params.schedule.most_items() == 0) return;
  map_tensors(spec, params);
  launcher.launch(kernel, min_of<int64_t>(params.schedule.most_items(), multiprocessors), params);
}

// See sm90::Layout::kSumType.
Tensor widened_values(Launcher& launcher, const Problem& problem) {
  constexpr int kVectorsPerBlock = DefaultLayout::kThreads / 4;
  const Extents extents = extents_of(problem.keys, problem.kv_heads, problem.value_dim);
  const Tensor wide = allocate_tensor(launcher, DType::kF16, extents);
  launcher.launch(launcher.only_kernel("widen"),
                  launcher.strided_grid(extents.vectors(), kVectorsPerBlock),
                  common::CopyParams{problem.v, wide, extents, extents.columns});
  return wide;
}

void forward(Launcher& launcher, const Problem& problem) {
  Staging staging(launcher, problem);
  sm90::Params params{.problem = with_mask_in_tiles(launcher, staging.problem())};
  if (problem.v.dtype == DType::kE4M3) params.problem.v = widened_values(launcher, params.problem);
  launch(launcher, *choose_sm90_kernel(launcher.device(), params.problem, Sm90Job::kForward),
         params);
  staging.finish();
}

void launch_separately(Launcher& launcher, sm90::Params& params) {
  const BiasGradient dbias(launcher, params.problem);
  params.dbias_is_shared = BiasGradient::is_shared(params.problem);
  const auto kernel_for = [&](Sm90Job job) -> const Kernel& {
    return *choose_sm90_kernel(launcher.device(), params.problem, job);
  };
  if (params.problem.center_keys) {
    params.measures_delta = true;
    launch(launcher, kernel_for(Sm90Job::kDq), params);
    params.measures_delta = false;
  }
  launch(launcher, kernel_for(Sm90Job::kDq), params);
  const Kernel& dk_kernel = kernel_for(Sm90Job::kDk);
  launch(launcher, dk_kernel, params);
  if (!dk_kernel.spec.dv) launch(launcher, kernel_for(Sm90Job::kDv), params);
  dbias.finish();
}

void launch_fused(Launcher& launcher, const Kernel& kernel, sm90::Params& params) {
  const Problem& problem = params.problem;
  const int block_rows = kernel.spec.columns;
  const int64_t floats =
      sm90::DqSums::offset(problem, sm90::DqSums::blocks(problem, block_rows), 0);
  params.dq_sums = launcher.allocate<float>(floats);
  launcher.zero_words(params.dq_sums, floats);
  launch(launcher, kernel, params);
  const Schedule blocks = schedule_tiles(launcher, problem, {block_rows, false, 0});
  launcher.launch(launcher.only_kernel("sm90_finish_dq", problem.q.dtype), blocks.most_items(),
                  sm90::FinishParams{problem, blocks, params.dq_sums});
}

Tensor backward(Launcher& launcher, const Problem& problem) {
  Staging staging(launcher, problem);
  sm90::Params params{.problem =
                          with_delta(launcher, with_mask_in_tiles(launcher, staging.problem()))};
  if (const Kernel* fused =
          choose_sm90_kernel(launcher.device(), params.problem, Sm90Job::kAllGradients)) {
    launch_fused(launcher, *fused, params);
  } else {
    launch_separately(launcher, params);
  }
  staging.finish();
  return params.problem.grad.delta;
}

}  // namespace

const Backend kSm90Backend{
    ONEFLASH_BACKEND_SM90, "sm90", "sm90_forward", refusal, forward, backward};

}  // namespace oneflash::cuda
