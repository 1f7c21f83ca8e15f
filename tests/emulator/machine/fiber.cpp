// The checked longjmp refuses to jump to another stack.
#undef _FORTIFY_SOURCE

#include "machine/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace oneflash::emulator {
namespace {

Fiber* newborn = nullptr;
std::jmp_buf creator;

}  // namespace

void Fiber::park_at_start() {
  Fiber* volatile self = newborn;
  if (_setjmp(self->start_) == 0) _longjmp(creator, 1);
  self->body_();
}

void Fiber::restart(int slot, void (*body)()) {
  if (stacks_ == 0) {
    void* memory = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    stacks_ = reinterpret_cast<uintptr_t>(memory);
  }
  const bool has_stack = body_ != nullptr;
  body_ = body;
  resume_ = &start_;
  if (has_stack) return;

  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = reinterpret_cast<void*>(stacks_ + slot * kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, park_at_start, 0);
  newborn = this;
  if (_setjmp(creator) == 0) setcontext(&context);
}

void Fiber::switch_to(Fiber& next) {
  if (&next == this) return;
  resume_ = &suspended_;
  if (_setjmp(suspended_) == 0) _longjmp(*next.resume_, 1);
}

}  // namespace oneflash::emulator
