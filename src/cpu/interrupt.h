// Lets the caller stop a long call, as Ctrl-C should.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace oneflash::cpu {

class Interrupt {
 public:
  // Only the thread that makes it calls `ask`, which may be null.
  Interrupt(int32_t (*ask)(void*), void* user) : ask_(ask), user_(user) {}

  // Workers call it between tasks.
  bool poll() {
    if (ask_ != nullptr && !happened() && std::this_thread::get_id() == caller_ &&
        Clock::now() >= next_) {
      happened_ = ask_(user_) != 0;
      next_ = Clock::now() + kInterval;
    }
    return happened();
  }

  bool happened() const { return happened_.load(std::memory_order_relaxed); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{50};

  int32_t (*ask_)(void*);
  void* user_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kInterval;
  std::atomic<bool> happened_ = false;
};

}  // namespace oneflash::cpu
