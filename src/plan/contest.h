// Picks among the choices that the back ends offer.
#pragma once

#include <cstdlib>
#include <optional>

#include "plan/cost.h"

namespace oneflash::plan {

inline std::optional<size_t> chosen_candidate() {
  const char* text = std::getenv("ONEFLASH_CANDIDATE");
  if (text == nullptr || *text == '\0') return std::nullopt;
  return std::strtoul(text, nullptr, 10);
}

// The least estimate wins, but for two exceptions. With num_splits == 1 the first offer does, since
// a sequence's bits may not depend on its batch. And for tests and tuning, ONEFLASH_CANDIDATE=n
// takes the offer numbered n, counted from 0 and round again past the last.
class Contest {
 public:
  explicit Contest(const CostModel& model) : model_(model) {}

  void offer(const Choice& choice) {
    paths_ |= 1U << static_cast<int>(choice.path);
    const bool first = count_++ == 0;
    if (!first && model_.problem().num_splits == 1) return;
    if (forced_) return offers_.push_back(choice);
    const double time = model_.microseconds(choice);
    if (first || time < least_) {
      least_ = time;
      best_ = choice;
    }
  }

  int count() const { return count_; }
  bool has_offer(Path path) const { return (paths_ >> static_cast<int>(path) & 1U) != 0; }
  const Choice& winner() const { return forced_ ? offers_[*forced_ % offers_.size()] : best_; }

 private:
  const CostModel& model_;
  std::optional<size_t> forced_ = chosen_candidate();
  std::vector<Choice> offers_;  // only if one is forced
  int count_ = 0;
  uint32_t paths_ = 0;
  Choice best_{};
  double least_ = 0;
};

}  // namespace oneflash::plan
