// The host's part of the kernels that the mma and simt back ends have in common.
#pragma once

#include "cuda/launcher.h"
#include "kernels/blockwise/layout.h"

namespace oneflash::cuda {

enum class Product { kOut, kDq, kDk, kDv };

inline bool produces(const KernelSpec& spec, Product product) {
  return product == Product::kOut || (product == Product::kDq && spec.dq) ||
         (product == Product::kDk && spec.dk) || (product == Product::kDv && spec.dv);
}

// Schedules and launches a kernel. `params` has its problem and flags set.
void launch_blockwise(Launcher& launcher, const Kernel& kernel, blockwise::Params params);

// Writes grad.dbias, with any softcap and in a fixed order. Needs grad.delta and a mask in tiles.
void launch_exact_bias_gradient(Launcher& launcher, const Problem& problem);

}  // namespace oneflash::cuda
