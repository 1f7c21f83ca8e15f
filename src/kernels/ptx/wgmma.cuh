// Hopper's warpgroup matrix product: a 64 x N tile of floats += A (64 x 32 bytes) * B.
//
// Call wgmma_fence, issue a batch, wgmma_commit, and later wgmma_wait. Until then the accumulators
// and a register A operand belong to the tensor cores.
#pragma once

#include "core/problem.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

OF_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OF_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest `kPending` batches.
template <int kPending>
OF_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a register's uses across a neighbouring fence or wait.
OF_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
OF_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Wgmma<N>::run<type, transposes...>(d, a, b, accumulate). `a` is a descriptor or four registers,
// and `b` a descriptor. Only the 16-bit types can be transposed.
template <int kColumns>
struct Wgmma;

// clang-format off
// The instruction names every accumulator, so each width extends the lists of the one before.
#define OF_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define OF_VALUES_16 OF_EIGHT(0)
#define OF_VALUES_32 OF_VALUES_16, OF_EIGHT(8)
#define OF_VALUES_48 OF_VALUES_32, OF_EIGHT(16)
#define OF_VALUES_64 OF_VALUES_48, OF_EIGHT(24)
#define OF_VALUES_80 OF_VALUES_64, OF_EIGHT(32)
#define OF_VALUES_96 OF_VALUES_80, OF_EIGHT(40)
#define OF_VALUES_112 OF_VALUES_96, OF_EIGHT(48)
#define OF_VALUES_128 OF_VALUES_112, OF_EIGHT(56)
#define OF_VALUES_144 OF_VALUES_128, OF_EIGHT(64)
#define OF_VALUES_160 OF_VALUES_144, OF_EIGHT(72)
#define OF_VALUES_176 OF_VALUES_160, OF_EIGHT(80)
#define OF_VALUES_192 OF_VALUES_176, OF_EIGHT(88)
#define OF_VALUES_208 OF_VALUES_192, OF_EIGHT(96)
#define OF_VALUES_224 OF_VALUES_208, OF_EIGHT(104)
#define OF_VALUES_240 OF_VALUES_224, OF_EIGHT(112)
#define OF_VALUES_256 OF_VALUES_240, OF_EIGHT(120)
#define OF_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define OF_NAMES_32 OF_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OF_NAMES_48 OF_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define OF_NAMES_64 OF_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OF_NAMES_80 OF_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OF_NAMES_96 OF_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OF_NAMES_112 OF_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define OF_NAMES_128 OF_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define OF_NAMES_144 OF_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define OF_NAMES_160 OF_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define OF_NAMES_176 OF_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define OF_NAMES_192 OF_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define OF_NAMES_208 OF_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define OF_NAMES_224 OF_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define OF_NAMES_240 OF_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define OF_NAMES_256 OF_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define OF_ISSUE(N, types, flag, operands, ...)                                        \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0;\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #N types " {" OF_NAMES_##N "}, "    \
               operands ";}" : OF_VALUES_##N : "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define OF_ISSUE_TYPED(N, flag, operands, transposes, ...)                             \
  if constexpr (kType == DType::kBF16) {                                               \
    OF_ISSUE(N, "k16.f32.bf16.bf16", flag, operands ", p, 1, 1, " transposes, __VA_ARGS__); \
  } else if constexpr (kType == DType::kF16) {                                         \
    OF_ISSUE(N, "k16.f32.f16.f16", flag, operands ", p, 1, 1, " transposes, __VA_ARGS__); \
  } else {                                                                             \
    OF_ISSUE(N, "k32.f32.e4m3.e4m3", flag, operands ", p, 1, 1", __VA_ARGS__);         \
  }

// i0 to i6 are the operand numbers that follow the accumulators'.
#define OF_WGMMA(N, i0, i1, i2, i3, i4, i5, i6)                                        \
  template <>                                                                          \
  struct Wgmma<N> {                                                                    \
    template <DType kType, bool kTransposeA, bool kTransposeB>                         \
    OF_DEVICE static void run(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) { \
      OF_ISSUE_TYPED(N, i0, "%" #i1 ", %" #i2, "%" #i3 ", %" #i4, "l"(a), "l"(b),      \
                     "n"(int{kTransposeA}), "n"(int{kTransposeB}))                     \
    }                                                                                  \
    template <DType kType, bool kTransposeB>                                           \
    OF_DEVICE static void run(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b,   \
                              bool accumulate) {                                       \
      OF_ISSUE_TYPED(N, i0, "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5, "%" #i6, \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposeB})) \
    }                                                                                  \
  };

OF_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
OF_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
OF_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
OF_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
OF_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
OF_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
OF_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
OF_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
OF_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
OF_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
OF_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
OF_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
OF_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
OF_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
OF_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
OF_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace oneflash::ptx
