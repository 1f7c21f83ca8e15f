#include "plan/select.h"

#include <bit>
#include <cstdlib>

#include "core/feature_names.h"

namespace oneflash::plan {
namespace {

bool does(const KernelSpec& spec, Job job) {
  return (job != Job::kDq || spec.dq) && (job != Job::kDk || spec.dk) &&
         (job != Job::kDv || spec.dv) && (job != Job::kAllGradients || spec.adds_dq);
}

// In all but its features. A row without a head size takes any.
bool fits(const KernelSpec& spec, const Request& request) {
  return (request.dtype == DType::kAbsent || spec.dtype == request.dtype) &&
         !(spec.features - request.features).has_any(kDefiningFeatures) &&
         does(spec, request.job) && spec.streams_bias == request.streams_bias &&
         (spec.split_kv || !request.split_kv) &&
         (spec.head_dim == 0 ||
          (spec.head_dim >= request.head_dim && spec.value_dim >= request.value_dim));
}

}  // namespace

Request Request::of(std::string_view family, DType dtype, const Problem& problem, Job job) {
  const bool makes_dq = job != Job::kDk && job != Job::kDv;
  return {family,
          dtype,
          features_of(problem) - (makes_dq ? Features{} : kDqFeatures),
          problem.head_dim,
          problem.value_dim,
          job};
}

bool serves(const KernelSpec& spec, const Request& request) {
  return fits(spec, request) && (request.features - spec.features).empty();
}

int chosen_variant() {
  const char* text = std::getenv("ONEFLASH_VARIANT");
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : 0;
}

const Kernel* select(const Chip& chip, const Request& request) {
  const Kernel* first = nullptr;
  for_each_candidate(chip, request, [&](const Kernel& kernel) {
    if (first == nullptr) first = &kernel;
  });
  return first;
}

const Kernel& require(const Chip& chip, const Request& request) {
  const Kernel* kernel = select(chip, request);
  if (kernel == nullptr) {
    fail(ONEFLASH_UNSUPPORTED, "this build cannot serve the call on ", chip.name(), " (sm_",
         chip.architecture(), "), because ", explain_refusal(chip, request));
  }
  return *kernel;
}

std::string explain_refusal(const Chip& chip, const Request& request) {
  const auto family = chip.kernels(request.family);
  if (family.empty()) return concat("it has no ", request.family, " kernel for that chip");
  Features fewest;
  for (const Kernel* kernel : family) {
    const Features lacked = request.features - kernel->spec.features;
    if (fits(kernel->spec, request) &&
        (fewest.empty() || std::popcount(lacked.bits) < std::popcount(fewest.bits))) {
      fewest = lacked;
    }
  }
  const std::string kind = concat(name_of(request.dtype), " and head sizes ", request.head_dim,
                                  " and ", request.value_dim);
  return fewest.empty() ? concat("no ", request.family, " kernel takes ", kind)
                        : concat("its kernels for ", kind, " lack ", list_names(fewest));
}

}  // namespace oneflash::plan
