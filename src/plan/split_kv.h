// GQA packing and split-KV for the tiled forward kernels, on Hopper and in mma.
#pragma once

#include "plan/builder.h"
#include "plan/contest.h"

namespace oneflash::plan {

// Offers a forward kernel as it stands and, if it can do those, with heads packed and keys split.
void offer_forward(const CostModel& model, Contest& contest, Path path, const Kernel& kernel);

// The choice's schedule, with room for its partial results. A Preparation completes it.
Schedule forward_schedule(Builder& builder, const Problem& problem, const Choice& choice);

// Merges any partial results. It must be the next launch after the forward kernel.
void combine_splits(Builder& builder, const Problem& problem, const Choice& choice,
                    const Schedule& schedule);

}  // namespace oneflash::plan
