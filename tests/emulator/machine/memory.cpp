#include "machine/memory.h"

#include <dlfcn.h>

#include <algorithm>
#include <bitset>
#include <cstring>
#include <set>
#include <span>
#include <vector>

#include "kernels/ptx/barrier.cuh"
#include "machine/block.h"

namespace oneflash::emulator {
namespace {

using plan::Dependency;

struct Region {
  const char* name;
  uintptr_t begin;
  size_t bytes;
  Access access;

  bool holds(uintptr_t address, size_t size) const {
    return address - begin < bytes && size <= bytes - (address - begin);
  }
  uintptr_t distance(uintptr_t address) const {
    return address < begin ? begin - address : address - std::min(address, begin + bytes);
  }
};

std::vector<Region> regions;

const char* name_of(Access access) { return access == Access::kRead ? "read" : "write"; }

class SharedMemory final : Unit {
 public:
  // The hardware keeps the addresses below this for itself.
  static constexpr uint32_t kFirstAddress = 1024;
  static constexpr uint32_t kAddresses = 512 * 1024;  // far enough past the end to see overruns

  void start_block() override {
    for (uint32_t rank = 0; rank < here.launch->cluster_blocks; ++rank) {
      std::memset(bytes_[rank] + kFirstAddress, kPoison, here.launch->shared_bytes);
      std::fill_n(stores_[rank], (kFirstAddress + here.launch->shared_bytes) / kChunk + 1, Store{});
    }
    std::fill_n(fences_, here.launch->cluster_threads(), 1);
  }

  bool holds(const void* pointer) const { return distance_to(pointer) < sizeof bytes_; }

  uint32_t address_of(const void* pointer) const {
    return distance_to(pointer) / kAddresses << kRankShift | distance_to(pointer) % kAddresses;
  }

  std::byte* at(uint32_t address, uint32_t bytes, uint32_t alignment, Access access) {
    const uint32_t rank = address >> kRankShift;
    const int64_t offset = int64_t{within_block(address)} - kFirstAddress;
    if (rank >= here.launch->cluster_blocks || offset < 0 ||
        offset + bytes > here.launch->shared_bytes) {
      fault("out-of-bounds ", name_of(access), " of ", bytes, " bytes at offset ", offset,
            " of shared memory, which has ", here.launch->shared_bytes);
    }
    if ((address & (alignment - 1)) != 0) {
      fault("misaligned ", name_of(access), " at offset ", offset, " of shared memory: it needs ",
            alignment, " bytes");
    }
    return bytes_[rank] + within_block(address);
  }

  void note_store(uint32_t address, uint32_t bytes, bool ordinary) {
    const Store store = ordinary ? Store{here.thread, fences_[here.thread]} : Store{};
    Store* stores = stores_[address >> kRankShift];
    address = within_block(address);
    std::fill(stores + address / kChunk, stores + (address + bytes - 1) / kChunk + 1, store);
  }

  void check_fenced(uint32_t address, uint32_t bytes) const {
    const Store* stores = stores_[address >> kRankShift];
    address = within_block(address);
    for (uint32_t chunk = address / kChunk; chunk * kChunk < address + bytes; ++chunk) {
      const Store& store = stores[chunk];
      if (store.fences == fences_[store.thread]) {
        fault("wgmma or TMA reads offset ", chunk * kChunk - kFirstAddress,
              " of shared memory, which thread ", store.thread, " wrote without a proxy fence");
      }
    }
  }

  void fence() { ++fences_[here.thread]; }

 private:
  static constexpr uint32_t kChunk = 16;

  // The last ordinary store to a chunk, and its thread's count of fences then.
  struct Store {
    int thread;
    int fences;
  };

  static uint32_t within_block(uint32_t address) { return address % (1U << kRankShift); }

  uintptr_t distance_to(const void* pointer) const {
    return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(bytes_);
  }

  alignas(1024) std::byte bytes_[kMaxClusterBlocks][kAddresses];
  Store stores_[kMaxClusterBlocks][kAddresses / kChunk];
  int fences_[kMaxThreads];
} shared;

// Launches run one after another, so a missing wait for the earlier ones is caught by rule.
class EarlierKernels final : Unit {
 public:
  void start_launch(const Launch& launch) {
    unfinished_.merge(stored_);
    stored_.clear();
    if (launch.dependency != Dependency::kEarlyItems &&
        launch.dependency != Dependency::kIndependent) {
      unfinished_.clear();
    }
  }

  void start_block() override {
    awaited_.reset();
    guessing_.reset();
    if (must_await()) swap_late_bytes();
  }

  void finish_block() override {
    if (here.launch->dependency != Dependency::kSerial && awaited_.none()) {
      fault("the block was launched early, and ends without waiting for earlier kernels");
    }
  }

  void await() {
    if (must_await() && awaited_.none()) swap_late_bytes();
    awaited_.set(here.thread);
  }

  // A kernel that runs beside one of these relies on all that it has waited for.
  void admit() const {
    if (here.launch->runs_beside_next && must_await() && !awaited_[here.thread]) {
      fault("the next kernel is admitted before the wait for earlier kernels");
    }
  }

  void begin_guessing() { guessing_.set(here.thread); }

  void check(uintptr_t address, size_t bytes, Access access) {
    if (guessing_[here.thread] && access == Access::kRead) return;
    if (must_await() && !awaited_[here.thread]) {
      fault("a ", name_of(access), " of global memory before the wait for earlier kernels");
    }
    if (here.launch->runs_beside_next && access != Access::kRead) stored_.insert(address);
    // An independent kernel waits at once, in a warp that has nothing else to do.
    const bool has_waited = here.launch->dependency == Dependency::kEarlyItems && awaited_.any();
    if (!has_waited &&
        unfinished_.lower_bound(address) != unfinished_.lower_bound(address + bytes)) {
      fault("a ", name_of(access), " of what an earlier kernel writes, before the wait for it");
    }
  }

  void set_late_bytes(std::span<std::byte> late, std::byte* stale) {
    late_ = late;
    stale_ = stale;
  }

 private:
  static bool must_await() { return here.launch->dependency == Dependency::kPdl; }

  void swap_late_bytes() const { std::swap_ranges(late_.begin(), late_.end(), stale_); }

  std::bitset<kMaxThreads> awaited_;
  std::bitset<kMaxThreads> guessing_;
  std::set<uintptr_t> unfinished_;  // where the stores start of kernels that may still be running
  std::set<uintptr_t> stored_;      // and those of this one
  std::span<std::byte> late_;
  std::byte* stale_ = nullptr;
} earlier_kernels;

bool is_constant_of_kernel(const void* pointer) {
  Dl_info object{};
  Dl_info kernel{};
  return dladdr(pointer, &object) != 0 && dladdr(here.launch->entry, &kernel) != 0 &&
         object.dli_fbase == kernel.dli_fbase;
}

[[gnu::noinline]] void check_beyond_stack(const void* pointer, size_t bytes, Access access,
                                          size_t alignment) {
  if (shared.holds(pointer)) {
    const uint32_t address = shared.address_of(pointer);
    shared.at(address, bytes, alignment, access);
    if (access == Access::kWrite) shared.note_store(address, bytes, true);
    return;
  }
  const Region params{"", reinterpret_cast<uintptr_t>(here.launch->params),
                      here.launch->entry->params_bytes, Access::kRead};
  if (access == Access::kRead && params.holds(reinterpret_cast<uintptr_t>(pointer), bytes)) return;
  check_global(pointer, bytes, access, alignment);
}

void check(const void* pointer, size_t bytes, Access access, size_t alignment) {
  if (Fiber::is_on_a_stack(reinterpret_cast<uintptr_t>(pointer))) return;
  check_beyond_stack(pointer, bytes, access, alignment);
}

}  // namespace

void declare_region(const char* name, const void* begin, size_t bytes, Access access) {
  regions.push_back({name, reinterpret_cast<uintptr_t>(begin), bytes, access});
}

void set_late_bytes(void* begin, void* stale, size_t bytes) {
  earlier_kernels.set_late_bytes({static_cast<std::byte*>(begin), bytes},
                                 static_cast<std::byte*>(stale));
}

void note_launch(const Launch& launch) { earlier_kernels.start_launch(launch); }

void forget_regions() { regions.clear(); }

bool is_declared(const void* begin, size_t bytes, Access access) {
  return std::ranges::any_of(regions, [&](const Region& region) {
    return region.holds(reinterpret_cast<uintptr_t>(begin), bytes) && access <= region.access;
  });
}

void check_global(const void* begin, size_t bytes, Access access, size_t alignment) {
  const auto address = reinterpret_cast<uintptr_t>(begin);
  const bool aligned = (address & (alignment - 1)) == 0;
  if (aligned && is_declared(begin, bytes, access)) {
    return earlier_kernels.check(address, bytes, access);
  }
  if (access == Access::kRead && is_constant_of_kernel(begin)) return;
  if (regions.empty()) fault("a ", name_of(access), " of global memory, but the call has none");
  const Region& nearest = *std::ranges::min_element(
      regions, {}, [&](const Region& region) { return region.distance(address); });
  const char* kind = !nearest.holds(address, bytes) ? "out-of-bounds "
                     : aligned                      ? "forbidden "
                                                    : "misaligned ";
  fault(kind, name_of(access), " of ", bytes, " bytes at offset ",
        static_cast<int64_t>(address - nearest.begin), " of ", nearest.name, ", which has ",
        nearest.bytes);
}

std::byte* read_shared(uint32_t address, uint32_t bytes, uint32_t alignment) {
  return shared.at(address, bytes, alignment, Access::kRead);
}

std::byte* write_shared(uint32_t address, uint32_t bytes, uint32_t alignment) {
  std::byte* pointer = shared.at(address, bytes, alignment, Access::kWrite);
  shared.note_store(address, bytes, true);
  return pointer;
}

std::byte* read_shared_async(uint32_t address, uint32_t bytes, uint32_t alignment) {
  std::byte* pointer = shared.at(address, bytes, alignment, Access::kRead);
  shared.check_fenced(address, bytes);
  return pointer;
}

std::byte* write_shared_async(uint32_t address, uint32_t bytes, uint32_t alignment) {
  std::byte* pointer = shared.at(address, bytes, alignment, Access::kWrite);
  shared.note_store(address, bytes, false);
  return pointer;
}

void* shared_base(uint64_t bytes) {
  return read_shared(here.rank() << kRankShift | SharedMemory::kFirstAddress, bytes, 1);
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

uint32_t shared_address(const void* pointer) {
  if (!emulator::shared.holds(pointer)) {
    emulator::fault("shared_address got a pointer to other memory");
  }
  return emulator::shared.address_of(pointer);
}

void pdl_wait() { emulator::earlier_kernels.await(); }

void pdl_launch_dependents() { emulator::earlier_kernels.admit(); }

void begin_guessing() { emulator::earlier_kernels.begin_guessing(); }

void fence_async_shared() {
  emulator::require_hopper("fence.proxy.async");
  emulator::shared.fence();
}

}  // namespace oneflash::ptx

// The calls that the instrumentation makes.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

#define OF_HOOKS(verb, access, bytes)                                             \
  OF_EXPORTED void __tsan_##verb##bytes(const void* pointer) {                    \
    oneflash::emulator::check(pointer, bytes, oneflash::emulator::access, bytes); \
  }                                                                               \
  OF_EXPORTED void __tsan_unaligned_##verb##bytes(const void* pointer) {          \
    oneflash::emulator::check(pointer, bytes, oneflash::emulator::access, 1);     \
  }
#define OF_ALL_HOOKS(verb, access)                                            \
  OF_HOOKS(verb, access, 1)                                                   \
  OF_HOOKS(verb, access, 2)                                                   \
  OF_HOOKS(verb, access, 4)                                                   \
  OF_HOOKS(verb, access, 8)                                                   \
  OF_HOOKS(verb, access, 16)                                                  \
  OF_EXPORTED void __tsan_##verb##_range(const void* pointer, size_t bytes) { \
    oneflash::emulator::check(pointer, bytes, oneflash::emulator::access, 1); \
  }
OF_ALL_HOOKS(read, Access::kRead)
OF_ALL_HOOKS(write, Access::kWrite)

OF_EXPORTED void __tsan_init() {}
OF_EXPORTED void __tsan_func_entry(void* /*caller*/) {}
OF_EXPORTED void __tsan_func_exit() {}

// -fsanitize=alignment sees a vector access before the optimiser splits it into narrow ones.
OF_EXPORTED void __ubsan_handle_type_mismatch_v1_abort(const char* const* source_file,
                                                       uintptr_t /*address*/) {
  oneflash::emulator::fault("misaligned access in ", *source_file, ":",
                            *reinterpret_cast<const uint32_t*>(source_file + 1));
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
