// NVRTC has no host headers. This one supplies the few names that NCCL's device headers take from them and from GCC.
// Every program reads it, so what only a GIN backend includes has a stand-in of its own.
#pragma once

#include <cuda/std/climits>
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>

using cuda::std::int16_t, cuda::std::int32_t, cuda::std::int64_t, cuda::std::int8_t, cuda::std::intptr_t;
using cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t, cuda::std::uint8_t, cuda::std::uintptr_t;

using cudaStream_t = struct CUstream_st*;
enum CUmemLocationType : int { CU_MEM_LOCATION_TYPE_HOST_NUMA = 3 };

// The GIN backends choose their fences and doorbell stores by it, so it is the version of the NVRTC that is running.
#define CUDA_VERSION CUDART_VERSION

// That of libcu++ gives no constant.
#undef offsetof
#define offsetof(Type, member) ((size_t)__INTADDR__(&((Type*)0)->member))

// Unlike decltype, GCC's typeof never gives a reference.
#define typeof(...) cuda::std::remove_reference_t<decltype(__VA_ARGS__)>
