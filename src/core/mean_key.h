// The mean key, which keeps dq accurate where the keys share an offset.
//
// Each row of dS should add up to zero. Delta comes from the rounded output, so it does not quite,
// and dQ = dS K gets that error times the offset. dS (K - c) is the same for any c, and is spared
// the error for a c near the offset. That need not be exact, so a sample of the keys gives it.
#pragma once

#include "core/features.h"
#include "core/visibility.h"

namespace oneflash {

// Given ONEFLASH_WHOLE_ROWS. The other options make a row's sum differ from zero, or may hide keys
// that hold anything.
constexpr bool can_subtract_mean_key(const Problem& problem) {
  constexpr Features kExcluded{Feature::kMask,    Feature::kBlockMask, Feature::kBias,
                               Feature::kIndices, Feature::kSinks,     Feature::kCenterKeys};
  const bool can_be_counted =
      1.0 * problem.batch * problem.kv_heads * problem.head_dim <= INT32_MAX;
  return can_be_counted && problem.is_backward() && bytes_of(problem.q.dtype) == 2 &&
         !problem.grad.dlse.present() &&
         !features_of(problem).has_any(kExcluded | kSlopedScoreMods);
}

// From sums over a head's columns: of their means squared, and of their mean squares. Unless the
// offset is twice the keys' deviation, subtracting it gains too little for its time, and the mean
// key counts as zero. So it does where K - c could overflow a float16.
OF_PORTABLE constexpr bool offset_matters(float squared_means, float mean_squares) {
  return squared_means > 4 * (mean_squares - squared_means) && mean_squares < 0x1p28F;
}

// Evenly spaced among the keys that some query sees. Where those are few, some come twice.
class KeySample {
 public:
  // The count is a multiple of `granule`.
  OF_PORTABLE constexpr KeySample(const Band& band, int32_t granule)
      : keys_(band.queries > 0 ? band.seen_by_any<false>({0, band.queries}) : Range{0, 0}),
        count_(keys_.empty() ? 0 : round_up(count_among(keys_.size()), granule)),
        step_(static_cast<float>(keys_.size()) / static_cast<float>(max_of(count_, 1))) {}

  // The error grows as the root of the number of keys, so a fixed share of them holds it level.
  OF_PORTABLE static constexpr int32_t count_among(int32_t keys) {
    return clamp_to(keys / 16, 8, 1024);
  }

  OF_PORTABLE constexpr int32_t count() const { return count_; }
  OF_PORTABLE constexpr int32_t key(int32_t number) const {
    return keys_.begin + static_cast<int32_t>((static_cast<float>(number) + 0.5F) * step_);
  }

 private:
  Range keys_;
  int32_t count_;
  float step_;
};

}  // namespace oneflash
