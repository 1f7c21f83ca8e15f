// The barriers of the block and the cluster, the named barriers, and the pool of registers.
#include <algorithm>

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"
#include "machine/block.h"

namespace oneflash::emulator {
namespace {

constexpr int kClusterId = -1;

class NamedBarrier final : public Waitable {
 public:
  std::string describe(int id) const override {
    return concat(id == kClusterId ? "the cluster's barrier"
                  : id == 0        ? "the block's barrier"
                                   : concat("named barrier ", id),
                  ", which has ", arrived_, " of ", expected_, " threads");
  }

  // Returns whether that completed it.
  bool arrive(int id, int threads) {
    if (arrived_ != 0 && threads != expected_) {
      fault("arrives with a count of ", threads, " at ", describe(id));
    }
    expected_ = threads;
    ++arrived_;
    return release_if_complete();
  }

  void expect_one_fewer() {
    --expected_;
    release_if_complete();
  }

 private:
  bool release_if_complete() {
    if (arrived_ != expected_) return false;
    arrived_ = 0;
    wake_all();
    return true;
  }

  int arrived_ = 0;
  int expected_ = 0;
};

struct Barriers final : Unit {
  std::array<std::array<NamedBarrier, 16>, kMaxClusterBlocks> of_blocks;
  NamedBarrier of_cluster;

  NamedBarrier& own(int id) { return of_blocks[here.rank()][id]; }

  void start_block() override {
    of_blocks = {};
    of_cluster = {};
  }

  // These two do not wait for threads that have returned.
  void finish_thread() override {
    own(0).expect_one_fewer();
    of_cluster.expect_one_fewer();
  }

  bool arrive_named(int id, int threads) {
    if (id < 1 || id > 15) fault("named barrier ", id, " is not from 1 to 15");
    if (threads <= 0 || threads % kLanes != 0 || threads > here.launch->threads) {
      fault("named barrier ", id, " counts ", threads, " threads, which are not whole warps");
    }
    return own(id).arrive(id, threads);
  }
} barriers;

class RegisterPool final : Unit, Waitable {
 public:
  // A kernel that sets its registers is launched with as many as its bounds allow.
  void start_block() override {
    const Entry& entry = *here.launch->entry;
    held_.fill(std::min(65536 / (entry.threads * entry.blocks_per_multiprocessor), 255) / 8 * 8);
    free_ = {};
  }

  std::string describe(int count) const override {
    return concat(count, " registers a thread, with too few free in the block");
  }

  void set(int count, bool grow) {
    int& held = held_[here.thread];
    if (count % 8 != 0 || count < 24 || count > 256 || (grow ? count < held : count > held)) {
      fault("setmaxnreg cannot ", grow ? "grow" : "shrink", " from ", held, " to ", count);
    }
    while (count - held > free_[here.rank()]) sleep(count);
    free_[here.rank()] -= count - held;
    held = count;
    if (!grow && here.lane() % (kLanes - 1) == 0) wake_all();  // one of these two lanes is last
  }

 private:
  std::array<int, kMaxThreads> held_{};
  std::array<int, kMaxClusterBlocks> free_{};
} register_pool;

}  // namespace

void set_registers(int count, bool grow) {
  require_hopper("setmaxnreg");
  ptx::sync_warp();
  register_pool.set(count, grow);
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

using emulator::barriers;

void sync_block() {
  const int threads = emulator::live_threads(emulator::here.rank());
  if (!barriers.own(0).arrive(0, threads)) barriers.own(0).sleep(0);
}

void sync_cluster() {
  using emulator::kClusterId;
  emulator::require_hopper("clusters");
  const int threads = emulator::live_threads(0) + emulator::live_threads(1);
  if (!barriers.of_cluster.arrive(kClusterId, threads)) barriers.of_cluster.sleep(kClusterId);
}

void named_sync(int id, int threads) {
  if (!barriers.arrive_named(id, threads)) barriers.own(id).sleep(id);
}

// The hardware counts whole warps, so no lane may run ahead and arrive twice.
void named_arrive(int id, int threads) {
  sync_warp();
  barriers.arrive_named(id, threads);
}

}  // namespace oneflash::ptx
