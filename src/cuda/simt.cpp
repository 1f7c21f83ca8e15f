// The host side of the back end without tensor cores, which takes every call as it comes.
#include "cuda/backends.h"
#include "cuda/blockwise.h"
#include "cuda/shared_steps.h"

namespace oneflash::cuda {
namespace {

// The first kernel whose slice holds `columns`, or else the last.
const Kernel& choose_kernel(const Launcher& launcher, Product product, int32_t columns) {
  const char* family = product == Product::kOut ? "simt_forward" : "simt_backward";
  const Kernel* chosen = &launcher.only_kernel(family);
  for (const Kernel* kernel : launcher.device().kernels(family)) {
    if (!produces(kernel->spec, product)) continue;
    chosen = kernel;
    if (kernel->spec.slice >= columns) break;
  }
  return *chosen;
}

const char* refusal(const Device& /*device*/, const Problem& /*problem*/, oneflash_pass /*pass*/) {
  return nullptr;
}

void forward(Launcher& launcher, const Problem& problem) {
  launch_blockwise(launcher, choose_kernel(launcher, Product::kOut, problem.value_dim),
                   {.problem = with_mask_in_tiles(launcher, problem)});
}

Tensor backward(Launcher& launcher, const Problem& given) {
  Problem problem = with_mask_in_tiles(launcher, given);
  plan_delta(launcher, problem).launch();
  if (problem.center_keys) {
    launch_blockwise(launcher, choose_kernel(launcher, Product::kDq, 0),
                     {.problem = problem, .measures_delta = true});
  }
  launch_blockwise(launcher, choose_kernel(launcher, Product::kDq, problem.head_dim),
                   {.problem = problem});
  launch_blockwise(
      launcher, choose_kernel(launcher, Product::kDk, max_of(problem.head_dim, problem.value_dim)),
      {.problem = problem});
  if (problem.grad.dbias.present()) launch_exact_bias_gradient(launcher, problem);
  return problem.grad.delta;
}

}  // namespace

const Backend kSimtBackend{
    ONEFLASH_BACKEND_SIMT, "simt", "simt_forward", refusal, forward, backward};

}  // namespace oneflash::cuda
