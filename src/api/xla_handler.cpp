// Runs a pass inside a program that XLA has compiled. The binding packs the call as it compiles, so
// only what XLA decides later is filled in here: the addresses, the device and the stream.
#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>

#include "api/xla_ffi.h"
#include "oneflash.h"
#include "plan/plan.h"

namespace oneflash::xla {
namespace {

Error* make_error(const CallFrame& frame, int code, const char* message) {
  ErrorRequest request{{sizeof request}, message, code};
  return frame.api->create_error(&request);
}

// Empty if there is none of this name and type.
template <typename T>
std::span<const T> array_attribute(const Attributes& attributes, std::string_view name, int dtype) {
  for (int64_t index = 0; index < attributes.size; ++index) {
    const Name& found = *attributes.names[index];
    if (std::string_view(found.text, found.length) != name) continue;
    const auto* array = static_cast<const Array*>(attributes.items[index]);
    if (attributes.types[index] != kAttributeArray || array->dtype != dtype) break;
    return {static_cast<const T*>(array->data), array->size};
  }
  return {};
}

// False if the attributes do not describe the frame's buffers.
bool read_call(const CallFrame& frame, oneflash_attention& call) {
  const auto packed = array_attribute<uint8_t>(frame.attributes, "call", kTypeUint8);
  const auto places = array_attribute<int32_t>(frame.attributes, "places", kTypeInt32);
  if (packed.empty() || packed.size() > sizeof call) return false;
  if (std::ssize(places) != frame.operands.size + frame.results.size) return false;
  std::memcpy(&call, packed.data(), packed.size());
  call.struct_size = sizeof call;
  call.allocate_workspace = nullptr;
  call.report_plan = nullptr;
  call.is_interrupted = nullptr;
  auto place = places.begin();
  for (const Buffers* buffers : {&frame.operands, &frame.results}) {
    for (const Buffer* buffer : std::span(buffers->items, buffers->size)) {
      const auto offset = static_cast<size_t>(*place++);
      if (offset > sizeof call - sizeof(void*)) return false;
      std::memcpy(reinterpret_cast<char*>(&call) + offset, &buffer->data, sizeof(void*));
    }
  }
  return true;
}

// XLA promises less alignment than the kernels need, so the binding asks for that much more.
void align_workspace(oneflash_attention& call) {
  const uint64_t gap =
      -reinterpret_cast<uintptr_t>(call.workspace) % plan::Plan::kWorkspaceAlignment;
  call.workspace = static_cast<char*>(call.workspace) + gap;
  call.workspace_bytes -= std::min(gap, call.workspace_bytes);
}

template <typename Answer>
Error* ask(Error* (*function)(Query<Answer>*), Context* context, Answer& answer) {
  Query<Answer> query{{sizeof query}, context};
  Error* error = function(&query);
  answer = query.answer;
  return error;
}

int error_code(oneflash_status status) {
  if (status == ONEFLASH_UNSUPPORTED) return kErrorUnimplemented;
  return status < ONEFLASH_UNSUPPORTED ? kErrorInvalidArgument : kErrorInternal;
}

Error* handle(const CallFrame& frame) {
  if (Extension* extension = frame.head.extension;
      extension != nullptr && extension->type == kExtensionMetadata) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(extension)->metadata;
    metadata.api_version = {{sizeof(Version)}, kMajorVersion, kMinorVersion};
    metadata.traits = kTraitCommandBuffer;
    return nullptr;
  }
  oneflash_attention call{};
  if (!read_call(frame, call)) {
    return make_error(frame, kErrorInvalidArgument,
                      "the attributes call and places do not fit this release of oneflash");
  }
  if (call.device.type == ONEFLASH_CUDA) {
    const Api& api = *frame.api;
    if (Error* error = ask(api.get_stream, frame.context, call.device.stream)) return error;
    if (Error* error = ask(api.get_device_ordinal, frame.context, call.device.index)) return error;
    align_workspace(call);
  }
  const bool is_backward =
      call.dout.dtype != ONEFLASH_ABSENT && (call.flags & ONEFLASH_TANGENTS) == 0;
  const oneflash_status status = is_backward ? oneflash_backward(&call) : oneflash_forward(&call);
  if (status == ONEFLASH_OK) return nullptr;
  return make_error(frame, error_code(status), oneflash_last_error());
}

}  // namespace
}  // namespace oneflash::xla

void* oneflash_xla_handler(void* call_frame) {
  return oneflash::xla::handle(*static_cast<const oneflash::xla::CallFrame*>(call_frame));
}
