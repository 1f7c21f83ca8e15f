// Clusters: thread blocks that run at the same time, and reach each other's shared memory. They are
// adjacent in the grid. A block may not end while another can still write to it.
#pragma once

#include "core/tensor_map.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

// The block's number in its cluster.
OF_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Waits for the cluster's threads that have not returned. Barriers that they have initialised can
// then be used by all.
OF_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A shared address holds its block's rank. This gives the same place in another block. For
// rank 0 those bits are zero, as wgmma's descriptors need them.
OF_DEVICE uint32_t address_in_block(uint32_t rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// In these, `barrier` and `destination` stand for their twins in the block of that rank.
OF_DEVICE void barrier_arrive_in(uint32_t rank, uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                   address_in_block(rank, shared_address(&barrier)))
               : "memory");
}

// Stores 16 bytes, which count towards the barrier's.
OF_DEVICE void send_to(uint32_t rank, uint32_t destination, const uint32_t (&words)[4],
                       uint64_t& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in_block(rank, destination)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),
      "r"(address_in_block(rank, shared_address(&barrier)))
      : "memory");
}

// As load_box, but one read of L2 serves the blocks of rank 0 and 1, and reports to both barriers.
OF_DEVICE void multicast_box(uint32_t destination, const TensorMap& map, const BoxOrigin& at,
                             uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(at.wrap),
      "r"(shared_address(&barrier)), "h"(uint16_t{3})
      : "memory");
}

}  // namespace oneflash::ptx
