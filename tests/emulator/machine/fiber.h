// Cooperative threads. makecontext gives each its stack, and _setjmp and _longjmp switch between
// them, since swapcontext makes a system call every time.
#pragma once

#include <csetjmp>
#include <cstddef>
#include <cstdint>

namespace oneflash::emulator {

inline constexpr int kMaxThreads = 1024;

class Fiber {
 public:
  // Makes the fiber run `body` from its start when next entered, whatever it was doing. `slot`
  // names its stack, and is always the same. `body` must not return.
  void restart(int slot, void (*body)());

  // Suspends the caller, which this object stands for, and enters `next`.
  void switch_to(Fiber& next);

  static bool is_on_a_stack(uintptr_t address) {
    return address - stacks_ < kMaxThreads * kStackBytes;
  }

 private:
  // Not a power of two, or the stacks' tops would all compete for the same cache sets.
  static constexpr size_t kStackBytes = 256 * 1024 + 576;
  static inline uintptr_t stacks_ = 0;

  static void park_at_start();

  void (*body_)() = nullptr;
  std::jmp_buf start_{};
  std::jmp_buf suspended_{};
  std::jmp_buf* resume_ = nullptr;
};

}  // namespace oneflash::emulator
