// The C ABI, passed on to the real host code once the machine has been told which memory the call
// owns. The functions that are not wrapped here are found in the host library, which this links.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "core/layers.h"
#include "driver.h"
#include "machine/memory.h"
#include "oneflash.h"

namespace oneflash::emulator {
namespace {

[[gnu::constructor]] void become_the_driver() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&become_the_driver), &self);
  setenv("ONEFLASH_CUDA_DRIVER", self.dli_fname, 1);
}

// Declares the bytes from a tensor's lowest element to its highest.
void declare(const char* name, const oneflash_tensor& tensor, Access access) {
  if (tensor.dtype == ONEFLASH_ABSENT) return;
  uint64_t lowest = 0;  // unsigned, since the call has yet to be validated
  uint64_t highest = 0;
  for (int axis = 0; axis < min_of(tensor.rank, 4); ++axis) {
    if (tensor.shape[axis] <= 0) return;
    (tensor.stride[axis] < 0 ? lowest : highest) +=
        static_cast<uint64_t>(tensor.shape[axis] - 1) * tensor.stride[axis];
  }
  const uint64_t size = bytes_of(static_cast<DType>(tensor.dtype));
  const uintptr_t begin = reinterpret_cast<uintptr_t>(tensor.data) + lowest * size;
  declare_region(name, reinterpret_cast<void*>(begin), (highest - lowest + 1) * size, access);
}

#define OF_DECLARE(field, access) declare(#field, call.field, access)

void declare_attention(const oneflash_attention& call, oneflash_pass pass) {
  const Access results = pass == ONEFLASH_FORWARD ? Access::kWrite : Access::kRead;
  const Access gradients = pass == ONEFLASH_FORWARD ? Access::kRead : Access::kWrite;
  const bool appends =
      call.k_new.dtype != ONEFLASH_ABSENT && (call.flags & ONEFLASH_MAX_SCORES) == 0;
  const Access cache = appends ? Access::kWrite : Access::kRead;
  OF_DECLARE(q, Access::kRead);
  OF_DECLARE(k, cache);
  OF_DECLARE(v, cache);
  OF_DECLARE(out, results);
  OF_DECLARE(lse, results);
  OF_DECLARE(dout, results);
  OF_DECLARE(dq, gradients);
  OF_DECLARE(dk, gradients);
  OF_DECLARE(dv, gradients);
  OF_DECLARE(dlse, results);
  OF_DECLARE(delta, gradients);
  OF_DECLARE(dsinks, gradients);
  OF_DECLARE(dbias, gradients);
  OF_DECLARE(indices, Access::kRead);
  OF_DECLARE(mask_query_lists, Access::kRead);
  OF_DECLARE(mask_key_lists, Access::kRead);
  OF_DECLARE(mask_entries, Access::kRead);
  // Every later tensor is only read.
  for (size_t offset = offsetof(oneflash_attention, cu_seqlens_q);
       offset < offsetof(oneflash_attention, user); offset += sizeof(oneflash_tensor)) {
    oneflash_tensor tensor;
    std::memcpy(&tensor, reinterpret_cast<const std::byte*>(&call) + offset, sizeof tensor);
    declare("an index or option tensor", tensor, Access::kRead);
  }
  if (call.workspace != nullptr) {
    declare_region("the workspace", call.workspace, call.workspace_bytes, Access::kWrite);
  }
}

void declare_layer(const Tensor& tensor, int64_t rows, int64_t columns, Access access,
                   int64_t entries = 1, int64_t heads = 1) {
  declare("a layer's tensor",
          {tensor.data,
           static_cast<int32_t>(tensor.dtype),
           4,
           {entries, rows, heads, columns},
           {tensor.batch_stride, tensor.row_stride, tensor.head_stride, 1}},
          access);
}

void declare_layer(const IndexArray& indices, int64_t count) {
  declare_layer({const_cast<void*>(indices.data), 0, indices.stride, 0, 0, indices.dtype}, count, 1,
                Access::kRead);
}

void declare_layer(const RotaryProblem& p) {
  declare_layer(p.out, p.rows, p.dim, Access::kWrite, p.entries, p.heads);
  declare_layer(p.x, p.rows, p.dim, Access::kRead, p.entries, p.heads);
  for (const Tensor& table : {p.cos, p.sin}) {
    declare_layer(table, p.positions, p.pairs, Access::kRead);
  }
  declare_layer(p.cu_seqlens, p.sequences + 1);
  declare_layer(p.offsets, p.sequences);
}

void declare_layer(const CrossEntropyProblem& p) {
  declare_layer(p.dlogits, p.rows, p.classes, Access::kWrite);
  declare_layer(p.logits, p.rows, p.classes, Access::kRead);
  declare_layer(p.lse, p.rows, 1, p.dlogits.present() ? Access::kRead : Access::kWrite);
  declare_layer(p.target, p.rows, 1, Access::kWrite);
  declare_layer(p.dlosses, p.rows, 1, Access::kRead);
  declare_layer(p.labels, p.rows);
}

void declare_layer(const NormProblem& p) {
  const Access inputs = p.dweight.present() ? Access::kWrite : Access::kRead;
  const Access results = p.dweight.present() ? Access::kRead : Access::kWrite;
  for (const Tensor& each : {p.x, p.residual}) declare_layer(each, p.rows, p.columns, inputs);
  for (const Tensor& each : {p.total, p.out, p.keep, p.dtotal}) {
    declare_layer(each, p.rows, p.columns, results);
  }
  for (const Tensor& each : {p.weight, p.bias}) declare_layer(each, 1, p.columns, Access::kRead);
  for (const Tensor& each : {p.dweight, p.dbias}) {
    declare_layer(each, p.partials, p.columns, Access::kWrite);
  }
  declare_layer(p.rowscale, p.rows, 1, Access::kRead);
  declare_layer(p.stats, p.rows, 2, results);
  declare_layer(p.rng_state, 2);
}

template <typename LayerProblem>
void declare_layer(const void* bytes) {
  LayerProblem problem{};
  std::memcpy(&problem, bytes, sizeof problem);
  declare_layer(problem);
}

template <typename... Arguments>
oneflash_status call_host(const char* function, Arguments... arguments) {
  static void* const host = dlopen(OF_HOST_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<oneflash_status (*)(Arguments...)>(dlsym(host, function))(arguments...);
}

template <typename Call, typename Declare>
oneflash_status pass_on(const char* function, const Call* call, Declare declare_memory) {
  const auto real = [&](const Call* passed) { return call_host(function, passed); };
  if (call == nullptr || call->struct_size > sizeof(Call) ||
      call->struct_size < offsetof(Call, device) + sizeof call->device ||
      call->device.type != ONEFLASH_CUDA) {
    return real(call);
  }
  Call whole{};
  std::memcpy(&whole, call, call->struct_size);
  whole.struct_size = sizeof whole;
  const Call theirs = whole;
  const std::lock_guard lock(machine_lock());
  declare_memory(theirs, whole);
  const oneflash_status status = real(&whole);
  expect_launches({});
  forget_regions();
  return status;
}

// Stands between the library and the callbacks of `theirs`, to see the plan and the workspace.
void intercept_callbacks(const oneflash_attention& theirs, oneflash_attention& call) {
  call.user = const_cast<oneflash_attention*>(&theirs);
  call.report_plan = [](void* user, const char* json) {
    const auto& original = *static_cast<const oneflash_attention*>(user);
    expect_launches(json);
    if (original.report_plan != nullptr) original.report_plan(original.user, json);
  };
  if (theirs.allocate_workspace == nullptr) return;
  call.allocate_workspace = [](void* user, uint64_t bytes) {
    const auto& original = *static_cast<const oneflash_attention*>(user);
    void* workspace = original.allocate_workspace(original.user, bytes);
    declare_region("the workspace", workspace, bytes, Access::kWrite);
    return workspace;
  };
}

oneflash_status attend(const char* function, const oneflash_attention* call, oneflash_pass pass) {
  return pass_on(function, call, [&](auto& theirs, auto& passed) {
    declare_attention(theirs, pass);
    intercept_callbacks(theirs, passed);
  });
}

}  // namespace
}  // namespace oneflash::emulator

using oneflash::emulator::Access;
using oneflash::emulator::attend;
using oneflash::emulator::declare;
using oneflash::emulator::pass_on;

oneflash_status oneflash_forward(const oneflash_attention* call) {
  return attend(__func__, call, ONEFLASH_FORWARD);
}

oneflash_status oneflash_backward(const oneflash_attention* call) {
  return attend(__func__, call, ONEFLASH_BACKWARD);
}

oneflash_status oneflash_merge(const oneflash_merge_args* call) {
  return pass_on(__func__, call, [](auto& call, auto& /*passed*/) {
    OF_DECLARE(outs, Access::kRead);
    OF_DECLARE(lses, Access::kRead);
    OF_DECLARE(out, Access::kWrite);
    OF_DECLARE(lse, Access::kWrite);
  });
}

oneflash_status oneflash_dropout_mask(const oneflash_dropout_args* call) {
  return pass_on(__func__, call, [](auto& call, auto& /*passed*/) {
    OF_DECLARE(rng_state, Access::kRead);
    OF_DECLARE(keep, Access::kWrite);
  });
}

extern "C" ONEFLASH_API oneflash_status oneflash_private_layer(oneflash::Layer layer,
                                                               const void* problem, int32_t bytes,
                                                               const oneflash_device* device) {
  namespace emulator = oneflash::emulator;
  using oneflash::Layer;
  const std::lock_guard lock(emulator::machine_lock());
  if (layer == Layer::kRotary) emulator::declare_layer<oneflash::RotaryProblem>(problem);
  if (layer == Layer::kCrossEntropy) {
    emulator::declare_layer<oneflash::CrossEntropyProblem>(problem);
  }
  if (layer == Layer::kNorm) emulator::declare_layer<oneflash::NormProblem>(problem);
  const oneflash_status status = emulator::call_host(__func__, layer, problem, bytes, device);
  emulator::forget_regions();
  return status;
}

// For tests that call the driver's functions themselves.
extern "C" ONEFLASH_API void oneflash_emulator_declare(void* begin, size_t bytes) {
  const std::lock_guard lock(oneflash::emulator::machine_lock());
  oneflash::emulator::forget_regions();
  oneflash::emulator::declare_region("the declared memory", begin, bytes, Access::kWrite);
}
