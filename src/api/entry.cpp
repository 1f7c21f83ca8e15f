// The functions of oneflash.h: they choose a back end, and let no exception out.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <new>

#include "api/arguments.h"
#include "api/device_indices.h"
#include "api/index_check.h"
#include "api/normalise.h"
#include "api/sized_structs.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/execute.h"
#include "plan/layers.h"
#include "plan/recent_plans.h"

namespace oneflash::api {
namespace {

using plan::kBackendNames;
using plan::Plan;

// Of a fixed size, so that reporting a failure cannot fail.
thread_local std::array<char, 1024> last_error{};
thread_local std::array<char, 4096>
    last_error_parts{};  // empty if it has none, or they are too long

oneflash_status report(oneflash_status status, const char* message,
                       std::string_view parts = {}) noexcept {
  last_error_parts[parts.size() < last_error_parts.size()
                       ? parts.copy(last_error_parts.data(), parts.size())
                       : 0] = '\0';
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <typename Body>
oneflash_status guarded(const Body& body) noexcept {
  try {
    body();
    return ONEFLASH_OK;
  } catch (const Error& error) {
    return report(error.status(), error.what(), error.parts());
  } catch (const std::bad_alloc&) {
    return report(ONEFLASH_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(ONEFLASH_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(ONEFLASH_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

oneflash_backend choose_backend(const oneflash_attention& call) {
  int64_t backend = call.backend;
  const char* source = "backend";
  if (backend < 0 || backend >= std::ssize(kBackendNames)) {
    refuse("backend is ", backend, "; it must be from 0 to ", std::size(kBackendNames) - 1);
  }
  if (backend == ONEFLASH_BACKEND_AUTO) {
    source = "ONEFLASH_BACKEND";
    const std::string_view name = environment(source);
    if (name.empty()) return ONEFLASH_BACKEND_AUTO;
    backend = std::ranges::find(kBackendNames, name) - kBackendNames;
    if (backend == std::ssize(kBackendNames)) {
      refuse(source, " is '", name, "'; it must be auto, cpu, simt, mma or sm90");
    }
  }
  const bool on_cpu = call.device.type == ONEFLASH_CPU;
  if (backend != ONEFLASH_BACKEND_AUTO && (backend == ONEFLASH_BACKEND_CPU) != on_cpu) {
    fail(ONEFLASH_UNSUPPORTED, source, " is '", kBackendNames[backend],
         "', but the tensors are on ",
         on_cpu ? "the CPU, which takes cpu" : "a GPU, which takes simt, mma or sm90");
  }
  return static_cast<oneflash_backend>(backend);
}

void report_plan(const oneflash_attention& call, const Problem& problem, const Plan& planned) {
  if (call.report_plan != nullptr) {
    call.report_plan(call.user, plan::describe(planned, problem).c_str());
  }
}

plan::BorrowedPlan plan_on_gpu(const oneflash_attention& call, const Problem& problem) {
  const oneflash_backend backend = choose_backend(call);
  return {cuda::usable_device(call.device).chip(), problem, backend};
}

Plan plan_on_cpu(const oneflash_attention& call) {
  choose_backend(call);  // for its refusals
  return {};
}

void check_workspace_alignment(const char* name, const void* workspace) {
  if (const uintptr_t excess = reinterpret_cast<uintptr_t>(workspace) % Plan::kWorkspaceAlignment) {
    refuse(name, " starts ", excess, " bytes past a multiple of ", Plan::kWorkspaceAlignment,
           "; it must be aligned to that");
  }
}

void* workspace_of(const oneflash_attention& call, uint64_t bytes) {
  if (bytes <= call.workspace_bytes) return call.workspace;
  if (call.allocate_workspace == nullptr) {
    fail(ONEFLASH_WORKSPACE_TOO_SMALL, "workspace_bytes is ", call.workspace_bytes,
         "; this call needs ", bytes);
  }
  void* workspace = call.allocate_workspace(call.user, bytes);
  if (workspace == nullptr) {
    fail(ONEFLASH_OUT_OF_MEMORY, "allocate_workspace returned null for ", bytes, " bytes");
  }
  check_workspace_alignment("the result of allocate_workspace", workspace);
  return workspace;
}

void attend_on_gpu(const oneflash_attention& call, const Problem& problem) {
  if (call.workspace == nullptr && call.workspace_bytes != 0) {
    refuse("workspace is null, so workspace_bytes must be 0, not ", call.workspace_bytes);
  }
  check_workspace_alignment("workspace", call.workspace);
  plan::BorrowedPlan borrowed = plan_on_gpu(call, problem);
  report_plan(call, problem, borrowed.plan());
  const std::string_view check = environment("ONEFLASH_CHECK");
  if (!check.empty() && check != "0" && !cuda::is_capturing(call.device)) {
    check_device_indices(problem, call.device);
  }
  void* workspace = workspace_of(call, borrowed.plan().workspace_bytes);
  cuda::execute(borrowed.plan(), borrowed.regions_with(workspace),
                cuda::Device::get(call.device.index), call.device.stream);
}

void attend(const oneflash_attention* theirs, oneflash_pass pass) {
  const oneflash_attention call = read_call(theirs);
  const Problem problem = normalise(call, pass);
  if (call.device.type == ONEFLASH_CUDA) return attend_on_gpu(call, problem);
  check_indices(problem);
  report_plan(call, problem, plan_on_cpu(call));
  cpu::Interrupt interrupt(call.is_interrupted, call.user);
  (pass == ONEFLASH_FORWARD ? cpu::forward : cpu::backward)(problem, call.device.index, interrupt);
  if (interrupt.happened()) fail(ONEFLASH_INTERRUPTED, "the call was interrupted");
}

// For the calls that need no workspace.
template <typename SmallProblem>
void run_on_gpu(const SmallProblem& problem, const oneflash_device& device) {
  cuda::Device& gpu = cuda::usable_device(device);
  Plan planned = plan::make_plan(gpu.chip(), problem);
  cuda::execute(planned, {}, gpu, device.stream);
}

template <typename LayerProblem>
void run_layer(const void* problem, int32_t bytes, const oneflash_device& device) {
  if (bytes != sizeof(LayerProblem)) refuse("the library and the Python package do not match");
  LayerProblem aligned{};
  std::memcpy(&aligned, problem, sizeof aligned);
  run_on_gpu(aligned, device);
}

void get_plan(const oneflash_attention* theirs, int32_t pass_number, oneflash_plan* result) {
  if (pass_number != ONEFLASH_FORWARD && pass_number != ONEFLASH_BACKWARD) {
    refuse("pass is ", pass_number, "; it must be 0 (forward) or 1 (backward)");
  }
  const auto pass = static_cast<oneflash_pass>(pass_number);
  const uint32_t size = common_size("plan", result, sizeof(oneflash_plan));
  const oneflash_attention call = read_call(theirs);
  const Problem problem = normalise(call, pass);
  const auto answer = [&](const Plan& chosen) {
    report_plan(call, problem, chosen);
    const oneflash_plan plan{result->struct_size, chosen.backend, chosen.workspace_bytes};
    std::memcpy(result, &plan, size);
  };
  if (call.device.type != ONEFLASH_CUDA) return answer(plan_on_cpu(call));
  answer(plan_on_gpu(call, problem).plan());
}

}  // namespace
}  // namespace oneflash::api

namespace api = oneflash::api;

oneflash_status oneflash_forward(const oneflash_attention* call) {
  return api::guarded([=] { api::attend(call, ONEFLASH_FORWARD); });
}

oneflash_status oneflash_backward(const oneflash_attention* call) {
  return api::guarded([=] { api::attend(call, ONEFLASH_BACKWARD); });
}

oneflash_status oneflash_get_plan(const oneflash_attention* call, int32_t pass,
                                  oneflash_plan* plan) {
  return api::guarded([=] { api::get_plan(call, pass, plan); });
}

oneflash_status oneflash_merge(const oneflash_merge_args* call) {
  return api::guarded([=] {
    const oneflash_merge_args args = api::read_call(call);
    if (args.device.type == ONEFLASH_CUDA) {
      api::run_on_gpu(api::normalise(args), args.device);
    } else {
      oneflash::cpu::merge(api::normalise(args), args.device.index);
    }
  });
}

oneflash_status oneflash_dropout_mask(const oneflash_dropout_args* call) {
  return api::guarded([=] {
    const oneflash_dropout_args args = api::read_call(call);
    if (args.device.type == ONEFLASH_CUDA) {
      api::run_on_gpu(api::normalise(args), args.device);
    } else {
      oneflash::cpu::dropout_mask(api::normalise(args), args.device.index);
    }
  });
}

// For the Python package of the same release alone; see core/layers.h.
extern "C" ONEFLASH_API oneflash_status oneflash_private_layer(oneflash::Layer layer,
                                                               const void* problem, int32_t bytes,
                                                               const oneflash_device* device) {
  using oneflash::Layer;
  const auto run = layer == Layer::kRotary ? api::run_layer<oneflash::RotaryProblem>
                   : layer == Layer::kNorm ? api::run_layer<oneflash::NormProblem>
                                           : api::run_layer<oneflash::CrossEntropyProblem>;
  return api::guarded([=] { run(problem, bytes, *device); });
}

const char* oneflash_last_error() { return api::last_error.data(); }

const char* oneflash_last_error_parts() {
  if (api::last_error_parts[0] != '\0') return api::last_error_parts.data();
  thread_local std::string whole;
  try {
    whole = oneflash::Message(api::last_error.data()).json();
    return whole.c_str();
  } catch (const std::bad_alloc&) {
    return R"([{"text": "out of host memory"}])";
  }
}

const char* oneflash_version() { return ONEFLASH_VERSION; }

const char* oneflash_describe(int32_t probe_gpus) {
  thread_local std::string text;
  const oneflash_status status = api::guarded([=] {
    text = oneflash::concat(R"({"version": ")" ONEFLASH_VERSION R"(", "cpu": )",
                            oneflash::cpu::describe(), R"(, "cuda": )",
                            oneflash::cuda::describe(probe_gpus != 0), "}");
  });
  return status == ONEFLASH_OK ? text.c_str() : nullptr;
}
