// How many threads a call uses.
#pragma once

#include <cstdint>
#include <istream>
#include <string>

namespace oneflash::cpu {

// ONEFLASH_NUM_THREADS, or else the processors that affinity and the container's quota allow.
int32_t default_threads();

// About how many multiply-adds take as long as moving one element through memory.
inline constexpr double kWorkOfACopy = 32;

// For a call of about `work` multiply-adds. `most` is the caller's limit, or 0.
int32_t threads_for(double work, int32_t most);

// The tightest CPU quota, rounded up, on the control groups that `membership` lists in the format
// of /proc/self/cgroup, and on their parents. INT32_MAX if there is none.
int32_t quota_in_processors(std::istream& membership, const std::string& mount);

}  // namespace oneflash::cpu
