#include "plan/recent_plans.h"

#include <algorithm>
#include <mutex>

#include "plan/contest.h"
#include "plan/select.h"

namespace oneflash::plan {

struct BorrowedPlan::Shelf {
  static constexpr size_t kRoom = 64;  // for a few kinds of layer, in both passes, on eight GPUs

  std::mutex mutex;
  std::list<Answer> answers;  // the latest first
};

// Never destroyed, since an exit handler may make a call.
BorrowedPlan::Shelf& BorrowedPlan::shelf() {
  static auto* const shelf = new Shelf;
  return *shelf;
}

BorrowedPlan::BorrowedPlan(const Chip& chip, const Problem& problem, oneflash_backend forced) {
  Question question{&chip, problem, forced, chosen_candidate(), chosen_variant()};
  regions_ = move_to_regions(question.problem);
  {
    auto& [mutex, answers] = shelf();
    const std::lock_guard lock(mutex);
    const auto found = std::ranges::find(answers, question, &Answer::question);
    if (found != answers.end()) held_.splice(held_.end(), answers, found);
  }
  if (held_.empty()) held_.push_back({question, make_plan(chip, question.problem, forced)});
}

BorrowedPlan::~BorrowedPlan() {
  auto& [mutex, answers] = shelf();
  const std::lock_guard lock(mutex);
  answers.splice(answers.begin(), held_);
  if (answers.size() > Shelf::kRoom) answers.pop_back();
}

Regions BorrowedPlan::regions_with(void* workspace) const {
  Regions regions = regions_;
  regions.starts[Regions::kWorkspace] = reinterpret_cast<uintptr_t>(workspace);
  return regions;
}

}  // namespace oneflash::plan
