// The CUDA built-ins that src/kernels/ptx uses, declared for clang-tidy: Debian's clang 14 cannot
// parse the headers of CUDA 12.
#pragma once
#pragma clang system_header

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline

#include <__clang_cuda_builtin_vars.h>

struct uint4 {
  unsigned x, y, z, w;
};

__device__ void __syncwarp();
__device__ int __any_sync(unsigned lanes, bool predicate);
__device__ unsigned __ballot_sync(unsigned lanes, bool predicate);
__device__ int __ffs(int bits);
__device__ int __clz(int bits);
__device__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
__device__ unsigned __float_as_uint(float value);
__device__ float __uint_as_float(unsigned bits);
__device__ float __fmul_rn(float a, float b);
__device__ float fabsf(float value);
__device__ float fmaf(float a, float b, float c);
__device__ float fmaxf(float a, float b);
__device__ float fminf(float a, float b);
__device__ unsigned long __cvta_generic_to_shared(const void* pointer);
__device__ void* __cvta_shared_to_generic(unsigned long address);

template <typename T>
__device__ T __shfl_sync(unsigned lanes, T value, int lane);
template <typename T>
__device__ T __shfl_xor_sync(unsigned lanes, T value, int lane_mask);
template <typename T>
__device__ T __ldg(const T* source);
template <typename T>
__device__ T atomicAdd(T* target, T value);
