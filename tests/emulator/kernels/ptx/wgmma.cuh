#pragma once

#include "core/problem.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

// What the threads of a warpgroup must agree on.
struct WgmmaInstruction {
  DType type;
  int columns;
  uint64_t a;  // unused if A is in registers
  uint64_t b;
  bool a_in_registers;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;

  bool operator==(const WgmmaInstruction&) const = default;
};

OF_EXPORTED void wgmma(const WgmmaInstruction& instruction, float* d, const uint32_t* a);
OF_EXPORTED void wgmma_wait(int pending);

}  // namespace oneflash::emulator

namespace oneflash::ptx {

OF_EXPORTED void wgmma_fence();
OF_EXPORTED void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

inline void pin(float& /*value*/) {}
inline void pin(uint32_t& /*value*/) {}

template <int kColumns>
struct Wgmma {
  template <DType kType, bool kTransposeA, bool kTransposeB>
  static void run(float (&d)[kColumns / 2], uint64_t a, uint64_t b, bool accumulate) {
    emulator::wgmma({kType, kColumns, a, b, false, kTransposeA, kTransposeB, accumulate}, d,
                    nullptr);
  }
  template <DType kType, bool kTransposeB>
  static void run(float (&d)[kColumns / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    emulator::wgmma({kType, kColumns, 0, b, true, false, kTransposeB, accumulate}, d, a);
  }
};

}  // namespace oneflash::ptx
