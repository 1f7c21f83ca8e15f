// The kernels that this build holds.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "kernels/spec.h"

namespace oneflash::plan {

// An architecture that a kernel was compiled for.
struct Target {
  enum Reach { kExact, kMajor, kPtx };

  int architecture;
  Reach reach;

  bool runs_on(int chip) const {
    if (reach == kPtx) return chip >= architecture;
    if (reach == kExact || chip == kOrin || architecture == kOrin) return chip == architecture;
    return chip / 10 == architecture / 10 && chip >= architecture;
  }

  std::string name() const {
    return (reach == kPtx ? "compute_" : "sm_") + std::to_string(architecture) +
           (reach == kExact ? "a" : "");
  }

 private:
  static constexpr int kOrin = 87;  // shares no machine code with the desktop chips
};

struct Kernel {
  std::string_view family;
  const char* name;
  KernelSpec spec;
  int threads;
  int cluster_blocks;
  int shared_bytes;
  const unsigned char* image;
  std::vector<Target> targets;
};

struct Manifest {
  std::string_view nvcc_version;  // empty in a build without GPU code
  std::vector<Target> targets;
  std::vector<Kernel> kernels;
};

const Manifest& manifest();

template <template <KernelSpec> class Layout, KernelSpec kSpec>
Kernel describe(std::string_view family, const char* name, const unsigned char* image,
                std::initializer_list<Target> targets) {
  using Shared = typename Layout<kSpec>::Shared;
  const int shared_bytes = std::is_empty_v<Shared> ? 0 : static_cast<int>(sizeof(Shared));
  return {family,       name,  kSpec,  Layout<kSpec>::kThreads, Layout<kSpec>::kClusterBlocks,
          shared_bytes, image, targets};
}

}  // namespace oneflash::plan
