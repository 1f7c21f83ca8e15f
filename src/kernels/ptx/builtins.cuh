// CUDA's built-ins. Kernels reach the hardware through the headers of this folder alone, so the
// tests can swap the folder for an emulation and compile the same kernels as host C++.
#pragma once

#include <cstdint>

#define OF_DEVICE __device__ __forceinline__
// For a hot function that touches no memory but its thread's own variables.
#define OF_REGISTERS_ONLY OF_DEVICE
#define OF_UNROLL _Pragma("unroll")
#define OF_NO_UNROLL _Pragma("unroll 1")

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define OF_GRID_CONSTANT
#else
#define OF_GRID_CONSTANT __grid_constant__
#endif

// Defines the entry point of `Kernel`: a struct with Params, Layout and a static `run`.
#define OF_DEFINE_KERNEL(name, Kernel)                                                   \
  extern "C" __global__ void __launch_bounds__(Kernel::Layout::kThreads,                 \
                                               Kernel::Layout::kBlocksPerMultiprocessor) \
      name(const OF_GRID_CONSTANT Kernel::Params params) {                               \
    Kernel::run(params);                                                                 \
  }

namespace oneflash::ptx {

#ifdef __CUDA_ARCH__
inline constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArchitecture = 0;
#endif

// Blocks and grids have one dimension.
OF_DEVICE int thread_index() { return static_cast<int>(threadIdx.x & 1023U); }  // seen to be >= 0
OF_DEVICE uint32_t block_index() { return blockIdx.x; }
OF_DEVICE uint32_t grid_size() { return gridDim.x; }

// The lane's number, read anew, so that nothing that follows from it takes up a register elsewhere.
OF_DEVICE int fresh_lane() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % 32);
}

// The block's shared memory, which starts on a 1024-byte boundary.
template <typename T>
OF_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

OF_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

OF_DEVICE void sync_block() { __syncthreads(); }
OF_DEVICE void sync_warp() { __syncwarp(); }

// The whole warp takes part in each of these.
template <typename T>
OF_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}
template <typename T>
OF_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}
OF_DEVICE bool any(bool predicate) { return __any_sync(~0U, predicate) != 0; }
OF_DEVICE uint32_t ballot(bool predicate) { return __ballot_sync(~0U, predicate); }

// Relaxed, on global or shared memory. They return the old value.
OF_DEVICE uint32_t atomic_add(uint32_t* target, uint32_t value) { return atomicAdd(target, value); }
OF_DEVICE float atomic_add(float* target, float value) { return atomicAdd(target, value); }

// Programmatic dependent launch (PDL): from sm_90, a kernel can be set going before the earlier
// ones of its stream have ended. It must then wait for them before it touches global memory.
OF_DEVICE void pdl_wait() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}
// Marks a thread that reads before that wait all the same, and trusts nothing that it finds.
OF_DEVICE void begin_guessing() {}
OF_DEVICE void pdl_launch_dependents() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// `bits` is not 0.
OF_DEVICE int lowest_set_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }

// Byte i of the result is the byte of (low, high) that nibble i of `selector` numbers.
OF_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

}  // namespace oneflash::ptx
