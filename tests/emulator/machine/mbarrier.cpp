#include "machine/mbarrier.h"

#include <deque>
#include <map>

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/signal.cuh"
#include "machine/block.h"
#include "machine/memory.h"

namespace oneflash::emulator {
namespace {

constexpr int64_t kCountLimit = 1 << 20;  // of arrivals and of bytes

class Mbarrier final : public Waitable {
 public:
  Mbarrier(uint32_t offset, uint32_t arrivals)
      : offset_(offset), arrivals_(arrivals), missing_arrivals_(arrivals) {}

  std::string name() const { return concat("the mbarrier at offset ", offset_); }

  std::string describe(int parity) const override {
    return concat("parity ", parity, " of ", name(), ", whose phase ", phase_, " lacks ",
                  missing_arrivals_, " of ", arrivals_, " arrivals and ", missing_bytes_, " bytes");
  }

  void arrive(uint32_t expected_bytes) {
    // A phase that lacks only bytes may well have ended by now, though nobody waited for it.
    while (missing_arrivals_ == 0 && !copies_.empty()) complete_one_copy();
    if (missing_arrivals_ == 0) fault("one arrival too many at ", name());
    missing_bytes_ += expected_bytes;
    if (missing_bytes_ >= kCountLimit) fault(name(), " expects ", missing_bytes_, " bytes");
    --missing_arrivals_;
    end_phase_if_complete();
  }

  void queue(uint32_t bytes, std::function<void()> copy) {
    copies_.push_back({bytes, std::move(copy)});
    wake_all();
  }

  void wait(uint32_t parity) {
    if (parity > 1) fault("waits for parity ", parity, " of ", name());
    while (phase_ % 2 == parity) {
      copies_.empty() ? sleep(static_cast<int>(parity)) : complete_one_copy();
    }
  }

  // Copies land in every other phase, so that a test is seen both to pass and to fail.
  bool test(uint32_t parity) {
    while (phase_ % 2 == parity && parity == 0 && !copies_.empty()) complete_one_copy();
    return phase_ % 2 != parity;
  }

  bool has_copies() const { return !copies_.empty(); }

 private:
  struct Copy {
    uint32_t bytes;
    std::function<void()> make;
  };

  void complete_one_copy() {
    copies_.front().make();
    missing_bytes_ -= copies_.front().bytes;
    copies_.pop_front();
    end_phase_if_complete();
  }

  void end_phase_if_complete() {
    if (missing_arrivals_ != 0 || missing_bytes_ != 0) return;
    ++phase_;
    missing_arrivals_ = arrivals_;
    wake_all();
    note_change();
  }

  uint32_t offset_;
  uint32_t arrivals_;
  uint32_t missing_arrivals_;
  int64_t missing_bytes_ = 0;
  uint32_t phase_ = 0;
  std::deque<Copy> copies_;
};

struct Mbarriers final : Unit {
  std::map<const uint64_t*, Mbarrier> all;

  void start_block() override { all.clear(); }

  void finish_block() override {
    for (const auto& [word, barrier] : all) {
      if (barrier.has_copies()) fault("the block ends during a copy to ", barrier.name());
    }
  }

  Mbarrier& at(const uint64_t& word) {
    const auto found = all.find(&word);
    if (found == all.end()) fault("uses an mbarrier that has not been initialised");
    if (word != kIntact) fault(found->second.name(), " has been overwritten");
    return found->second;
  }

  static constexpr uint64_t kIntact = 0x7265'6972'7261'626D;
} mbarriers;

}  // namespace

void complete_later(uint64_t& barrier, uint32_t bytes, std::function<void()> copy) {
  mbarriers.at(barrier).queue(bytes, std::move(copy));
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

using emulator::mbarriers;

void barrier_init(uint64_t& barrier, uint32_t arrivals) {
  emulator::require_hopper("mbarrier");
  if (arrivals == 0 || arrivals >= emulator::kCountLimit) {
    emulator::fault("an mbarrier cannot count ", arrivals, " arrivals");
  }
  const uint32_t address = shared_address(&barrier);
  emulator::read_shared(address, sizeof barrier, sizeof barrier);
  barrier = emulator::Mbarriers::kIntact;
  const uint32_t offset = address - shared_address(emulator::shared_base(0));
  mbarriers.all.insert_or_assign(&barrier, emulator::Mbarrier(offset, arrivals));
}

void barrier_arrive(uint64_t& barrier) { mbarriers.at(barrier).arrive(0); }

void barrier_arrive_expecting(uint64_t& barrier, uint32_t bytes) {
  mbarriers.at(barrier).arrive(bytes);
}

void barrier_wait(uint64_t& barrier, uint32_t parity) { mbarriers.at(barrier).wait(parity); }

bool barrier_test(uint64_t& barrier, uint32_t parity) { return mbarriers.at(barrier).test(parity); }

}  // namespace oneflash::ptx
