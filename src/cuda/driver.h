// The few functions of the CUDA driver that we call, declared here so that building needs no CUDA
// files. The driver is opened on first use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/tensor_map.h"

namespace oneflash::cuda {

using Result = int;
using Context = struct CUctx_st*;
using Function = struct CUfunc_st*;
using Module = struct CUmod_st*;
using Stream = struct CUstream_st*;
using DevicePointer = unsigned long long;  // NOLINT(google-runtime-int): the driver's own type
using ContextId = unsigned long long;      // NOLINT(google-runtime-int)

// The values of the driver's enumerations.
inline constexpr Result kSuccess = 0;
inline constexpr Result kErrorOutOfMemory = 2;
inline constexpr int kAttributeMultiprocessors = 16;
inline constexpr int kAttributeL2Bytes = 38;
inline constexpr int kAttributeMultiprocessorThreads = 39;
inline constexpr int kAttributeMajor = 75;
inline constexpr int kAttributeMinor = 76;
inline constexpr int kAttributeMultiprocessorSharedBytes = 81;
inline constexpr int kAttributeSharedBytesOptIn = 97;
inline constexpr int kAttributeMultiprocessorBlocks = 106;
inline constexpr int kAttributeReservedSharedBytes = 111;
inline constexpr int kFunctionPtxArchitecture = 5;  // 90 for code made from compute_90
inline constexpr int kFunctionMaxDynamicShared = 8;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kMapUint8 = 0;
inline constexpr int kMapUint16 = 1;
inline constexpr int kMapNoInterleave = 0;
inline constexpr int kMapSwizzle128 = 3;
inline constexpr int kMapPromote128 = 2;
inline constexpr int kMapFillZeros = 0;
inline constexpr int kLaunchCluster = 4;
inline constexpr int kLaunchPdl = 6;  // "programmatic stream serialization"

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// X(exported name, parameters). Every one returns a Result. Without the suffix _ptsz, a null stream
// is the legacy one.
#define OF_DRIVER_FUNCTIONS(X)                                                                    \
  X(cuInit, (unsigned flags))                                                                     \
  X(cuDriverGetVersion, (int* version))                                                           \
  X(cuGetErrorName, (Result error, const char** name))                                            \
  X(cuGetErrorString, (Result error, const char** text))                                          \
  X(cuDeviceGetCount, (int* count))                                                               \
  X(cuDeviceGet, (int* device, int ordinal))                                                      \
  X(cuDeviceGetName, (char* name, int length, int device))                                        \
  X(cuDeviceGetAttribute, (int* value, int attribute, int device))                                \
  X(cuDeviceTotalMem_v2, (size_t * bytes, int device))                                            \
  X(cuDevicePrimaryCtxRetain, (Context * context, int device))                                    \
  X(cuCtxGetCurrent, (Context * context))                                                         \
  X(cuCtxSetCurrent, (Context context))                                                           \
  X(cuCtxGetDevice, (int* device))                                                                \
  X(cuStreamGetCtx, (Stream stream, Context * context))                                           \
  X(cuCtxGetId, (Context context, ContextId * id))                                                \
  X(cuThreadExchangeStreamCaptureMode, (int* mode))                                               \
  X(cuModuleLoadData, (Module * module, const void* image))                                       \
  X(cuModuleGetFunction, (Function * function, Module module, const char* name))                  \
  X(cuFuncGetAttribute, (int* value, int attribute, Function function))                           \
  X(cuFuncSetAttribute, (Function function, int attribute, int value))                            \
  X(cuLaunchKernelEx,                                                                             \
    (const LaunchConfig* config, Function function, void** parameters, void** extra))             \
  X(cuMemsetD32Async, (DevicePointer destination, unsigned value, size_t count, Stream stream))   \
  X(cuMemcpyDtoHAsync_v2, (void* destination, DevicePointer source, size_t bytes, Stream stream)) \
  X(cuStreamSynchronize, (Stream stream))                                                         \
  X(cuStreamIsCapturing, (Stream stream, int* status))                                            \
  X(cuTensorMapEncodeTiled,                                                                       \
    (TensorMap * map, int type, uint32_t rank, void* base, const uint64_t* extents,               \
     const uint64_t* stride_bytes, const uint32_t* box, const uint32_t* element_strides,          \
     int interleave, int swizzle, int l2_promotion, int fill))

struct Driver {
  static constexpr int kLeastVersion = 12000;  // CUDA 12.0, driver 525

  int version;                                                  // 1000 * major + 10 * minor
#define OF_DECLARE(name, parameters) Result(*name) parameters;  // NOLINT(*-macro-parentheses)
  OF_DRIVER_FUNCTIONS(OF_DECLARE)
#undef OF_DECLARE
};

// Throws if there is no driver, or it is too old or cannot start.
const Driver& driver();

// Throws unless `result` is success. `what` completes "while ...".
void check(Result result, const char* what);

// Lets the thread load kernels and wait for a stream, which a graph capture in progress, even on
// another thread, would otherwise forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_ = kCaptureModeRelaxed;
};

}  // namespace oneflash::cuda
