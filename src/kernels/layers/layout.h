// What the host and the kernels of core/layers.h agree on.
#pragma once

#include "core/divisor.h"
#include "core/layers.h"
#include "kernels/spec.h"

namespace oneflash::layers {

template <KernelSpec>
struct RotaryLayout : DefaultLayout {};

// A thread takes 16 features of a head: 8 pairs, or past those, 16 to copy.
struct RotaryParams {
  RotaryProblem problem;
  int32_t count;  // of such pieces
  Divisor pieces;
  Divisor heads;
  Divisor rows;
};

template <KernelSpec>
struct CrossEntropyLayout : DefaultLayout {
  static constexpr int kBlocksPerMultiprocessor = 4;
  struct Shared {
    float tops[kThreads / 32];
    float sums[kThreads / 32][2];
  };
};

// A row stays in the registers of `lanes` threads: a power of two, or whole warps.
struct NormParams {
  static constexpr int kThreads = 512;
  static constexpr int kLaneColumns = 16;

  NormProblem problem;
  Dropout dropout;
  int32_t lanes;
  int32_t row_step;  // how many rows the grid takes at once
};

template <KernelSpec>
struct NormLayout : DefaultLayout {
  static constexpr int kThreads = NormParams::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;
  struct Shared {
    float sums[2][kThreads / 32][2];  // two rounds, so that one barrier a round is enough
  };
};

template <KernelSpec kSpec>
struct NormBackwardLayout : NormLayout<kSpec> {
  static constexpr int kBlocksPerMultiprocessor = 1;
  struct Shared : NormLayout<kSpec>::Shared {
    float dbias[NormParams::kLaneColumns][NormParams::kThreads];
  };
};

}  // namespace oneflash::layers
