// The host's part of the kernels that the mma and simt back ends have in common.
#pragma once

#include "kernels/blockwise/layout.h"
#include "plan/builder.h"
#include "plan/choice.h"

namespace oneflash::plan {

// Schedules and launches a kernel. `params` has its problem and flags set.
void launch_blockwise(Builder& builder, const Kernel& kernel, blockwise::Params params);

// The whole forward on tensor cores: copies of misaligned views, masks, splits and their combine.
void forward_blockwise(Builder& builder, const Problem& given, const Choice& choice);

// `launch_blockwise` where `params` has its schedule too.
void launch_scheduled(Builder& builder, const Kernel& kernel, blockwise::Params params);

// With a bias, makes the problem's grad.row_factors. Needs a mask in tiles.
void renormalise_huge_rows(Builder& builder, Problem& problem);

// Writes grad.dbias, with any softcap and in a fixed order. Needs grad.delta and a mask in tiles.
void launch_exact_bias_gradient(Builder& builder, const Problem& problem);

}  // namespace oneflash::plan
