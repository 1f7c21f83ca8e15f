// Hopper's asynchronous bulk copies. Every tensor map has five dimensions.
#pragma once

#include "core/tensor_map.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

// What `createpolicy.fractional` gives for each priority on Hopper, without its instructions.
enum class Eviction : uint64_t {
  kNormal = 0x1000000000000000,
  kFirst = 0x12F0000000000000,
};

OF_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies a box to shared memory, with zeros for what is out of range. The whole box counts towards
// the barrier's bytes.
OF_DEVICE void load_box(uint32_t destination, const TensorMap& map, const BoxOrigin& at,
                        uint64_t& barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(at.wrap),
      "r"(shared_address(&barrier)), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// Brings a box into L2.
OF_DEVICE void prefetch_box(const TensorMap& map, const BoxOrigin& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(at.wrap)
               : "memory");
}

// The same for a run of memory. Address and size are multiples of 16 bytes.
OF_DEVICE void prefetch_bytes(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// Copies a box from shared memory, dropping what is out of range. It joins the next bulk group.
OF_DEVICE void store_box(const TensorMap& map, const BoxOrigin& at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          "l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(at.wrap), "r"(source)
      : "memory");
}

// Adds floats in shared memory to global memory. Addresses and size are multiples of 16 bytes.
OF_DEVICE void bulk_add(float* destination, uint32_t source, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(source), "r"(bytes)
               : "memory");
}

OF_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's newest `kPending` groups have read their sources.
template <int kPending>
OF_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The same, until they have written their results too.
template <int kPending>
OF_DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace oneflash::ptx
