// A warp's matrix product: a 16 x 8 tile of floats += A (16 x 32 bytes) * B (32 bytes x 8).
//
// With g = lane / 4 and q = lane % 4, d[i] is row g + 8 * (i / 2), column 2 * q + i % 2. Along the
// summed side, counted in 4-byte words, a[i] is word q + 4 * (i / 2) of row g + 8 * (i % 2), and
// b0 and b1 are words q and q + 4 of column g.
#pragma once

#include "core/problem.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

#define OF_MMA(shape_and_types)                                          \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// kF16 needs sm_75, and the others sm_80. kF32 is TF32: the low 13 bits of an operand are ignored.
template <DType kType>
OF_DEVICE void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == DType::kF32) {
    OF_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  } else if constexpr (kType == DType::kBF16) {
    OF_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else if constexpr (kArchitecture >= 80) {
    OF_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

#undef OF_MMA

}  // namespace oneflash::ptx
