// The one way from what a call needs to a row of the manifest.
#pragma once

#include <string>
#include <string_view>

#include "plan/chip.h"

namespace oneflash::plan {

// What a kernel must produce.
enum class Job { kAny, kDq, kDk, kDv, kAllGradients };

struct Request {
  std::string_view family;
  DType dtype = DType::kAbsent;  // of the products; kAbsent for any
  Features features;
  int head_dim = 0;
  int value_dim = 0;
  Job job = Job::kAny;
  bool streams_bias = false;
  bool split_kv = false;  // it must be able to

  // For an attention kernel.
  static Request of(std::string_view family, DType dtype, const Problem& problem,
                    Job job = Job::kAny);
};

// A row serves a request only if it declares every one of its features.
bool serves(const KernelSpec& spec, const Request& request);

// The KernelSpec::variant that ONEFLASH_VARIANT asks for, or 0.
int chosen_variant();

// Calls `visit(kernel)` for the first row that serves the request, and for the later ones that
// differ from it only in their tiles. A row of the chosen variant takes the place of them all.
template <typename Visit>
void for_each_candidate(const Chip& chip, const Request& request, Visit visit) {
  const Kernel* first = nullptr;
  const auto competes = [&](const KernelSpec& spec) {
    return serves(spec, request) && (first == nullptr || (spec.head_dim == first->spec.head_dim &&
                                                          spec.value_dim == first->spec.value_dim &&
                                                          spec.features == first->spec.features));
  };
  const auto family = chip.kernels(request.family);
  for (const Kernel* kernel : family) {
    if (kernel->spec.variant == 0) {
      if (first == nullptr && competes(kernel->spec)) first = kernel;
    } else if (kernel->spec.variant == chosen_variant() && competes(kernel->spec)) {
      return visit(*kernel);
    }
  }
  for (const Kernel* kernel : family) {
    if (first != nullptr && kernel->spec.variant == 0 && competes(kernel->spec)) visit(*kernel);
  }
}

// The first candidate, or null.
const Kernel* select(const Chip& chip, const Request& request);

// The same for a request that only a build with ONEFLASH_KERNEL_FILTER can fail.
const Kernel& require(const Chip& chip, const Request& request);

// Why no row serves the request, to follow "because".
std::string explain_refusal(const Chip& chip, const Request& request);

}  // namespace oneflash::plan
