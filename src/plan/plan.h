// A GPU call, decided but not yet made: its launches with their parameters, and its workspace. It
// is plain data. Nothing in this folder calls the driver; cuda/execute.h does that with a plan.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/tensor_map.h"
#include "oneflash.h"
#include "plan/choice.h"
#include "plan/regions.h"

namespace oneflash::plan {

// What a launch needs of the work before it in the stream. All but the first are programmatic
// dependent launches (PDL): the kernel may start early, and waits in ptx::pdl_wait.
enum class Dependency {
  kSerial,       // it starts when all of that has ended
  kPdl,          // it waits before it touches global memory
  kEarlyItems,   // its first steps need nothing of the launch before it, and it waits after those
  kIndependent,  // it needs nothing of the launch before it, and waits only so as to end last
};

inline constexpr const char* kDependencyNames[] = {"serial", "pdl", "early_items", "independent"};

struct Launch {
  const Kernel* kernel;  // null for a memset, whose parameters are a Clear
  int64_t blocks;
  int cluster_blocks;
  Dependency dependency;
  size_t parameters;  // where they start in Plan::parameters
};

struct Clear {
  void* address;
  int64_t words;
};

// What a TensorMap holds until the driver encodes it. Axes go innermost first.
struct TensorMapRequest {
  void* base;  // null for a map that is not in use
  uint64_t extents[5];
  uint64_t stride_bytes[4];
  uint32_t box[5];
  uint32_t element_bytes;
};
static_assert(sizeof(TensorMapRequest) <= sizeof(TensorMap));

// A place in Plan::parameters that is filled in for each call.
struct Relocation {
  size_t place;
  Regions::Address address;
};

struct MapRelocation : Relocation {
  TensorMapRequest request;
  std::optional<uintptr_t> encoded_for;  // the map is reused while its tensor stays there
};

struct Plan {
  static constexpr uint64_t kWorkspaceAlignment = 256;

  struct alignas(TensorMap) Chunk {
    std::byte bytes[sizeof(TensorMap)];
  };

  oneflash_backend backend = ONEFLASH_BACKEND_CPU;
  Choice choice{};
  int candidates = 0;       // that it was picked from
  double microseconds = 0;  // by the cost model
  std::string cost_terms;   // with ONEFLASH_CANDIDATE; see CostModel::describe_terms

  uint64_t workspace_bytes = 0;
  std::vector<Launch> launches;

  std::vector<Chunk> parameters;
  std::vector<Relocation> pointers;
  std::vector<MapRelocation> tensor_maps;

  std::byte* at(size_t place) { return reinterpret_cast<std::byte*>(parameters.data()) + place; }
};

// As JSON; docs/c-api.md has the format.
std::string describe(const Plan& plan, const Problem& problem);

inline constexpr const char* kBackendNames[] = {"auto", "cpu", "simt", "mma", "sm90"};

}  // namespace oneflash::plan
