// src/cuda/driver.h restates part of cuda.h, and must agree with it.
#if __has_include(<cuda.h>)

#include "cuda/driver.h"

#include <cuda.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <type_traits>
#include <vector>

namespace oneflash::cuda {
namespace {

// How an argument is passed: the size at each level of pointers, down to an opaque type.
template <typename T>
std::vector<size_t> shape_of() {
  if constexpr (std::is_pointer_v<T>) {
    std::vector<size_t> shape = shape_of<std::remove_pointer_t<T>>();
    shape.push_back(sizeof(void*));
    return shape;
  } else if constexpr (requires { sizeof(T); }) {
    return {sizeof(T)};
  } else {
    return {0};
  }
}

template <typename Return, typename... Parameters>
std::vector<std::vector<size_t>> signature_of(Return (* /*function*/)(Parameters...)) {
  return {shape_of<Return>(), shape_of<Parameters>()...};
}

TEST(Driver, FunctionsTakeWhatTheToolkitDeclares) {
#define OF_COMPARE(name, parameters) \
  EXPECT_EQ(signature_of(Driver{}.name), signature_of(decltype(&::name){})) << #name;
  OF_DRIVER_FUNCTIONS(OF_COMPARE)
#undef OF_COMPARE
}

TEST(Driver, ConstantsAreTheToolkits) {
  EXPECT_EQ(kSuccess, CUDA_SUCCESS);
  EXPECT_EQ(kErrorOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(kAttributeMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_EQ(kAttributeL2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  EXPECT_EQ(kAttributeMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(kAttributeMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_EQ(kAttributeSharedBytesOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_EQ(kAttributeMultiprocessorThreads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  EXPECT_EQ(kAttributeMultiprocessorSharedBytes,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  EXPECT_EQ(kAttributeMultiprocessorBlocks, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  EXPECT_EQ(kAttributeReservedSharedBytes, CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK);
  EXPECT_EQ(kFunctionPtxArchitecture, CU_FUNC_ATTRIBUTE_PTX_VERSION);
  EXPECT_EQ(kFunctionMaxDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_EQ(kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(kMapUint8, CU_TENSOR_MAP_DATA_TYPE_UINT8);
  EXPECT_EQ(kMapUint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_EQ(kMapNoInterleave, CU_TENSOR_MAP_INTERLEAVE_NONE);
  EXPECT_EQ(kMapSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_EQ(kMapPromote128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  EXPECT_EQ(kMapFillZeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  EXPECT_EQ(kLaunchCluster, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_EQ(kLaunchPdl, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
}

TEST(Driver, StructsAreLaidOutAsTheToolkits) {
  EXPECT_EQ(offsetof(LaunchConfig, grid), offsetof(CUlaunchConfig, gridDimX));
  EXPECT_EQ(offsetof(LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value),
            offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed));
  EXPECT_GE(alignof(TensorMap), alignof(CUtensorMap));
}

}  // namespace
}  // namespace oneflash::cuda

#endif
