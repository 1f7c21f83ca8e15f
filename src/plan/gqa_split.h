// GQA split: with few key heads, a kernel that owns rows of dk and dv has too few tiles to fill the
// GPU. Each group of query heads is then cut into parts that count as key heads of their own, and
// whose float32 gradients are added up afterwards, in a fixed order. Where that is not enough,
// Hopper's fused backward also splits each tile's queries, and each split has a head of those
// gradients.
#pragma once

#include "plan/contest.h"
#include "plan/shared_steps.h"

namespace oneflash::plan {

// Offers the choice with each split of the GQA group, until its tiles of keys are plenty.
void offer_gqa_splits(const CostModel& model, Contest& contest, Choice choice);

class GqaSplit {
 public:
  // The gradients are aligned, and have 16 bits.
  GqaSplit(Builder& builder, const Problem& problem, const Choice& choice);

  // Its key head h reads head h / gqa_splits of k and v.
  const Problem& problem() const { return parted_; }
  // The rows of its dk and dv are a multiple of this long.
  int32_t padding() const { return parts_ > 1 ? 16 : 1; }
  void finish() const;

 private:
  Builder& builder_;
  const Problem& whole_;
  Problem parted_;
  int32_t parts_;
};

}  // namespace oneflash::plan
