// A model makes the same call in every layer, on other arrays. So it is planned once.
#pragma once

#include <list>

#include "plan/planner.h"

namespace oneflash::plan {

// One of the process's recent plans, or a new one. No other call has it meanwhile, so real
// addresses may be written into it.
class BorrowedPlan {
 public:
  // `chip` must never be destroyed.
  BorrowedPlan(const Chip& chip, const Problem& problem, oneflash_backend forced);
  ~BorrowedPlan();
  BorrowedPlan(const BorrowedPlan&) = delete;
  BorrowedPlan& operator=(const BorrowedPlan&) = delete;

  Plan& plan() { return held_.front().plan; }
  Regions regions_with(void* workspace) const;

 private:
  struct Question {
    const Chip* chip;
    Problem problem;
    oneflash_backend forced;
    std::optional<size_t> candidate;
    int variant;

    bool operator==(const Question&) const = default;
  };
  struct Answer {
    Question question;
    Plan plan;
  };
  struct Shelf;

  static Shelf& shelf();

  std::list<Answer> held_;  // one, which goes to and from the shelf without an allocation
  Regions regions_;
};

}  // namespace oneflash::plan
