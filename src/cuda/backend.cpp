// Chooses a GPU back end for a call, and runs it.
#include "cuda/backend.h"

#include <array>

#include "core/error.h"
#include "cuda/backends.h"
#include "cuda/shared_steps.h"

namespace oneflash::cuda {
namespace {

// Best first.
const std::array kBackends{&kDecodeBackend, &kSm90Backend, &kMmaBackend, &kSimtBackend};

constexpr int kWarps = DefaultLayout::kThreads / 32;

std::string joined_targets(const char* quote) {
  std::string text;
  for (const Target& target : manifest().targets) {
    text += concat(text.empty() ? "" : ", ", quote, target.name(), quote);
  }
  return text;
}

const Backend& best_backend(const Device& device) {
  for (const Backend* backend : kBackends) {
    if (backend != &kDecodeBackend && !device.kernels(backend->family).empty()) return *backend;
  }
  const int version = driver().version;
  fail(ONEFLASH_UNSUPPORTED, device.name(), " is sm_", device.architecture(), " (driver for CUDA ",
       version / 1000, ".", version % 1000 / 10, "), but this build of oneflash has code for ",
       joined_targets(""),
       " only. oneflash needs sm_61 or later and driver 525 or later; for such "
       "a GPU, install a release wheel or rebuild with ONEFLASH_CUDA_ARCHITECTURES=native");
}

Device& usable_device(const oneflash_device& device) {
  if (manifest().kernels.empty()) {
    fail(ONEFLASH_UNSUPPORTED,
         "this build of oneflash has no GPU code, because nvcc was missing or no architecture was "
         "chosen when it was built: install a release wheel, or put nvcc on PATH and reinstall");
  }
  return Device::get(device.index);
}

const Backend& choose_backend(const Device& device, const Problem& problem, oneflash_pass pass,
                              oneflash_backend forced) {
  std::array<const char*, std::tuple_size_v<decltype(kBackends)>> refusals{};
  for (size_t i = 0; i < kBackends.size(); ++i) {
    const Backend& backend = *kBackends[i];
    if (forced != ONEFLASH_BACKEND_AUTO && forced != backend.id) continue;
    refusals[i] = device.kernels(backend.family).empty()
                      ? "this build has none of its kernels for that chip"
                      : backend.refusal(device, problem, pass);
    if (refusals[i] == nullptr) return backend;
  }
  best_backend(device);
  std::string reasons;
  for (size_t i = 0; i < kBackends.size(); ++i) {
    if (refusals[i] != nullptr) {
      reasons += concat("; not ", kBackends[i]->name, ", because ", refusals[i]);
    }
  }
  fail(ONEFLASH_UNSUPPORTED,
       forced == ONEFLASH_BACKEND_AUTO ? "no back end can" : "the forced back end cannot",
       " serve this call on ", device.name(), reasons);
}

void enqueue(Launcher& launcher, const Backend& backend, const Problem& problem,
             oneflash_pass pass) {
  if (pass == ONEFLASH_FORWARD) {
    backend.forward(launcher,
                    &backend == &kDecodeBackend ? problem : append_to_cache(launcher, problem));
    return;
  }
  const Tensor delta = backend.backward(launcher, problem);
  if (problem.grad.dsinks.present()) {
    Problem finished = problem;
    finished.grad.delta = delta;
    launcher.launch(launcher.only_kernel("sink_gradient"), problem.heads, finished);
  }
}

Plan rehearse(Device& device, const Backend& backend, const Problem& problem, oneflash_pass pass) {
  Launcher rehearsal(device);
  enqueue(rehearsal, backend, problem, pass);
  return {backend.id, rehearsal.workspace_bytes()};
}

// For the kernels that give a warp to each vector.
template <typename Params>
void launch_small(std::string_view family, int64_t vectors, const Params& params,
                  const oneflash_device& where) {
  Device& device = usable_device(where);
  best_backend(device);
  const ContextScope scope(device);
  Launcher launcher(device, where.stream, nullptr);
  launcher.launch(launcher.only_kernel(family), launcher.strided_grid(vectors, kWarps), params);
}

std::string quoted(std::string_view text) {
  std::string json = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return json + '"';
}

std::string describe_device(int ordinal) {
  const Device& device = Device::get(ordinal);
  std::string backend = "null";
  std::string error = "null";
  try {
    backend = quoted(best_backend(usable_device({ONEFLASH_CUDA, ordinal})).name);
  } catch (const Error& failure) {
    error = quoted(failure.what());
  }
  return concat(R"({"index": )", ordinal, R"(, "name": )", quoted(device.name()),
                R"(, "architecture": "sm_)", device.architecture(), R"(", "multiprocessors": )",
                device.multiprocessors(), R"(, "memory_bytes": )", device.memory_bytes(),
                R"(, "backend": )", backend, R"(, "error": )", error, "}");
}

std::string describe_driver() {
  std::string version = "null";
  std::string error = "null";
  std::string devices;
  try {
    version = quoted(concat(driver().version / 1000, ".", driver().version % 1000 / 10));
    for (int ordinal = 0; ordinal < Device::count(); ++ordinal) {
      devices += concat(ordinal == 0 ? "" : ", ", describe_device(ordinal));
    }
  } catch (const Error& failure) {
    error = quoted(failure.what());
  }
  return concat(R"(, "driver": )", version, R"(, "error": )", error, R"(, "devices": [)", devices,
                "]");
}

}  // namespace

Plan plan(const Problem& problem, oneflash_pass pass, oneflash_backend backend,
          const oneflash_device& device) {
  Device& gpu = usable_device(device);
  return rehearse(gpu, choose_backend(gpu, problem, pass, backend), problem, pass);
}

Plan run(const Problem& problem, oneflash_pass pass, oneflash_backend backend,
         const oneflash_device& device, void* workspace, uint64_t workspace_bytes) {
  Device& gpu = usable_device(device);
  const Backend& chosen = choose_backend(gpu, problem, pass, backend);
  const Plan planned = rehearse(gpu, chosen, problem, pass);
  if (planned.workspace_bytes <= workspace_bytes) {
    const ContextScope scope(gpu);
    Launcher launcher(gpu, device.stream, workspace);
    enqueue(launcher, chosen, problem, pass);
  }
  return planned;
}

void merge(const MergeProblem& problem, const oneflash_device& device) {
  launch_small("merge", problem.rows * problem.heads, problem, device);
}

void dropout_mask(const DropoutMaskProblem& problem, const oneflash_device& device) {
  launch_small("dropout_mask", int64_t{problem.batch} * problem.heads * problem.queries, problem,
               device);
}

bool is_capturing(const oneflash_device& device) {
  const ContextScope scope(usable_device(device));
  int status = 0;
  check(driver().cuStreamIsCapturing(static_cast<Stream>(device.stream), &status),
        "asking whether the stream is capturing");
  return status != 0;
}

void read_back(void* destination, const void* source, size_t bytes, const oneflash_device& device) {
  const ContextScope scope(usable_device(device));
  const RelaxedCapture relaxed;
  auto* const stream = static_cast<Stream>(device.stream);
  const char* what = "reading an index tensor back";
  check(driver().cuMemcpyDtoHAsync_v2(destination, reinterpret_cast<uintptr_t>(source), bytes,
                                      stream),
        what);
  check(driver().cuStreamSynchronize(stream), what);
}

std::string describe(bool probe) {
  const Manifest& built = manifest();
  return concat(R"({"nvcc": )", built.nvcc_version.empty() ? "null" : quoted(built.nvcc_version),
                R"(, "architectures": [)", joined_targets("\""), R"(], "kernels": )",
                built.kernels.size(), probe ? describe_driver() : "", "}");
}

}  // namespace oneflash::cuda
