// cp.async and bulk writes. Each takes effect at the wait that covers it.
#include <cstring>

#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/tma.cuh"
#include "machine/block.h"
#include "machine/groups.h"
#include "machine/memory.h"
#include "machine/tma.h"

namespace oneflash::emulator {
namespace {

struct Copy {
  static constexpr uint32_t kBytes = 16;

  uint32_t destination;
  const void* source;  // null for zeros

  void complete() const {
    std::byte* target = write_shared(destination, kBytes, kBytes);
    source != nullptr ? std::memcpy(target, source, kBytes) : std::memset(target, 0, kBytes);
  }
};

struct BulkWrite {
  std::function<void()> complete;
};

struct InFlight final : Unit {
  std::array<Groups<Copy>, kMaxThreads> copies;
  std::array<Groups<BulkWrite>, kMaxThreads> writes;

  void start_block() override {
    for (int thread = 0; thread < here.launch->cluster_threads(); ++thread) {
      copies[thread].clear();
      writes[thread].clear();
    }
  }

  void finish_thread() override {
    if (!writes[here.thread].empty()) fault("returns while a bulk copy reads shared memory");
  }
} in_flight;

}  // namespace

void write_later(std::function<void()> write) {
  in_flight.writes[here.thread].add({std::move(write)});
}
void copy_wait(int pending) { in_flight.copies[here.thread].wait(pending); }
void bulk_wait_read(int pending) { in_flight.writes[here.thread].wait(pending); }

}  // namespace oneflash::emulator

namespace oneflash::ptx {

using emulator::Access;
using emulator::here;
using emulator::in_flight;

void copy_async(uint32_t destination, const void* source, bool present) {
  constexpr uint32_t kBytes = emulator::Copy::kBytes;
  if (present) emulator::check_global(source, kBytes, Access::kRead, kBytes);
  // The old contents may go at any time from now.
  std::memset(emulator::write_shared(destination, kBytes, kBytes), emulator::kPoison, kBytes);
  in_flight.copies[here.thread].add({destination, present ? source : nullptr});
}

void copy_commit() { in_flight.copies[here.thread].commit(); }

void store_once(void* target, const uint32_t (&words)[4]) {
  emulator::check_global(target, sizeof words, Access::kWrite, sizeof words);
  std::memcpy(target, words, sizeof words);
}

void prefetch_line(const void* source) { emulator::check_global(source, 1, Access::kRead, 1); }

void prefetch_bytes(const void* source, uint32_t bytes) {
  emulator::require_hopper("cp.async.bulk.prefetch");
  emulator::check_global(source, bytes, Access::kRead, 16);
}

void bulk_add(float* destination, uint32_t source, uint32_t bytes) {
  emulator::require_hopper("cp.reduce.async.bulk");
  if (bytes % 16 != 0) emulator::fault("a bulk copy of ", bytes, " bytes: not a multiple of 16");
  emulator::check_global(destination, bytes, Access::kWrite, 16);
  emulator::read_shared_async(source, bytes, 16);
  in_flight.writes[here.thread].add({[=] {
    const auto* addends = reinterpret_cast<const float*>(emulator::read_shared(source, bytes, 16));
    for (uint32_t i = 0; i < bytes / sizeof(float); ++i) destination[i] += addends[i];
  }});
}

void bulk_commit() { in_flight.writes[here.thread].commit(); }

}  // namespace oneflash::ptx
