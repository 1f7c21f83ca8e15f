// A thread that polls sleeps until a counter or an mbarrier changes, so a poll that can never
// succeed shows as a deadlock.
#include <bitset>

#include "kernels/ptx/signal.cuh"
#include "machine/block.h"

namespace oneflash::emulator {
namespace {

struct Polls final : Unit, Waitable {
  std::bitset<kMaxThreads> up_to_date;  // nothing has changed since the thread's last pause

  void start_block() override { up_to_date.reset(); }
  std::string describe(int /*detail*/) const override { return "a counter in global memory"; }
} polls;

}  // namespace

void note_change() {
  if (polls.up_to_date.none()) return;
  polls.up_to_date.reset();
  polls.wake_all();
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

void pause() {
  using emulator::polls;
  if (polls.up_to_date[emulator::here.thread]) polls.sleep();
  polls.up_to_date.set(emulator::here.thread);
}

}  // namespace oneflash::ptx
