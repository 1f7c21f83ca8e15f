// Runs a launch: its blocks, or clusters of them, one at a time, and their threads as fibers. A
// thread runs until it has to wait. The other lanes of its warp go next, and then a random warp.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "core/error.h"
#include "machine/entry.h"
#include "machine/fiber.h"
#include "plan/plan.h"

namespace oneflash::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMaxClusterBlocks = 2;

struct Launch {
  const Entry* entry;
  const void* params;
  uint32_t blocks;
  uint32_t cluster_blocks;
  int threads;
  uint32_t shared_bytes;
  int architecture;
  uint64_t seed;
  plan::Dependency dependency;
  bool runs_beside_next;  // the next launch starts on its work without waiting for this one

  int cluster_threads() const { return threads * static_cast<int>(cluster_blocks); }
};

// Returns what went wrong, or nothing. One launch at a time.
std::string run_launch(const Launch& launch);

// The rest is for the running thread.

struct Position {
  const Launch* launch;
  uint32_t first_block;  // of the cluster
  int thread;            // counted through the cluster, as is the warp

  uint32_t rank() const { return thread / launch->threads; }
  int lane() const { return thread % kLanes; }
  int warp() const { return thread / kLanes; }
};
extern Position here;

// Of one block of the cluster: those that have not returned.
int live_threads(uint32_t rank);

// Ends the launch.
[[noreturn]] void abort_launch(const std::string& message);

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(const Parts&... parts) {
  abort_launch(concat(parts...));
}

inline void require_architecture(int least, int greatest, const char* instruction) {
  const int chip = here.launch->architecture;
  if (chip < least || chip > greatest) fault("sm_", chip, " has no ", instruction);
}
inline void require_hopper(const char* instruction) { require_architecture(90, 90, instruction); }

// Something that threads sleep on. It describes itself in the report of a deadlock.
class Waitable {
 public:
  virtual std::string describe(int detail) const = 0;

  void sleep(int detail = 0) const;
  void wake_all() const;

 protected:
  ~Waitable() = default;
};

// An instruction that all 32 lanes execute together. The last to come calls `execute` with every
// lane's operands.
using LaneOperands = std::array<void*, kLanes>;
void converge(const char* instruction, void* operands, void (*execute)(const LaneOperands&));

// The same, for operands with a static `execute(lanes)`, where `lanes[i]` is lane i's.
template <typename Operands>
struct Lanes {
  const LaneOperands& all;
  Operands& operator[](int lane) const { return *static_cast<Operands*>(all[lane]); }
};
template <typename Operands>
void converge(const char* instruction, Operands& operands) {
  converge(instruction, &operands,
           [](const LaneOperands& all) { Operands::execute(Lanes<Operands>{all}); });
}

// A part of the machine with state that lasts for one block or cluster. Each has one static
// instance.
class Unit {
 public:
  Unit();
  virtual void start_block() = 0;
  // Called by each thread as it returns from the kernel, and then by the last.
  virtual void finish_thread() {}
  virtual void finish_block() {}

 protected:
  ~Unit() = default;
};

}  // namespace oneflash::emulator
