// Runs work on several threads. Any number of callers may do so at once, also after a fork.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace oneflash::cpu {

// Calls `worker` on this thread and on up to `threads - 1` others, waits for those that began, and
// rethrows the first exception. Helpers may come late or never, so workers draw their tasks from a
// common supply. Floats round to nearest meanwhile, and subnormal results are flushed on x86.
void run_on_threads(int32_t threads, const std::function<void()>& worker);

// Hands out the numbers below a count, each to one worker.
class Counter {
 public:
  explicit Counter(int64_t count) : count_(count) {}

  bool next(int64_t& number) {
    number = taken_.fetch_add(1, std::memory_order_relaxed);
    return number < count_;
  }

  int64_t remaining() const { return std::max<int64_t>(count_ - taken_.load(), 0); }

 private:
  int64_t count_;
  std::atomic<int64_t> taken_ = 0;
};

template <typename Body>
void parallel_for(int64_t count, int32_t threads, const Body& body) {
  Counter counter(count);
  run_on_threads(static_cast<int32_t>(std::min<int64_t>(threads, count)), [&] {
    for (int64_t index = 0; counter.next(index);) body(index);
  });
}

}  // namespace oneflash::cpu
