// GQA split: with few key heads, a kernel that owns rows of dk and dv has too few tiles to fill the
// GPU. Each group of query heads is then cut into parts that count as key heads of their own, and
// whose float32 gradients are added up afterwards, in a fixed order. The parts of Hopper's fused
// backward, which has no fixed order anyway, add to one copy. It can split each tile's queries too.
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
  // The same, but with as many key heads as its dk and dv have.
  Problem results() const;
  // Their rows are a multiple of this long.
  int32_t padding() const { return is_split_ ? 16 : 1; }
  // What the parts add to, if they do.
  const common::Zeros& sums() const { return sums_; }
  void finish() const;

 private:
  Builder& builder_;
  const Problem& whole_;
  Problem parted_;
  bool is_split_;
  int32_t copies_;  // of each key head's gradients
  common::Zeros sums_{};
};

}  // namespace oneflash::plan
