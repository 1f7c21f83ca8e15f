// The little of XLA's foreign function interface that we use, declared here so that building needs
// no files of jaxlib. XLA only appends to these structs. tests/xla_ffi_check.cpp compares them
// with its header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace oneflash::xla {

// XLA accepts handlers of its own minor version and of earlier ones.
inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 1;

// The values of XLA's enumerations.
inline constexpr int kExtensionMetadata = 1;
inline constexpr int kAttributeArray = 1;
inline constexpr int kTypeInt32 = 4;
inline constexpr int kTypeUint8 = 6;
inline constexpr int kErrorInvalidArgument = 3;
inline constexpr int kErrorUnimplemented = 12;
inline constexpr int kErrorInternal = 13;
inline constexpr uint32_t kTraitCommandBuffer = 1;  // a CUDA graph may capture the handler

struct Error;
struct Context;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

// Most structs start with this.
struct Head {
  size_t struct_size;
  Extension* extension;
};

struct Version {
  Head head;
  int major_version;
  int minor_version;
};

struct Metadata {
  size_t struct_size;
  Version api_version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  Head head;
  int dtype;
  void* data;
};

// A call's operands, or its results.
struct Buffers {
  Head head;
  int64_t size;
  const int* types;
  const Buffer* const* items;
};

struct Name {
  const char* text;
  size_t length;
};

struct Array {
  int dtype;
  size_t size;
  const void* data;
};

struct Attributes {
  Head head;
  int64_t size;
  const int* types;
  const Name* const* names;
  const void* const* items;
};

struct ErrorRequest {
  Head head;
  const char* message;
  int code;
};

template <typename Answer>
struct Query {
  Head head;
  Context* context;
  Answer answer;
};

struct Api {
  using Unused = void (*)();

  Head head;
  Version api_version;
  const void* internal;
  Error* (*create_error)(ErrorRequest*);
  Unused before_stream[3];
  Error* (*get_stream)(Query<void*>*);
  Unused before_ordinal[12];
  Error* (*get_device_ordinal)(Query<int32_t>*);
};

struct CallFrame {
  Head head;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

}  // namespace oneflash::xla
