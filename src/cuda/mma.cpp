// The host side of the mma.sync back end: which kernels serve a call, and their launches.
#include "core/error.h"
#include "cuda/backends.h"
#include "cuda/bias_gradient.h"
#include "cuda/blockwise.h"
#include "cuda/staging.h"
#include "kernels/mma/layout.h"

namespace oneflash::cuda {
namespace {

// FP8 values are widened on their way into shared memory.
DType product_type(const Problem& problem) {
  return problem.q.dtype == DType::kE4M3 ? DType::kBF16 : problem.q.dtype;
}

// Whether the call needs a kernel built with `options`, which also has the rarer ways to load.
bool needs_options(const Problem& problem) {
  return problem.has_score_options() || problem.cache.paged() || problem.k.dtype == DType::kE4M3 ||
         problem.q_descale.present() || problem.k_descale.present() || problem.v_descale.present();
}

// The first of the family's kernels that takes the call, or null. A wide one has no head size.
const Kernel* find_kernel(const Device& device, std::string_view family, const Problem& problem,
                          Product product) {
  const bool options = needs_options(problem);
  for (const Kernel* kernel : device.kernels(family)) {
    const KernelSpec& spec = kernel->spec;
    const bool holds =
        spec.head_dim == 0 || (spec.head_dim >= problem.head_dim &&
                               spec.value_dim >= problem.value_dim && !problem.qv.present());
    if (holds && spec.dtype == product_type(problem) && produces(spec, product) &&
        (spec.options || !options)) {
      return kernel;
    }
  }
  return nullptr;
}

const Kernel* choose_kernel(const Device& device, const Problem& problem, Product product) {
  const bool forward = product == Product::kOut;
  const Kernel* resident =
      find_kernel(device, forward ? "mma_forward" : "mma_backward", problem, product);
  if (resident != nullptr) return resident;
  return find_kernel(device, forward ? "mma_wide_forward" : "mma_wide_backward", problem, product);
}

// Only a build with ONEFLASH_KERNEL_FILTER can lack one.
const Kernel& require(const Kernel* kernel) {
  if (kernel == nullptr) fail(ONEFLASH_UNSUPPORTED, "this build lacks an mma kernel for the call");
  return *kernel;
}

const char* refusal(const Device& device, const Problem& problem, oneflash_pass /*pass*/) {
  if (choose_kernel(device, problem, Product::kOut) == nullptr) {
    return "before sm_80 its queries must be float16";
  }
  if (problem.q.dtype == DType::kF32 && problem.k.dtype != DType::kF32) {
    return "it reads float8 keys under 16-bit or float8 queries only";
  }
  return nullptr;
}

void forward(Launcher& launcher, const Problem& problem) {
  Staging staging(launcher, problem);
  launch_blockwise(launcher,
                   require(choose_kernel(launcher.device(), staging.problem(), Product::kOut)),
                   {.problem = with_mask_in_tiles(launcher, staging.problem())});
  staging.finish();
}

// All three gradients from one kernel, with dq summed in no fixed order.
void run_fused(Launcher& launcher, const Kernel& kernel, const Problem& problem) {
  const auto layout = mma::QuerySums::of(problem.queries, kernel.spec);
  auto* sums = launcher.allocate<float>(layout.size(problem.heads));
  launcher.zero_words(sums, layout.size(problem.heads));
  launch_blockwise(launcher, kernel, {.problem = problem, .dq_sums = sums});
  launcher.launch(
      require(find_kernel(launcher.device(), "mma_finish", problem, Product::kOut)),
      launcher.strided_grid(layout.token_groups * problem.heads, DefaultLayout::kThreads / 32),
      mma::FinishParams{problem, layout, sums});
  schedule_tiles(launcher, problem, {kernel.spec.rows, false});  // fills the rows of no sequence
}

// dq, and dbias if it is wanted.
void run_dq(Launcher& launcher, const Kernel& kernel, Problem problem) {
  const bool shared = problem.grad.dbias.present() && BiasGradient::is_shared(problem);
  if (problem.grad.dbias.present() &&
      (problem.softcap != 0.0F || (shared && problem.deterministic))) {
    launch_exact_bias_gradient(launcher, problem);
    problem.grad.dbias = {};
  }
  const BiasGradient dbias(launcher, problem);
  launch_blockwise(launcher, kernel, {.problem = problem, .dbias_is_shared = shared});
  dbias.finish();
}

Tensor backward(Launcher& launcher, const Problem& given) {
  Staging staging(launcher, given);
  Problem problem = with_mask_in_tiles(launcher, staging.problem());
  plan_delta(launcher, problem).launch();
  const auto kernel_for = [&](Product product) -> const Kernel& {
    return require(choose_kernel(launcher.device(), problem, product));
  };
  if (problem.center_keys) {
    launch_blockwise(launcher, kernel_for(Product::kDq),
                     {.problem = problem, .measures_delta = true});
  }
  const Kernel* fused = find_kernel(launcher.device(), "mma_fused", problem, Product::kDk);
  if (fused != nullptr && !problem.deterministic && !problem.grad.dbias.present()) {
    run_fused(launcher, *fused, problem);
  } else {
    run_dq(launcher, kernel_for(Product::kDq), problem);
    const Kernel& dk_kernel = fused != nullptr ? *fused : kernel_for(Product::kDk);
    launch_blockwise(launcher, dk_kernel, {.problem = problem});
    if (!dk_kernel.spec.dv) {
      launch_blockwise(launcher, kernel_for(Product::kDv), {.problem = problem});
    }
  }
  staging.finish();
  return problem.grad.delta;
}

}  // namespace

const Backend kMmaBackend{ONEFLASH_BACKEND_MMA, "mma", "mma_forward", refusal, forward, backward};

}  // namespace oneflash::cuda
