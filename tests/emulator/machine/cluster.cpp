// What the blocks of a cluster do to each other.
#include "machine/cluster.h"

#include <algorithm>
#include <cstring>

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"
#include "machine/block.h"
#include "machine/mbarrier.h"
#include "machine/memory.h"

namespace oneflash::emulator {

uint64_t& twin_in_block(uint32_t rank, uint64_t& barrier) {
  const uint32_t address = ptx::address_in_block(rank, ptx::shared_address(&barrier));
  if (live_threads(rank) == 0) fault("signals block ", rank, " of its cluster, which has ended");
  return *reinterpret_cast<uint64_t*>(read_shared(address, sizeof barrier, sizeof barrier));
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

uint32_t cluster_rank() {
  emulator::require_hopper("clusters");
  return emulator::here.rank();
}

uint32_t address_in_block(uint32_t rank, uint32_t address) {
  const uint32_t blocks = emulator::here.launch->cluster_blocks;
  if (rank >= blocks) emulator::fault("a cluster of ", blocks, " has no block ", rank);
  return rank << emulator::kRankShift | address % (1U << emulator::kRankShift);
}

void barrier_arrive_in(uint32_t rank, uint64_t& barrier) {
  barrier_arrive(emulator::twin_in_block(rank, barrier));
}

void send_to(uint32_t rank, uint32_t destination, const uint32_t (&words)[4], uint64_t& barrier) {
  std::byte* target =
      emulator::write_shared_async(address_in_block(rank, destination), sizeof words, sizeof words);
  std::memset(target, emulator::kPoison, sizeof words);  // the old contents may go at any time
  emulator::complete_later(
      emulator::twin_in_block(rank, barrier), sizeof words,
      [target, sent = std::to_array(words)] { std::memcpy(target, sent.data(), sizeof sent); });
}

}  // namespace oneflash::ptx
