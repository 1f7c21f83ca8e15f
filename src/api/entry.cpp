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

namespace oneflash::api {
namespace {

constexpr std::array kBackendNames{"auto", "cpu", "simt", "mma", "sm90"};
constexpr uintptr_t kWorkspaceAlignment = 256;

// Of a fixed size, so that reporting a failure cannot fail.
thread_local std::array<char, 1024> last_error{};

oneflash_status report(oneflash_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <typename Body>
oneflash_status guarded(const Body& body) noexcept {
  try {
    body();
    return ONEFLASH_OK;
  } catch (const Error& error) {
    return report(error.status(), error.what());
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
    refuse("backend is ", backend, "; it must be from 0 to ", kBackendNames.size() - 1);
  }
  if (backend == ONEFLASH_BACKEND_AUTO) {
    source = "ONEFLASH_BACKEND";
    const std::string_view name = environment(source);
    if (name.empty()) return ONEFLASH_BACKEND_AUTO;
    backend = std::find(kBackendNames.begin(), kBackendNames.end(), name) - kBackendNames.begin();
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

void run_on_gpu(const oneflash_attention& call, const Problem& problem, oneflash_pass pass,
                oneflash_backend backend) {
  if (call.workspace == nullptr && call.workspace_bytes != 0) {
    refuse("workspace is null, so workspace_bytes must be 0, not ", call.workspace_bytes);
  }
  if (const uintptr_t excess = reinterpret_cast<uintptr_t>(call.workspace) % kWorkspaceAlignment) {
    refuse("workspace starts ", excess, " bytes past a multiple of ", kWorkspaceAlignment,
           "; it must be aligned to that");
  }
  const std::string_view check = environment("ONEFLASH_CHECK");
  if (!check.empty() && check != "0" && !cuda::is_capturing(call.device)) {
    check_device_indices(problem, call.device);
  }
  const cuda::Plan plan =
      cuda::run(problem, pass, backend, call.device, call.workspace, call.workspace_bytes);
  if (plan.workspace_bytes > call.workspace_bytes) {
    fail(ONEFLASH_WORKSPACE_TOO_SMALL, "workspace_bytes is ", call.workspace_bytes,
         "; this call needs ", plan.workspace_bytes);
  }
}

void attend(const oneflash_attention* theirs, oneflash_pass pass) {
  const oneflash_attention call = read_call(theirs);
  const Problem problem = normalise(call, pass);
  const oneflash_backend backend = choose_backend(call);
  if (call.device.type == ONEFLASH_CUDA) {
    run_on_gpu(call, problem, pass, backend);
    return;
  }
  check_indices(problem);
  (pass == ONEFLASH_FORWARD ? cpu::forward : cpu::backward)(problem, call.device.index);
}

void get_plan(const oneflash_attention* theirs, int32_t pass_number, oneflash_plan* result) {
  if (pass_number != ONEFLASH_FORWARD && pass_number != ONEFLASH_BACKWARD) {
    refuse("pass is ", pass_number, "; it must be 0 (forward) or 1 (backward)");
  }
  const auto pass = static_cast<oneflash_pass>(pass_number);
  const uint32_t size = common_size("plan", result, sizeof(oneflash_plan));
  const oneflash_attention call = read_call(theirs);
  const Problem problem = normalise(call, pass);
  const oneflash_backend backend = choose_backend(call);
  const cuda::Plan chosen = call.device.type == ONEFLASH_CUDA
                                ? cuda::plan(problem, pass, backend, call.device)
                                : cuda::Plan{ONEFLASH_BACKEND_CPU, 0};
  const oneflash_plan plan{result->struct_size, chosen.backend, chosen.workspace_bytes};
  std::memcpy(result, &plan, size);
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
      oneflash::cuda::merge(api::normalise(args), args.device);
    } else {
      oneflash::cpu::merge(api::normalise(args), args.device.index);
    }
  });
}

oneflash_status oneflash_dropout_mask(const oneflash_dropout_args* call) {
  return api::guarded([=] {
    const oneflash_dropout_args args = api::read_call(call);
    if (args.device.type == ONEFLASH_CUDA) {
      oneflash::cuda::dropout_mask(api::normalise(args), args.device);
    } else {
      oneflash::cpu::dropout_mask(api::normalise(args), args.device.index);
    }
  });
}

const char* oneflash_last_error() { return api::last_error.data(); }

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
