#include "plan/plan.h"

#include "core/feature_names.h"

namespace oneflash::plan {
namespace {

std::string describe(const Launch& launch) {
  const Kernel* kernel = launch.kernel;
  return concat(R"({"kernel": ")", kernel != nullptr ? kernel->name : "memset", R"(", "blocks": )",
                launch.blocks, R"(, "threads": )", kernel != nullptr ? kernel->threads : 0,
                R"(, "cluster": )", launch.cluster_blocks, R"(, "dependency": ")",
                kDependencyNames[static_cast<int>(launch.dependency)], R"("})");
}

std::string describe_choice(const Plan& plan) {
  const Choice& choice = plan.choice;
  if (choice.kernel == nullptr) return "";
  return concat(R"(, "packed_heads": )", choice.packed_heads, R"(, "splits": )",
                choice.splits_on_device ? R"("on_device")" : concat(choice.splits),
                R"(, "gqa_splits": )", choice.gqa_splits, R"(, "query_splits": )",
                choice.query_splits, R"(, "candidates": )", plan.candidates,
                R"(, "estimated_microseconds": )", plan.microseconds,
                plan.cost_terms.empty() ? "" : R"(, "cost_terms": )", plan.cost_terms);
}

}  // namespace

std::string describe(const Plan& plan, const Problem& problem) {
  std::string launches;
  for (const Launch& launch : plan.launches) {
    launches += (launches.empty() ? "" : ", ") + describe(launch);
  }
  return concat(R"({"pass": ")", problem.is_backward() ? "backward" : "forward",
                R"(", "backend": ")", kBackendNames[plan.backend], R"(", "features": [)",
                list_names(features_of(problem), "\""), R"(], "workspace_bytes": )",
                plan.workspace_bytes, describe_choice(plan), R"(, "launches": [)", launches, "]}");
}

}  // namespace oneflash::plan
