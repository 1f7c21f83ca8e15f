#include "machine/block.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

Position here{};

namespace {

struct Thread {
  Fiber fiber;
  const Waitable* awaited = nullptr;
  int detail = 0;
};

// The masks have a bit for each lane.
struct Warp {
  uint32_t ready = ~0U;
  uint32_t asleep = 0;
  uint32_t converged = 0;
  const char* instruction = nullptr;  // what the converged lanes wait in
  LaneOperands operands{};
  bool descending = false;  // the order of its lanes
};

std::array<Thread, kMaxThreads> threads;
std::vector<Warp> warps;
std::array<int, kMaxClusterBlocks> running_threads;
Fiber host;
std::string failure;
std::minstd_rand chance;
uint32_t preemption_odds = 0;  // one in this many warp instructions lets another warp go on

std::vector<Unit*>& units() {
  static std::vector<Unit*> all;
  return all;
}

[[noreturn]] void return_to_host() {
  threads[here.thread].fiber.switch_to(host);
  __builtin_unreachable();
}

[[noreturn]] void report_deadlock() {
  failure = "deadlock:";
  for (size_t index = 0; index < warps.size(); ++index) {
    const Warp& warp = warps[index];
    if (warp.converged != 0) {
      failure += concat("\n  warp ", index, " has ", std::popcount(warp.converged),
                        " of 32 lanes in ", warp.instruction);
    }
    if (warp.asleep != 0) {
      const Thread& thread = threads[index * kLanes + std::countr_zero(warp.asleep)];
      failure += concat("\n  warp ", index, " waits for ", thread.awaited->describe(thread.detail));
    }
  }
  return_to_host();
}

int first_ready_thread(int warp_index) {
  const Warp& warp = warps[warp_index];
  const int lane =
      warp.descending ? kLanes - 1 - std::countl_zero(warp.ready) : std::countr_zero(warp.ready);
  return warp_index * kLanes + lane;
}

int draw_warp() {
  int candidates[kMaxThreads / kLanes];
  int count = 0;
  for (size_t index = 0; index < warps.size(); ++index) {
    if (warps[index].ready != 0) candidates[count++] = static_cast<int>(index);
  }
  if (count == 0) report_deadlock();
  return candidates[chance() % count];
}

void continue_in(int warp_index) {
  Fiber& current = threads[here.thread].fiber;
  here.thread = first_ready_thread(warp_index);
  current.switch_to(threads[here.thread].fiber);
}

void suspend() {
  Warp& warp = warps[here.warp()];
  warp.ready &= ~(1U << here.lane());
  continue_in(warp.ready != 0 ? here.warp() : draw_warp());
}

void thread_body() {
  here.launch->entry->run(here.launch->params);
  --running_threads[here.rank()];
  for (Unit* unit : units()) unit->finish_thread();
  if (std::ranges::max(running_threads) != 0) suspend();
  for (Unit* unit : units()) unit->finish_block();
  return_to_host();
}

void run_block() {
  constexpr uint32_t kOdds[] = {4, 64, UINT32_MAX, UINT32_MAX};
  preemption_odds = kOdds[chance() % std::size(kOdds)];
  running_threads = {};
  std::fill_n(running_threads.begin(), here.launch->cluster_blocks, here.launch->threads);
  warps.assign(here.launch->cluster_threads() / kLanes, Warp{});
  for (Warp& warp : warps) warp.descending = chance() % 2 == 0;
  for (int index = 0; index < here.launch->cluster_threads(); ++index) {
    threads[index].fiber.restart(index, thread_body);
  }
  for (Unit* unit : units()) unit->start_block();
  here.thread = first_ready_thread(draw_warp());
  host.switch_to(threads[here.thread].fiber);
}

}  // namespace

int live_threads(uint32_t rank) { return running_threads[rank]; }

Unit::Unit() { units().push_back(this); }

std::string run_launch(const Launch& launch) {
  chance.seed(std::mt19937_64(launch.seed)());
  std::vector<uint32_t> order(launch.blocks / launch.cluster_blocks);
  std::iota(order.begin(), order.end(), 0U);
  std::shuffle(order.begin(), order.end(), chance);
  failure.clear();
  for (const uint32_t cluster : order) {
    here = {&launch, cluster * launch.cluster_blocks, 0};
    run_block();
    if (!failure.empty()) return concat("block ", here.first_block, ", ", failure);
  }
  return {};
}

void abort_launch(const std::string& message) {
  failure = concat("warp ", here.warp(), ", lane ", here.lane(), ": ", message);
  return_to_host();
}

void Waitable::sleep(int detail) const {
  threads[here.thread].awaited = this;
  threads[here.thread].detail = detail;
  warps[here.warp()].asleep |= 1U << here.lane();
  suspend();
}

void Waitable::wake_all() const {
  for (size_t index = 0; index < warps.size(); ++index) {
    Warp& warp = warps[index];
    for (uint32_t rest = warp.asleep; rest != 0; rest &= rest - 1) {
      const int lane = std::countr_zero(rest);
      if (threads[index * kLanes + lane].awaited != this) continue;
      warp.asleep &= ~(1U << lane);
      warp.ready |= 1U << lane;
    }
  }
}

void converge(const char* instruction, void* operands, void (*execute)(const LaneOperands&)) {
  Warp& warp = warps[here.warp()];
  if (warp.converged != 0 && warp.instruction != instruction) {
    fault("the warp has diverged between ", warp.instruction, " and ", instruction);
  }
  warp.instruction = instruction;
  warp.operands[here.lane()] = operands;
  warp.converged |= 1U << here.lane();
  if (warp.converged != ~0U) return suspend();
  execute(warp.operands);
  warp.converged = 0;
  warp.ready = ~0U;
  continue_in(chance() % preemption_odds == 0 ? draw_warp() : here.warp());
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

int thread_index() { return emulator::here.thread % emulator::here.launch->threads; }
uint32_t block_index() { return emulator::here.first_block + emulator::here.rank(); }
uint32_t grid_size() { return emulator::here.launch->blocks; }

}  // namespace oneflash::ptx
