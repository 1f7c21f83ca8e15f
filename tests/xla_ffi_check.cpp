// Compiles only if src/api/xla_ffi.h agrees with the header of the installed jaxlib.
#ifdef WITH_JAXLIB  // the linter has no path to that header
#include "api/xla_ffi.h"
#include "xla/ffi/api/c_api.h"

using namespace oneflash::xla;

#define SAME(ours, our_member, theirs, their_member)                            \
  static_assert(offsetof(ours, our_member) == offsetof(theirs, their_member) && \
                sizeof(ours{}.our_member) == sizeof(theirs{}.their_member))

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);
static_assert(kExtensionMetadata == XLA_FFI_Extension_Metadata);
static_assert(kAttributeArray == XLA_FFI_AttrType_ARRAY);
static_assert(kTypeInt32 == XLA_FFI_DataType_S32 && kTypeUint8 == XLA_FFI_DataType_U8);
static_assert(kErrorInvalidArgument == XLA_FFI_Error_Code_INVALID_ARGUMENT);
static_assert(kErrorUnimplemented == XLA_FFI_Error_Code_UNIMPLEMENTED);
static_assert(kErrorInternal == XLA_FFI_Error_Code_INTERNAL);
static_assert(kTraitCommandBuffer == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);

using TheirExtension = decltype(XLA_FFI_Metadata_Extension::extension_base);
SAME(Extension, type, TheirExtension, type);
SAME(MetadataExtension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(Metadata, api_version, XLA_FFI_Metadata, api_version);
SAME(Metadata, traits, XLA_FFI_Metadata, traits);
SAME(Version, major_version, XLA_FFI_Api_Version, major_version);
SAME(Version, minor_version, XLA_FFI_Api_Version, minor_version);
SAME(Buffer, data, XLA_FFI_Buffer, data);
SAME(Buffers, size, XLA_FFI_Args, size);
SAME(Buffers, items, XLA_FFI_Args, args);
SAME(Buffers, size, XLA_FFI_Rets, size);
SAME(Buffers, items, XLA_FFI_Rets, rets);
SAME(Name, text, XLA_FFI_ByteSpan, ptr);
SAME(Name, length, XLA_FFI_ByteSpan, len);
SAME(Array, dtype, XLA_FFI_Array, dtype);
SAME(Array, size, XLA_FFI_Array, size);
SAME(Array, data, XLA_FFI_Array, data);
SAME(Attributes, size, XLA_FFI_Attrs, size);
SAME(Attributes, types, XLA_FFI_Attrs, types);
SAME(Attributes, names, XLA_FFI_Attrs, names);
SAME(Attributes, items, XLA_FFI_Attrs, attrs);
SAME(ErrorRequest, message, XLA_FFI_Error_Create_Args, message);
SAME(ErrorRequest, code, XLA_FFI_Error_Create_Args, errc);
SAME(Query<void*>, context, XLA_FFI_Stream_Get_Args, ctx);
SAME(Query<void*>, answer, XLA_FFI_Stream_Get_Args, stream);
SAME(Query<int32_t>, context, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
SAME(Query<int32_t>, answer, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);
SAME(Api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(Api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME(Api, get_device_ordinal, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
SAME(CallFrame, head.extension, XLA_FFI_CallFrame, extension_start);
SAME(CallFrame, api, XLA_FFI_CallFrame, api);
SAME(CallFrame, context, XLA_FFI_CallFrame, ctx);
SAME(CallFrame, operands, XLA_FFI_CallFrame, args);
SAME(CallFrame, results, XLA_FFI_CallFrame, rets);
SAME(CallFrame, attributes, XLA_FFI_CallFrame, attrs);
#endif
